"""Hparams and metrics, of one run or of a few side by side."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from busylog._base.text import counted
from busylog.cli.show.story import Page, code_of
from busylog.reading import Attempt
from busylog.tools import layout, lookup
from busylog.tools.catalog import Entry
from busylog.tools.charts import is_rounding_error

if TYPE_CHECKING:
    from busylog.journal.summary import Series

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_SPIKE = 4
"""A stretch shows its extreme in place of its mean if they differ by this many times the usual gap."""
Column = dict[str, str]


def _hparams(page: Page, entry: Entry) -> Column:
    return {name: entry.hparam_text(name) for name in entry.hparams if page.wants(name)}


def _results(page: Page, entry: Entry) -> Column:
    return {name: layout.number(value) for name, value in entry.results.items() if page.wants(name)}


def _facts(attempt: Attempt) -> Column:
    diff = attempt.diff
    found = {
        "commit": code_of(attempt),
        "diff's checksum": f"{zlib.crc32(diff.read_bytes()):08x}" if diff and diff.is_file() else None,
        "python": attempt.python,
        "cuda": attempt.cuda,
        "gpus": ", ".join(dict.fromkeys(attempt.gpus)),
    }
    return {name: text or "-" for name, text in found.items()}


def _rows(columns: Sequence[Column], suffix: str = "") -> list[list[str]]:
    return [[name + suffix, *(each.get(name, "-") for each in columns)] for name in lookup.union(columns)]


def _unlike(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if len(set(row[1:])) > 1]


def _table(rows: list[list[str]], notes: Iterable[str]) -> list[str]:
    columns = [layout.Column(cells) for cells in zip(*rows, strict=True)]
    return layout.table(columns) + [layout.styled(each, dim=True) for each in notes]


def settings(page: Page, entry: Entry) -> Iterator[str]:
    for noun, column in (("result", _results(page, entry)), ("hparam", _hparams(page, entry))):
        if column:
            shown, more = page.folded(_rows([column]), 12, noun)
            yield from ["", *_table([[noun, "value"], *shown], more)]


def differences(page: Page, entries: Sequence[Entry]) -> list[str]:
    lasts = [next(reversed(entry.run.attempts), Attempt(start=0)) for entry in entries if entry.run]
    all_hparams = _rows([_hparams(page, entry) for entry in entries])
    wanted = all_hparams if page.shows_all or page.patterns else _unlike(all_hparams)
    hparams, more_hparams = page.folded(wanted, 20, "hparam")
    installed = [each.packages for each in lasts]
    packages = _unlike(_rows(installed, " (package)")) if all(installed) else []
    packages, more_packages = page.folded(packages, 10, "package")
    rows = [
        ["run", *(each.label for each in entries)],
        ["status", *(each.status for each in entries)],
        *_unlike([["why", *(each.trouble.brief if each.trouble else "-" for each in entries)]]),
        *_unlike(_rows([_facts(each) for each in lasts])),
        *hparams,
        *packages,
        *_rows([_results(page, entry) for entry in entries], " (final)"),
    ]
    notes = more_hparams + more_packages
    if alike := len(all_hparams) - len(wanted):
        notes.append(f"The same in each: {counted(alike, 'hparam')}")
    return _table(rows, notes)


def metrics(page: Page, entries: Sequence[Entry]) -> Iterator[str]:
    """The table of metrics. Each metric has a row for each run, so that the runs' figures line up."""
    all_series = {entry.label: entry.found.series for entry in entries if entry.found}
    is_detail = {key: each[key].detail for each in all_series.values() for key in each if page.wants(key[0])}
    keys = sorted(key for key in is_detail if page.shows_all or page.patterns or not is_detail[key])
    first = lookup.headline_metrics(entries, 10)
    by_importance = sorted(keys, key=lambda key: key[0] not in first)
    shown, more = page.folded(by_importance, 24 // len(entries), "metric", len(is_detail) - len(keys))
    length = 24 if layout.width() >= 120 else 12
    rows = [["metric", "run", "at", "last", "min", "max", ""]]
    for name, axis in sorted(shown):
        heading = name
        for label, each in all_series.items():
            if series := each.get((name, axis)):
                figures = map(layout.number, (series.last, series.min, series.max))
                rows.append([heading, label, f"{axis} {series.step:,}", *figures, _sparkline(series, length)])
                heading = ""
    if shown:
        names, labels, *numbers, sparklines = zip(*rows, strict=True)
        columns = [layout.Column(names)]
        if len(entries) > 1:
            columns.append(layout.Column(labels))
        columns += [layout.Column(cells, is_right=True, is_flexible=False) for cells in numbers]
        yield ""
        yield from layout.table([*columns, layout.Column(sparklines, is_flexible=False)])
    yield from (layout.styled(each, dim=True) for each in more)


def _sparkline(series: "Series", length: int) -> str:
    """A metric's whole course in a few characters. A stretch that holds a NaN or an infinity shows as "!"."""
    bars = _BARS if layout.is_unicode() else _ASCII_BARS
    # Halved, so that their differences are finite.
    parts = [(total / count / 2, low / 2, high / 2) for _, count, total, low, high in series.course(length)]
    usual = median([high - low for mean, low, high in parts if math.isfinite(mean)] or [0]) / 2
    levels = []
    for mean, low, high in parts:
        extreme = max(low, high, key=lambda each: abs(each - mean))
        levels.append(extreme if math.isfinite(mean) and abs(extreme - mean) > _SPIKE * usual else mean)
    finite = [level for level in levels if math.isfinite(level)] or [0]
    low, high = min(finite), max(finite)
    spread = math.inf if math.isclose(low, high) or is_rounding_error(series.min, series.max) else high - low
    return "".join(bars[round((each - low) / spread * 7)] if math.isfinite(each) else "!" for each in levels)
