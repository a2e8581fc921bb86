"""`busylog plot`"""

from __future__ import annotations

import math
import re
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from busylog import files
from busylog.cli import catalog, layout
from busylog.cli.catalog import MISSING, Entry
from busylog.cli.charts.lines import Array, Chart, Line, mean_of, smoothed
from busylog.cli.ls import note_problems
from busylog.reading.curves import Curve, curves_of
from busylog.text import counted

_MOST_CHARTS, _FOLLOW_SECONDS = 12, 1.0
Key = tuple[str, str]
"""A name and an axis."""


def _step_range(context: Any, option: Any, given: str | None) -> tuple[float, float]:
    if not (ends := re.fullmatch(r"([\d_.e]*):([\d_.e]*)", given or ":")):
        raise click.BadParameter("give the first and the last step, as in 100:5000, 100: or :5000")
    try:
        return float(ends[1] or 0), float(ends[2] or math.inf)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("paths", **catalog.RUNS)
@click.option(
    "-m", "--metric", "patterns", multiple=True, metavar="PATTERN", help="A chart for each that matches."
)
@click.option("-x", "x_name", metavar="time|METRIC", help="In place of the step.")
@click.option("--steps", callback=_step_range, metavar="FIRST:LAST", help="Either may be left out.")
@click.option("--log", "is_log", is_flag=True, help="A logarithmic y axis.")
@click.option("--smooth", type=click.IntRange(1), default=1, metavar="N", help="A moving mean of N points.")
@catalog.WHERE
@catalog.GROUP_OVER
@click.option("--follow", is_flag=True, help="Draw again as the runs grow, until all have ended.")
@click.option("--height", type=click.IntRange(4, 200), help="Of each chart in the terminal, in rows.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A .pdf, .png or .svg file."
)
def plot(
    paths: tuple[Path, ...],
    where: tuple[str, ...],
    follow: bool,
    height: int | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Draw metrics in the terminal, or as a figure. By default, the main scores."""
    if output and output.suffix.lower() not in (".pdf", ".png", ".svg"):
        raise click.BadParameter("its name must end in .pdf, .png or .svg", param_hint="--output")
    request, seen = _Request(**options), None
    while True:
        began, everything = time.monotonic(), catalog.load(paths, with_detail=bool(request.patterns))
        is_live = follow and any(entry.status == "running" for entry in everything)
        if (
            seen
            != (seen := [(entry.folder, entry.found and entry.found.outline.end) for entry in everything])
            or not is_live
        ):
            try:
                with np.errstate(all="ignore"):
                    _draw(request.charts(_chosen(everything, where)), output, height, clears=follow)
            except click.ClickException as error:
                if not is_live or isinstance(error, click.UsageError):
                    raise
                layout.note(f"Waiting, as {error.message}")
        if not is_live:
            return note_problems(everything)
        time.sleep(
            max(_FOLLOW_SECONDS, 3 * (time.monotonic() - began))
        )  # The trainer may share this machine.


def _chosen(entries: list[Entry], where: Sequence[str]) -> list[Entry]:
    if not (kept := [entry for entry in catalog.where(entries, where) if entry.run]):
        raise click.ClickException(f"none of the {counted(len(entries), 'run')} is left to draw")
    return kept


def _draw(charts: list[Chart], output: Path | None, height: int | None, clears: bool) -> None:
    notes = catalog.union(chart.notes for chart in charts)
    if output:
        from busylog.cli.charts import figure

        figure.save(charts, files.located(output))
    else:
        from busylog.cli.charts import terminal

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


@dataclass
class _Request:
    patterns: Sequence[str]
    x_name: str | None
    steps: tuple[float, float]
    is_log: bool
    smooth: int
    group_over: Sequence[str]

    def charts(self, entries: list[Entry]) -> list[Chart]:
        keys, x_keys, notes = *self._keys(entries), []
        if len(keys) > _MOST_CHARTS:
            notes = [
                f"These are the first {_MOST_CHARTS} of {len(keys):,} metrics. A narrower -m gives the rest."
            ]
        keys = keys[:_MOST_CHARTS]
        curves = {
            entry.label: curves_of(entry.run, [*keys, *x_keys], bool(self.x_name))
            for entry in entries
            if entry.run
        }
        charts = [self._chart(key, x_keys, entries, curves, keys) for key in keys]
        if not (drawable := [chart for chart in charts if chart.lines]):
            raise click.ClickException("there is no point to draw. " + " ".join(charts[0].notes))
        drawable[0].notes += notes + [text for chart in charts if not chart.lines for text in chart.notes]
        if self.group_over:
            self._average(drawable, entries)
        if self.x_name == "time" and not x_keys:
            _in_a_fitting_unit(drawable)
        return drawable

    def _keys(self, entries: list[Entry]) -> tuple[list[Key], list[Key]]:
        known = list(dict.fromkeys(key for entry in entries if entry.found for key in entry.found.series))
        names = catalog.union([[name for name, _ in known]])
        wanted = catalog.union(catalog.matching(each, names, "metric") for each in self.patterns)
        if not (wanted := wanted or catalog.headline_metrics(entries, 2)):
            raise click.ClickException("no run has a metric")
        if self.x_name not in (None, "time", "step", *names):
            catalog.matching(re.sub(r"([*?[])", r"[\1]", self.x_name or ""), ["time", *names], "metric")
        x_keys = [key for key in known if key[0] == self.x_name != "time"]
        return [key for name in wanted for key in known if key[0] == name], x_keys

    def _chart(
        self,
        key: Key,
        x_keys: list[Key],
        entries: list[Entry],
        curves: dict[str, dict[Key, Curve]],
        keys: list[Key],
    ) -> Chart:
        name, axis = key
        title = name + f" by {axis}" * (sum(other == name for other, _ in keys) > 1)
        chart = Chart(
            title + f", mean of {self.smooth}" * (self.smooth > 1),
            x_keys[0][0] if x_keys else axis,
            self.is_log,
        )
        lacking = []
        for number, entry in enumerate(entries):
            own = curves[entry.label]
            if (curve := own.get(key)) is None or (x := self._x(key, x_keys, own, entry)) is None:
                lacking.append(entry.label)
                continue
            y = smoothed(curve.values, self.smooth) if self.smooth > 1 else curve.values
            is_wanted = (self.steps[0] <= curve.steps) & (curve.steps <= self.steps[1])
            if count := int((is_wanted & ~np.isfinite(x)).sum()):
                chart.notes.append(
                    f"{entry.label}: {counted(count, 'value')} of {name} with no {self.x_name} to go by"
                )
            x, y, steps = (each[is_wanted & np.isfinite(x)] for each in (x, y, curve.steps))
            if (is_bad := ~np.isfinite(y)).any():
                found = f"{counted(is_bad.sum(), 'value')} of {name} NaN or infinite"
                chart.notes.append(f"! {entry.label}: {found}, from {axis} {steps[is_bad].min():,.0f}")
            if self.is_log and (count := int((y[~is_bad] <= 0).sum())):
                chart.notes.append(
                    f"{entry.label}: {counted(count, 'value')} of {name} too low for a log scale"
                )
            if len(x):
                chart.lines.append(Line(entry.label, number, x, np.where(is_bad, np.nan, y), x[is_bad]))
            else:
                lacking.append(entry.label)
        if lacking:
            others = f" and {counted(len(lacking) - 1, 'other run')}" * (len(lacking) > 1)
            chart.notes.append(f"No point of {title} to draw from {lacking[0]}{others}.")
        return chart

    def _x(self, key: Key, x_keys: list[Key], curves: dict[Key, Curve], entry: Entry) -> Array | None:
        """Another metric is interpolated: by step if it is on the same axis, and else by time."""
        curve = curves[key]
        if not x_keys and self.x_name == "time":
            start = entry.found.started_at() if entry.found else math.inf
            seconds: Array = curve.times - min(start, *(each.times.min() for each in curves.values()))
            return seconds
        if not x_keys:
            return curve.steps
        if not (found := sorted(curves.keys() & x_keys, key=lambda each: each[1] != key[1])):
            return None
        other, by = curves[found[0]], "steps" if found[0][1] == key[1] else "times"
        order = getattr(other, by).argsort(kind="stable")
        beyond = {"left": np.nan, "right": np.nan} if by == "steps" else {}
        x: Array = np.interp(getattr(curve, by), getattr(other, by)[order], other.values[order], **beyond)
        return x

    def _average(self, charts: list[Chart], entries: list[Entry]) -> None:
        names, groups = catalog.groups(entries, self.group_over)
        for chart in charts:
            by_label, chart.lines = {line.label: line for line in chart.lines}, []
            for number, group in enumerate(groups):
                values = (f"{name}={catalog.text_of(group[0].hparams.get(name, MISSING))}" for name in names)
                label = f"{', '.join(values) or 'all'} ({counted(len(group), 'run')})"
                if lines := [by_label[entry.label] for entry in group if entry.label in by_label]:
                    chart.lines.append(mean_of(lines, label, number))


def _in_a_fitting_unit(charts: list[Chart]) -> None:
    longest = max(
        each.max(initial=0) for chart in charts for line in chart.lines for each in (line.x, line.bad_x)
    )
    unit, seconds = (
        ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    )
    for chart in charts:
        chart.x_label = unit
        for line in chart.lines:
            line.x, line.bad_x = line.x / seconds, line.bad_x / seconds
