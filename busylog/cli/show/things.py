"""Texts, tables and media: which a run has, and one step's."""

from collections.abc import Iterator

from busylog._base.text import counted
from busylog.cli.show.story import Page
from busylog.errors import BusylogError
from busylog.reading.things import Logged
from busylog.tools import layout, printing
from busylog.tools.catalog import Entry

_MOST_ROWS = 100
_NOUNS = {"Log": "log line", "Progress": "report of progress", "TensorBoardRecord": "record for TensorBoard"}
_SHOWN_ELSEWHERE = ("HParams", "Alert", "WandBCall")


def wanted(page: Page, entry: Entry) -> list[Logged]:
    return [each for each in entry.things.named() if page.wants(each.name)]


def _steps(logged: Logged) -> str:
    return f"{logged.axis} {logged.first:,}" + ("" if logged.first == logged.last else f" to {logged.last:,}")


def listing(page: Page, entries: list[Entry]) -> Iterator[str]:
    found = [(each, entry.label) for entry in entries for each in wanted(page, entry)]
    found.sort(key=lambda each: each[0].kind == "Histogram")  # A model has hundreds.
    shown, more = page.folded(found, 12, "name")
    if shown:
        rows = [
            [each.name, run, each.kind.rpartition(":")[2].lower(), f"{each.times:,}", _steps(each)]
            for each, run in shown
        ]
        names, runs, kinds, times, steps = zip(
            ["also logged", "run", "kind", "times", "at"], *rows, strict=True
        )
        columns = [
            layout.Column(names),
            *([layout.Column(runs)] if len(entries) > 1 else []),
            layout.Column(kinds),
        ]
        yield ""
        yield from layout.table([*columns, layout.Column(times, is_right=True), layout.Column(steps)])
        yield from (layout.styled(each, dim=True) for each in [*more, "To read one: -m NAME [--step N]"])
    unnamed = entries[0].things.unnamed() if len(entries) == 1 and not page.patterns else {}
    if others := [
        f"{_NOUNS.get(kind, kind)}: {count:,}"
        for kind, count in unnamed.items()
        if kind not in _SHOWN_ELSEWHERE
    ]:
        yield from ["", layout.shortened(f"With no step. {', '.join(others)}", layout.width())]


def contents(page: Page, entries: list[Entry], step: int | None) -> Iterator[str]:
    """By default each one's last step."""
    found = [(entry, each) for entry in entries for each in wanted(page, entry)]
    has_shown = False
    for entry, logged in found:
        events = list(entry.things.events(logged, logged.last if step is None else step))
        if events and len(entries) > 1:
            yield layout.styled(layout.shortened(entry.label, layout.width()), bold=True)
        for event in events:
            yield from printing.lines_of(event, None if page.shows_all else _MOST_ROWS)
        if events and step is None and logged.first != logged.last:
            times = counted(logged.times, "time")
            layout.note(f"{logged.name} was logged {times}, at {_steps(logged)}. Choose with --step.")
        has_shown |= bool(events)
    if step is not None and not has_shown:
        if not found:
            raise BusylogError("--step needs -m NAME, with the name of a text, a table or media")
        entry, logged = found[0]
        near = " and ".join(f"{each:,}" for each in entry.things.steps_around(logged, step))
        raise BusylogError(
            f"{logged.name!r} has nothing at {logged.axis} {step:,}. The nearest: {near or 'none'}"
        )
