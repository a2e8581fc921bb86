"""`busylog tail`"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from busylog._base.text import did_you_mean, matches
from busylog._base.warner import Warner
from busylog.capture.kinds.base import Named
from busylog.events import Event, Metrics, Progress
from busylog.guests import journals as guests
from busylog.journal import format
from busylog.journal.history import kept_records
from busylog.journal.index import Index
from busylog.journal.lock import is_being_written
from busylog.journal.outline import Outline
from busylog.journal.reader import Scanner, damage_message
from busylog.journal.records import Data, Record
from busylog.reading import read
from busylog.reading.restore import records_in, to_event
from busylog.subscribers.console import Console
from busylog.subscribers.selection import selector
from busylog.tools import catalog, layout, printing

_POLL_SECONDS = 0.1
_RECENT_BYTES, _MOST_ROWS = 1 << 17, 20
Select = Callable[[list[Any]], list[Any]]


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "-n",
    "--lines",
    default=10,
    show_default=True,
    type=click.IntRange(0),
    help="How many past events to show.",
)
@click.option(
    "--every",
    default=0.5,
    show_default=True,
    type=click.FloatRange(0),
    help="Seconds between lines. 0 shows every event.",
)
@click.option(
    "-m",
    "--match",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Show only the names that match, and alerts.",
)
def tail(run: Path, lines: int, every: float, patterns: tuple[str, ...]) -> None:
    """Follow a live run until it ends."""
    reader, warn, select = read(catalog.one_folder(run)), Warner(), _selector(patterns)
    path, media = reader.run_dir / format.FILE_NAME, reader.run_dir / format.MEDIA_FOLDER
    outline, untaken = guests.untaken(
        reader.run_dir, Index(path).outline, lambda *span: warn(damage_message(*span))
    )
    earlier, last = _last(path, outline, lines, select)
    last = [*last, *([] if reader.status == "running" else select(untaken))]  # A live run will add them.
    printer = _Printer(patterns, _events(earlier, media))
    printer.write(_events(last[-lines:] if lines else [], media))
    printer.set_pace(every)
    scanner = Scanner(path, outline.stretches[-1].offset, lambda *span: warn(damage_message(path, *span)))

    def new_events() -> Iterator[list[Event]]:
        for offset, following, frame in scanner.frames():
            if offset >= outline.size:
                if (records := records_in(frame)) is None:
                    warn(damage_message(path, offset, following))
                yield _events(select(records or []), media)

    is_live = True
    while is_live:
        is_live = is_being_written(path)  # Asked first, so that the last read misses nothing.
        for events in new_events():
            printer.write(events)
        printer.write([])
        if is_live:
            time.sleep(_POLL_SECONDS)
    printer.flush()
    printer.close("finished")
    if not printer.has_shown:
        known = [*reader.names, *(each.name for each in reader._things().named())]
        for pattern in patterns:
            layout.note(f"Nothing matched {pattern!r}. {did_you_mean(pattern, known)}")
    click.echo(f"run {reader.status}", err=True)


class _Printer(Console):
    """A console that shows texts and tables. It learns when phases began from `earlier` progress."""

    def __init__(self, patterns: Sequence[str], earlier: list[Event]) -> None:
        super().__init__(every=0)
        self.only, self.has_shown = tuple(patterns) or None, False
        for event in earlier:
            if isinstance(event, Progress):
                list(self._wording.progress(event, with_steps=False))

    def set_pace(self, every: float) -> None:
        self._wording.every = every

    def write(self, events: Sequence[Any]) -> None:
        self.has_shown |= any(isinstance(event, Metrics | Named) for event in events)
        super().write(events)

    def _note(self, event: Any) -> None:
        if isinstance(event, Metrics):
            return super()._note(event)
        self._print_newest()
        return self._screen.show("\n".join(printing.lines_of(event, _MOST_ROWS)))


def _events(records: Iterable[Any], media: Path) -> list[Event]:
    return [event for record in records if (event := to_event(record, media, is_for_reader=True))]


def _selector(patterns: Sequence[str]) -> Select:
    """Returns a filter that keeps alerts and what matches. With no patterns, it drops only watchers' rows."""
    if not patterns:
        return lambda records: [each for each in records if not getattr(each, "detail", False)]
    narrowed = selector(patterns)

    def is_wanted(record: Any) -> bool:
        if type(record) is not Data or record.kind == "Alert":
            return True
        return record.axis is not None and matches(getattr(to_event(record, Path()), "name", ""), patterns)

    return lambda records: narrowed(list(filter(is_wanted, records)))


def _last(path: Path, outline: Outline, count: int, select: Select) -> tuple[list[Record], list[Record]]:
    """Returns earlier progress, back to where the shown phases began, and the last `count` records."""
    back = _RECENT_BYTES
    while True:
        last, earlier = deque[Record](), list[Record]()
        for records in kept_records(path, outline, outline.position_of_last(back)):
            last += select(records)
            passed = [last.popleft() for _ in range(len(last) - count)]
            earlier += [each for each in passed if type(each) is Data and each.kind == "Progress"]
        steps = [each for each in _events([*earlier, *last], path) if isinstance(each, Progress)]
        begun = {(each.phase, each.suffix, each.epoch) for each in steps if each.step <= 1}
        shown = steps[max(len(earlier) - 1, 0) :]
        if back >= outline.size or (
            len(last) == count and all((each.phase, each.suffix, each.epoch) in begun for each in shown)
        ):
            return earlier, list(last)
        back *= 8
