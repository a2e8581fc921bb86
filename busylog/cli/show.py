"""`busylog show`"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from busylog import hparams
from busylog.json_lines import json_safe
from busylog.reading import overview, read
from busylog.text import counted, printable, short_number

if TYPE_CHECKING:
    from rich.table import Table

    from busylog.journal.summary import Series

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
_STATUS_COLOURS = {"running": "cyan", "finished": "green", "interrupted": "yellow"}


def sparkline(series: "Series", length: int, bars: str) -> str:
    """A stretch that holds a NaN or an infinity shows as "!"."""
    means = [total / count for _, count, total in series.course(length)]
    finite = [mean for mean in means if math.isfinite(mean)] or [0]
    low, high = min(finite) / 2, max(finite) / 2  # Halved, so that their difference is finite.
    spread = math.inf if math.isclose(low, high) else high - low
    return "".join(bars[round((m / 2 - low) / spread * 7)] if math.isfinite(m) else "!" for m in means)


class Summary:
    def __init__(self, run_dir: Path) -> None:
        run = read(run_dir)
        self.label, self.status = str(run_dir), run.status
        self.hparams: dict[str, Any] = {}
        self.final: dict[str, float] = {}
        settings, self.series = overview(run)
        for event in settings:
            self.hparams = hparams.merged(self.hparams, event)
            self.final.update(event.metrics or {})
        self.damage = run.damage

    def as_data(self) -> dict[str, Any]:
        metrics = [
            {
                "name": name,
                "axis": axis,
                "count": s.count,
                "step": s.step,
                "last": s.last,
                "min": s.min,
                "max": s.max,
            }
            for (name, axis), s in self.series.items()
        ]
        return {
            "run": self.label,
            "status": self.status,
            "hparams": self.hparams,
            "final": self.final,
            "metrics": metrics,
            "damage": self.damage,
        }


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each run.")
@click.option("--all", "shows_all", is_flag=True, help="List each layer's statistics too.")
def show(runs: tuple[Path, ...], as_json: bool, shows_all: bool) -> None:
    """Summarise a run, or compare several."""
    summaries = [Summary(run) for run in runs]
    if as_json:
        click.echo(json.dumps(json_safe([summary.as_data() for summary in summaries]), indent=2))
        return
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe gets one line for each row.
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    hidden = set()
    for summary in [] if shows_all else summaries:
        hidden |= {key for key, series in summary.series.items() if series.detail}
        summary.series = {key: series for key, series in summary.series.items() if not series.detail}
    with console.capture() as captured:
        console.print(_settings_table(summaries))
        if any(summary.series for summary in summaries):
            console.print()
            console.print(_metrics_table(summaries, bars, 24 if console.width >= 100 else 12))
        if hidden:
            console.print(f"\n--all adds {counted(len(hidden), 'curve')} from inside the model.")
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    click.echo(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def _table(left: Iterable[str]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in left:
        table.add_column(printable(heading), overflow="fold")
    return table


def _settings_table(summaries: list[Summary]) -> "Table":
    from rich.text import Text

    table = _table(["run", *(summary.label for summary in summaries)])
    table.add_row("status", *(Text(s.status, _STATUS_COLOURS.get(s.status, "red")) for s in summaries))
    settings = [{name: str(v) for name, v in hparams.flattened(s.hparams).items()} for s in summaries]
    results = [{f"{name} (final)": short_number(v) for name, v in s.final.items()} for s in summaries]
    for columns in (settings, results):
        for name in dict.fromkeys(name for column in columns for name in column):
            cells = [printable(column.get(name, "-")) for column in columns]
            table.add_row(printable(name), *cells, style="bold" if len(set(cells)) > 1 else None)
    return table


def _metrics_table(summaries: list[Summary], bars: str, length: int) -> "Table":
    """Several runs go one under another for each metric, where their figures line up."""
    several = len(summaries) > 1
    table = _table(["metric", "run"] if several else ["metric"])
    for heading in ("at", "last", "min", "max"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for key in sorted({key for summary in summaries for key in summary.series}):
        name = key[0]
        for summary in summaries:
            if series := summary.series.get(key):
                labels = [name, summary.label] if several else [name]
                figures = map(short_number, (series.last, series.min, series.max))
                at = f"{key[1]} {series.step:,}"
                table.add_row(*map(printable, [*labels, at]), *figures, sparkline(series, length, bars))
                name = ""
    return table
