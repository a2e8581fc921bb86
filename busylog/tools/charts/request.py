"""What `busylog plot` was asked for, and the charts that answer it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import escape
from typing import NamedTuple

import numpy as np

from busylog._base.text import counted
from busylog.errors import BusylogError
from busylog.reading.curves import Curves, curves_of
from busylog.tools import comparing, lookup
from busylog.tools.catalog import Entry
from busylog.tools.charts import is_rounding_error
from busylog.tools.charts.lines import Array, Chart, Line, mean_of, smoothed

_LARGEST = 1e300
"""A larger value counts as infinite, as an axis needs room to spare."""
Key = tuple[str, str]
"""A name and an axis."""


class _Source(NamedTuple):
    """The curves of a run's owner, or of one of its guests."""

    label: str
    entry: Entry
    curves: Curves
    owners: Curves


@dataclass
class Request:
    patterns: Sequence[str]
    x_name: str | None
    steps: tuple[float, float]
    is_log: bool
    smooth: int
    group_over: Sequence[str]
    most: int = 12

    def charts(self, entries: list[Entry]) -> list[Chart]:
        all_keys, x_keys = self._keys(entries)
        keys = all_keys[: self.most]
        named = zip(entries, comparing.legends(entries), strict=True)
        sources = [each for pair in named for each in self._sources(*pair, [*keys, *x_keys], entries)]
        charts = [self._chart(key, x_keys, sources, keys) for key in keys]
        if not (drawable := [chart for chart in charts if chart.lines]):
            raise BusylogError("there is no point to draw. " + " ".join(charts[0].notes))
        drawable[0].notes += [text for chart in charts if not chart.lines for text in chart.notes]
        if keys != all_keys:
            drawable[0].notes.append(
                f"{len(keys)} of {len(all_keys):,} metrics are drawn: narrow -m for the rest."
            )
        if self.group_over:
            self._average(drawable, entries, sources)
        if self.x_name == "time":
            _in_a_fitting_unit(drawable)
        return drawable

    def _keys(self, entries: list[Entry]) -> tuple[list[Key], list[Key]]:
        known = list(dict.fromkeys(key for entry in entries if entry.found for key in entry.found.series))
        names = lookup.union([[name for name, _ in known]])
        wanted = lookup.union(lookup.matching(each, names, "metric") for each in self.patterns)
        if not (wanted := wanted or lookup.headline_metrics(entries, 2)):
            raise BusylogError("no run has a metric")
        if self.x_name and self.x_name not in ("time", "step", *names):
            lookup.matching(escape(self.x_name), ["time", *names], "metric")
        x_keys = [key for key in known if key[0] == self.x_name != "time"]
        return [key for name in wanted for key in known if key[0] == name], x_keys

    def _sources(self, entry: Entry, label: str, keys: list[Key], entries: list[Entry]) -> Iterator[_Source]:
        assert entry.run
        found = curves_of(entry.run, keys, with_times=bool(self.x_name))
        label = f"{label} (from {parent})" if (parent := entry.parent(entries)) else label
        for guest, curves in found.items():
            yield _Source(f"{label} [{guest}]" if guest else label, entry, curves, found[None])

    def _chart(self, key: Key, x_keys: list[Key], sources: list[_Source], keys: list[Key]) -> Chart:
        name, axis = key
        title = f"{name} by {axis}" if sum(other == name for other, _ in keys) > 1 else name
        smoothing = f", mean of {self.smooth}" if self.smooth > 1 else ""
        chart = Chart(title + smoothing, x_keys[0][0] if x_keys else axis, self.is_log)
        for number, source in enumerate(sources):
            if key in source.curves and (x := self._x(key, x_keys, source)) is not None:
                self._add_line(chart, key, source, number, x)
        chart.has_whole_x = not self.x_name or self.x_name == "step"
        _flatten_rounding_error(chart)
        drawn = {sources[line.number].entry.label for line in chart.lines}
        if lacking := lookup.union([[each.entry.label for each in sources if each.entry.label not in drawn]]):
            others = f" and {counted(len(lacking) - 1, 'other run')}" if len(lacking) > 1 else ""
            chart.notes.append(f"No point of {title} to draw from {lacking[0]}{others}.")
        return chart

    def _add_line(self, chart: Chart, key: Key, source: _Source, number: int, x: Array) -> None:
        def note(is_such: Array, what: str) -> None:
            if count := int(is_such.sum()):
                chart.notes.append(f"{source.label}: {counted(count, 'value')} of {key[0]} {what}")

        steps, _, y = source.curves[key]
        y = smoothed(y, self.smooth) if self.smooth > 1 else y
        is_wanted, has_x = (self.steps[0] <= steps) & (steps <= self.steps[1]), abs(x) <= _LARGEST
        note(is_wanted & ~has_x, f"with no {self.x_name} to go by")
        x, y, steps = (each[is_wanted & has_x] for each in (x, y, steps))
        is_bad = ~(abs(y) <= _LARGEST)
        note(is_bad, f"NaN or infinite, from {key[1]} {steps[is_bad].min(initial=math.inf):,.0f}")
        note(self.is_log & (y <= 0) & ~is_bad, "too low for a log scale")
        if len(x):
            chart.lines.append(Line(source.label, number, x, np.where(is_bad, np.nan, y), x[is_bad]))

    def _x(self, key: Key, x_keys: list[Key], source: _Source) -> Array | None:
        """The x values. Another metric is interpolated by step if it shares the axis, and else by time."""
        curve, curves = source.curves[key], source.owners | source.curves
        if self.x_name == "time":
            start = source.entry.found.started_at() if source.entry.found else math.inf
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

    def _average(self, charts: list[Chart], entries: list[Entry], sources: list[_Source]) -> None:
        names, groups = comparing.groups(entries, self.group_over)
        texts = {name: comparing.brief_values(name, [group[0] for group in groups]) for name in names}
        for chart in charts:
            each_runs, chart.lines = chart.lines, []
            for number, group in enumerate(groups):
                values = (f"{name}={texts[name][number]}" for name in names)
                label = f"{', '.join(values) or 'all'} ({counted(len(group), 'run')})"
                members = {entry.label for entry in group}
                if lines := [line for line in each_runs if sources[line.number].entry.label in members]:
                    chart.lines.append(mean_of(lines, label, number))
        if not any(chart.lines for chart in charts):
            raise BusylogError(f"no run with hparams has {charts[0].title}")
        charts[:] = [chart for chart in charts if chart.lines]


def _flatten_rounding_error(chart: Chart) -> None:
    low = min((np.fmin.reduce(line.y) for line in chart.lines), default=0.0)
    high = max((np.fmax.reduce(line.y) for line in chart.lines), default=0.0)
    for line in chart.lines if is_rounding_error(float(low), float(high)) else ():
        line.y = np.where(np.isnan(line.y), np.nan, low)


def _in_a_fitting_unit(charts: list[Chart]) -> None:
    longest = max(line.x.max(initial=0) for chart in charts for line in chart.lines)
    unit = "hours" if longest > 7200 else "minutes" if longest > 300 else "seconds"
    seconds = {"hours": 3600, "minutes": 60, "seconds": 1}[unit]
    for chart in charts:
        chart.x_label = unit
        for line in chart.lines:
            line.x, line.bad_x = line.x / seconds, line.bad_x / seconds
