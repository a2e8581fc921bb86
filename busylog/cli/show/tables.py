"""Hparams and metrics, of one run or of a few side by side."""

import zlib
from collections.abc import Iterator, Sequence

from busylog._base.text import counted
from busylog.cli import catalog, layout, lookup
from busylog.cli.catalog import Entry
from busylog.cli.show.page import Page
from busylog.cli.show.sparkline import sparkline
from busylog.cli.show.story import code_of
from busylog.reading import Attempt

Column = dict[str, str]


def _hparams(page: Page, entry: Entry) -> Column:
    return {name: catalog.text_of(value) for name, value in entry.hparams.items() if page.wants(name)}


def _results(page: Page, entry: Entry) -> Column:
    return {name: layout.number(value) for name, value in entry.results.items() if page.wants(name)}


def _facts(attempt: Attempt) -> Column:
    has_diff = attempt.diff and attempt.diff.is_file()
    found = {
        "cause": attempt.error,
        "commit": code_of(attempt),
        "diff's checksum": f"{zlib.crc32(attempt.diff.read_bytes()):08x}"
        if attempt.diff and has_diff
        else None,
        "python": attempt.python,
        "cuda": attempt.cuda,
        "gpus": ", ".join(dict.fromkeys(attempt.gpus)),
    }
    return {name: text or "-" for name, text in found.items()}


def _rows(columns: Sequence[Column], suffix: str = "") -> list[list[str]]:
    return [[name + suffix, *(each.get(name, "-") for each in columns)] for name in lookup.union(columns)]


def _unlike(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if len(set(row[1:])) > 1]


def settings(page: Page, entry: Entry) -> Iterator[str]:
    for noun, column in (("result", _results(page, entry)), ("hparam", _hparams(page, entry))):
        if column:
            shown, more = page.folded(_rows([column]), 12, noun)
            yield from ["", *layout.table([[noun, "value"], *shown], flexible=(0, 1)), *more]


def differences(page: Page, entries: Sequence[Entry]) -> Iterator[str]:
    lasts = [next(reversed(entry.attempts()), Attempt(start=0)) for entry in entries]
    all_hparams = _rows([_hparams(page, entry) for entry in entries])
    wanted = all_hparams if page.shows_all or page.patterns else _unlike(all_hparams)
    hparams, more_hparams = page.folded(wanted, 20, "hparam")
    installed = [each.packages for each in lasts]
    packages = _unlike(_rows(installed, " (package)")) if all(installed) else []
    packages, more_packages = page.folded(packages, 10, "package")
    rows = [
        ["run", *(each.label for each in entries)],
        ["status", *(each.status for each in entries)],
        *_unlike(_rows([_facts(each) for each in lasts])),
        *hparams,
        *packages,
        *_rows([_results(page, entry) for entry in entries], " (final)"),
    ]
    yield from (*layout.table(rows, flexible=range(len(entries) + 1)), *more_hparams, *more_packages)
    if alike := len(all_hparams) - len(wanted):
        yield layout.styled(f"The same in each: {counted(alike, 'hparam')}", dim=True)


def metrics(page: Page, entries: Sequence[Entry]) -> Iterator[str]:
    """The table of metrics. Each metric has a row for each run, so that the runs' figures line up."""
    all_series = [entry.found.series if entry.found else {} for entry in entries]
    is_detail = {
        key: series.detail for each in all_series for key, series in each.items() if page.wants(key[0])
    }
    keys = sorted(key for key in is_detail if page.shows_all or page.patterns or not is_detail[key])
    first = lookup.headline_metrics(entries, 10)
    by_importance = sorted(keys, key=lambda key: key[0] not in first)
    shown, more = page.folded(by_importance, 24 // len(entries), "metric", len(is_detail) - len(keys))
    several, length = len(entries) > 1, 24 if layout.width() >= 120 else 12
    rows = [["metric", *["run"] * several, "at", "last", "min", "max", ""]]
    for key in sorted(shown):
        name = key[0]
        for entry, each in zip(entries, all_series, strict=True):
            if series := each.get(key):
                figures = map(layout.number, (series.last, series.min, series.max))
                rows.append(
                    [
                        name,
                        *[entry.label] * several,
                        f"{key[1]} {series.step:,}",
                        *figures,
                        sparkline(series, length),
                    ]
                )
                name = ""
    if shown:
        yield ""
        yield from layout.table(rows, right=range(1 + several, 5 + several), flexible=range(1 + several))
    yield from more
