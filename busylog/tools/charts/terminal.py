"""Draws a chart in Braille dots, with plotille."""

import math
import re
import string
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from plotille import Canvas
from rich.cells import cell_len, set_cell_size

from busylog._base.text import short_number
from busylog.tools import layout
from busylog.tools.charts.lines import Array, Chart, Line, thinned, x_range

_COLOURS = ["blue", "red", "green", "magenta", "yellow", "cyan"]
_COLOURS += [f"bright_{each}" for each in _COLOURS]
_LETTERS = string.ascii_lowercase + string.ascii_uppercase
_MARGIN = 7


def _colour(line: Line) -> str:
    return _COLOURS[line.number % len(_COLOURS)]


def _letter(line: Line) -> str:
    """The letter that tells a line from the others where there is no colour."""
    return _LETTERS[line.number % len(_LETTERS)]


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    if not (rough := high / max(most, 1) - low / max(most, 1)) > max(abs(low), abs(high)) * 1e-14:
        return [low]
    power = 10.0 ** max(math.floor(math.log10(rough)), -320)
    step = next((each * power for each in (1, 2, 5) if each * power >= rough), 10 * power)
    multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return [at * step for at in multiples] or [low]


def _labels(values: list[float]) -> list[str]:
    """Formats the ticks with as many digits as it takes to tell them apart."""
    labels = [short_number(round(each) if 1000 <= abs(each) < 1e9 else float(each)) for each in values]
    for digits in range(5, 16):
        labels = labels if len(set(labels)) == len(labels) else [f"{each:.{digits}g}" for each in values]
    return labels


def _y_ticks(low: float, high: float, most: int, is_log: bool) -> dict[float, str]:
    if not is_log:
        values = found if len(found := _round_numbers(low, high, most)) > 1 else sorted({low, high})
        return dict(zip(values, _labels(values), strict=True))
    values = _round_numbers(10**low, 10**high, most)
    if high - low > 1:
        powers = range(math.floor(low), math.floor(high) + 1, math.ceil((high - low) / most))
        factors = (1, 3) if high - low < most / 2 else (1,)
        values = [each * 10.0**power for power in powers for each in factors]
    values = [each for each in values if each > 0 and low <= math.log10(each) <= high]
    values = values if len(values) > 1 else sorted({10**low, 10**high})
    return dict(zip(map(math.log10, values), _labels(values), strict=True))


def _dots(values: Any, low: float, high: float, count: int) -> Any:
    """Scales values to dots from 0 to `count - 1`. They are halved first, so that the range is finite."""
    shares = (values / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else values * 0 + 0.5
    return np.round(shares * (count - 1))


def drawn(chart: Chart, width: int, height: int) -> Iterator[str]:
    def scaled(values: Array) -> Array:
        return np.log10(np.where(values > 0, values, np.nan)) if chart.is_log else values

    x_low, x_high = x_range(chart)
    lines = [thinned(line, x_low, x_high, 2 * width) for line in chart.lines]
    # On a log scale, a band's lower edge would stretch the axis as it nears 0.
    edges = [edge for line in lines for edge in line.band()[1 if chart.is_log else 0 :]]
    every = scaled(np.concatenate([line.y for line in lines] + edges))
    every = every[np.isfinite(every)]
    low, high = (float(every.min()), float(every.max())) if len(every) else (0, 0)
    ticks = _y_ticks(low, high, max(height // 3, 2), chart.is_log) if len(every) else {}
    margin = max([_MARGIN, *map(len, ticks.values())])
    columns = max(width - margin - 3, 10)
    across = partial(_dots, low=x_low, high=x_high, count=2 * columns)
    up = partial(_dots, low=low, high=high, count=4 * height)
    canvas = Canvas(columns + 1, height, 0, 0, 2 * columns + 2, 4 * height)
    for line in lines:
        if line.deviation is not None and len(line.x):
            _draw_band(canvas, across(line.x), [up(scaled(edge)) for edge in line.band()], line)
    ends = [_draw_line(canvas, across(line.x), up(scaled(line.y)), line) for line in lines]
    taken = set()
    for line, end in zip(lines, ends, strict=True):
        if end and len(lines) > 1:
            column, row = int(end[0] // 2 + 1), int(end[1] // 4)
            column = next((at for at in range(column, -1, -1) if (at, row) not in taken), column)
            taken.add((column, row))
            canvas.point(2 * column, end[1], color=_colour(line), marker=_letter(line))
    for line in lines:
        for x in across(line.bad_x).tolist():
            canvas.point(x, 4 * height - 1, color=_colour(line), marker="!")
    labels = {height - 1 - int(up(at)) // 4: text for at, text in ticks.items()}
    yield layout.styled(layout.shortened(chart.title, width), bold=True)
    for at, row in enumerate(canvas.plot("\n").split("\n")):
        yield _in_encoding(f"{labels.get(at, ''):>{margin}} {'┤' if at in labels else '│'}{row}")
    yield from _x_axis(x_low, x_high, margin, columns, chart)


def _draw_line(canvas: Any, x: Array, y: Array, line: Line) -> tuple[float, float] | None:
    """Returns the last point that it drew."""
    points = [each if math.isfinite(each[1]) else None for each in zip(x.tolist(), y.tolist(), strict=True)]
    for point, following in pairwise([*points, None]):
        if point:
            canvas.line(*point, *(following or point), color=_colour(line))
    return next(filter(None, reversed(points)), None)


def _draw_band(canvas: Any, x: Array, edges: list[Array], line: Line) -> None:
    """Shades one deviation on each side of the line, with a dot in each character."""
    edges = [np.clip(np.nan_to_num(edge), 0, 4 * canvas.height) for edge in edges]
    for column in range(int(x.min()) // 2 * 2, int(x.max()) + 1, 2):
        low, high = (np.interp(column, x, edge) for edge in edges)
        if high - low >= 1:
            for row in range(math.ceil(low / 4) * 4, round(high) + 1, 4):
                canvas.point(column, row, color=_colour(line))


def _x_axis(low: float, high: float, margin: int, columns: int, chart: Chart) -> Iterator[str]:
    most = max(columns // 12, 2)
    most = min(most, int(high - low)) if chart.has_whole_x and high - low >= 1 else most
    rule, text, values = ["─"] * columns, "", _round_numbers(low, high, most)
    for value, label in zip(values, _labels(values), strict=True):
        at = min(max(int(_dots(value, low, high, 2 * columns)) // 2, 0), columns - 1)
        start = min(margin + 2 + at - len(label) // 2, margin + 3 + columns - len(label))
        if start > len(text):
            rule[at], text = "┬", text.ljust(start) + label
    yield _in_encoding(" " * margin + " └" + "".join(rule))
    yield text
    yield " " * (margin + 2) + layout.shortened(chart.x_label, columns).center(columns)


def _in_encoding(text: str) -> str:
    text = text.replace("\u2800", " ")
    if layout.is_unicode():
        return text
    return re.sub("[\u2801-\u28ff]", "*", text).translate(str.maketrans("┤│└─┬", "+|+-+"))


def legend(charts: list[Chart], width: int) -> Iterator[str]:
    lines = {line.number: line for chart in charts for line in chart.lines}
    texts = {at: layout.shortened(line.label, width - 5) for at, line in lines.items()}
    if len(lines) == 1:
        yield from texts.values()
        return
    size = max(map(cell_len, texts.values())) + 5
    keys = {at: layout.styled(_letter(line), _colour(line), bold=True) for at, line in lines.items()}
    cells = [f"{keys[at]}: {set_cell_size(texts[at], size - 3)}" for at in sorted(lines)]
    for start in range(0, len(cells), in_a_row := max(width // size, 1)):
        yield "".join(cells[start : start + in_a_row])
