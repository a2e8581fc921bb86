"""`busylog plot`"""

import math
import re
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from busylog._base import files
from busylog._base.text import counted
from busylog.cli import options
from busylog.errors import BusylogError
from busylog.tools import catalog, comparing, layout, lookup

if TYPE_CHECKING:
    from busylog.tools.charts.lines import Chart

_FOLLOW_SECONDS = 1.0


def _step_range(context: Any, option: Any, given: str | None) -> tuple[float, float]:
    if not (ends := re.fullmatch(r"([\d_.e]*):([\d_.e]*)", given or ":")):
        raise click.BadParameter("give the first and the last step, as in 100:5000, 100: or :5000")
    try:
        return float(ends[1] or 0), float(ends[2] or math.inf)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("paths", **options.RUNS)
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Draw a chart for each metric that matches.",
)
@click.option(
    "-x", "x_name", metavar="time|METRIC", help="Plot against time or another metric, in place of the step."
)
@click.option(
    "--steps",
    callback=_step_range,
    metavar="FIRST:LAST",
    help="Draw only these steps. Either end may be left out.",
)
@click.option("--log", "is_log", is_flag=True, help="Use a logarithmic y axis.")
@click.option(
    "--smooth", type=click.IntRange(1), default=1, metavar="N", help="Draw a moving mean of N points."
)
@options.WHERE
@options.GROUP_OVER
@click.option("--follow", is_flag=True, help="Draw again as the runs grow, until all have ended.")
@click.option(
    "--height", type=click.IntRange(4, 200), help="The height of each chart in the terminal, in rows."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save a figure to this .pdf, .png or .svg file.",
)
def plot(
    paths: tuple[Path, ...],
    where: list[comparing.Test],
    follow: bool,
    height: int | None,
    output: Path | None,
    **wanted: Any,
) -> None:
    """Draw metrics in the terminal, or save them as a figure.

    Without -m, it draws the main scores.
    """
    import numpy as np

    from busylog.tools.charts.request import Request

    if output and output.suffix.lower() not in (".pdf", ".png", ".svg"):
        raise click.BadParameter("its name must end in .pdf, .png or .svg", param_hint="--output")
    seen = None
    while True:
        began = time.monotonic()
        everything = catalog.load(catalog.folders(paths), with_detail=bool(wanted["patterns"]))
        is_live = follow and any(entry.status == "running" for entry in everything)
        ends = [(entry.folder, entry.found and entry.found.outline.end) for entry in everything]
        if ends != seen or not is_live:
            seen = ends
            try:
                if not (chosen := [entry for entry in comparing.where(everything, where) if entry.run]):
                    raise BusylogError(f"none of the {counted(len(everything), 'run')} is left to draw")
                with np.errstate(all="ignore"):
                    _draw(Request(**wanted).charts(chosen), output, height, clears=follow)
            except BusylogError as error:
                if not is_live:
                    raise
                layout.note(f"Waiting, as {error}")
        if not is_live:
            return catalog.note_problems(everything)
        # Sleeps at least three times as long as it worked, as the trainer may share this machine.
        time.sleep(max(_FOLLOW_SECONDS, 3 * (time.monotonic() - began)))


def _draw(charts: "list[Chart]", output: Path | None, height: int | None, clears: bool) -> None:
    notes = lookup.union(chart.notes for chart in charts)
    if output:
        from busylog.tools.charts import figure

        notes += figure.save(charts, files.located(output))
    else:
        from busylog.tools.charts import terminal

        width, rows = shutil.get_terminal_size((100, 100))
        legend = list(terminal.legend(charts, width))
        room = (rows - len(legend) - len(notes) - 1) // len(charts) - 5
        drawn = (terminal.drawn(chart, width, height or min(max(room, 8), 18)) for chart in charts)
        lines = [*(line for each in drawn for line in (*each, "")), *legend]
        if clears and sys.stdout.isatty():
            click.clear()
        layout.echo(lines)
    for text in notes:
        layout.note(text)
