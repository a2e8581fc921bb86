"""Draws charts for a paper, with Matplotlib."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from busylog._base import files
from busylog._base.text import printable
from busylog.errors import BusylogError, needs_extra
from busylog.tools.charts.lines import Chart, thinned, x_range

_PANEL_INCHES, _COLUMNS_OF_DOTS = (3.4, 2.4), 1000
_DASHES = ("solid", "dashed", "dotted", "dashdot")
# Publishers refuse Type 3 fonts, and a "$" in a name must not start a formula.
_STYLE: Any = {"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}


def save(charts: list[Chart], path: Path) -> list[str]:
    """Returns notes for the user."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise BusylogError(needs_extra("a figure", "plot")) from None
    across = 2 if len(charts) == 4 else min(len(charts), 3)
    down = math.ceil(len(charts) / across)
    handles: dict[int, tuple[Any, str]] = {}
    texts = (
        text
        for chart in charts
        for text in (chart.title, chart.x_label, *(each.label for each in chart.lines))
    )
    fonts, missing = _fonts_for("".join(map(printable, texts)))
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}), _quiet_about_glyphs():
        figure = Figure((_PANEL_INCHES[0] * across, _PANEL_INCHES[1] * down), layout="constrained")
        for at, chart in enumerate(charts, 1):
            handles |= _draw(chart, figure.add_subplot(down, across, at))
        if len(handles) > 1 or any(line.deviation is not None for line in charts[0].lines):
            lines, labels = zip(*(handles[at] for at in sorted(handles)), strict=True)
            in_a_row = max(50 * across // (max(map(len, labels)) + 6), 1)
            place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
            figure.legend(lines, labels, ncols=in_a_row, frameon=False, **place)
        with files.replacing(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=300, bbox_inches="tight")
    return (
        [f"No installed font has {missing[:20]}, so those are boxes. Install one, such as Noto."]
        if missing
        else []
    )


def as_svg(chart: Chart) -> bytes:
    """For a page, which has the title and the legend. Its text is left to the browser's fonts."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE | {"svg.fonttype": "none"}), _quiet_about_glyphs():
        figure = Figure((_PANEL_INCHES[0], 2.0))
        _draw(chart, axes := figure.add_axes((0.15, 0.19, 0.81, 0.73)), _COLUMNS_OF_DOTS // 4)
        axes.set(ylabel="")
        figure.savefig(file := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return file.getvalue()


@contextmanager
def _quiet_about_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def _fonts_for(text: str) -> tuple[list[str], str]:
    """The usual font and any that it takes to show the text, and the characters that none has."""
    from matplotlib import font_manager, ft2font

    fonts, missing = ["DejaVu Sans"], "".join(dict.fromkeys(text))
    usual = font_manager.findfont(fonts[0])
    # Matplotlib's own list lacks the fonts that were installed after it.
    for path in itertools.chain([usual], _installed_fonts()):
        with suppress(RuntimeError, OSError, NotImplementedError):
            font = ft2font.FT2Font(path)
            if (rest := "".join(each for each in missing if not font.get_char_index(ord(each)))) != missing:
                if path != usual:
                    font_manager.fontManager.addfont(path)
                    fonts.append(font.family_name)
                missing = rest
        if not missing:
            break
    return fonts, missing


def _installed_fonts() -> Iterator[str]:
    from matplotlib import font_manager

    yield from sorted(font_manager.findSystemFonts(), key=lambda path: ("Bold" in path, path))


def _draw(chart: Chart, axes: Any, columns: int = _COLUMNS_OF_DOTS) -> dict[int, tuple[Any, str]]:
    handles = {}
    for whole in chart.lines:
        line = thinned(whole, *x_range(chart), columns)
        colour, dashes = f"C{line.number % 10}", _DASHES[line.number // 10 % len(_DASHES)]
        has = np.pad(np.isfinite(line.y), 1)
        alone = np.flatnonzero(has[1:-1] & ~has[:-2] & ~has[2:]).tolist()  # A line needs two points.
        marks = {"marker": ".", "markevery": alone} if alone else {}
        (drawn,) = axes.plot(line.x, line.y, color=colour, linestyle=dashes, linewidth=1, **marks)
        label = f" {line.label}" if line.label.startswith("_") else line.label  # Or the legend leaves it out.
        handles[line.number] = drawn, printable(label)
        if edges := line.band():
            axes.fill_between(line.x, *edges, color=colour, alpha=0.2, linewidth=0)
        if len(line.bad_x):
            on_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(line.bad_x, np.ones(len(line.bad_x)), "x", color=colour, markersize=4, **on_top)
    axes.set(xlabel=printable(chart.x_label), ylabel=printable(chart.title))
    if chart.has_whole_x:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    if chart.is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # Matplotlib's own labels are formulas.
        low, high = axes.get_ylim()
        digits = "123456789" if high < 5 * low else "25" if high < 50 * low else ""
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in digits else "")
    return handles
