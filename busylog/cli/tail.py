"""`busylog tail`"""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import click

from busylog.events import Event
from busylog.journal import format, guests
from busylog.journal.history import kept_records
from busylog.journal.index import Index
from busylog.journal.lock import is_being_written
from busylog.journal.outline import Outline
from busylog.journal.reader import Scanner, damage_message
from busylog.journal.records import Record
from busylog.reading import read
from busylog.reading.restore import records_in, to_event
from busylog.subscribers.console import Console
from busylog.warner import Warner

_POLL_SECONDS = 0.1
_RECENT_BYTES = 1 << 17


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
def tail(run: Path, lines: int, every: float) -> None:
    """Follow a live run until it ends."""
    reader, warn = read(run), Warner()
    path, media = reader.run_dir / format.FILE_NAME, reader.run_dir / format.MEDIA_FOLDER
    outline, untaken = guests.untaken(
        reader.run_dir, Index(path).outline, lambda *span: warn(damage_message(*span))
    )
    last = _last(path, outline, lines)
    last += () if reader.status == "running" else untaken  # Else they are about to come.
    Console(every=0).write([event for record in last if (event := to_event(record, media))])
    printer = Console(every=every)
    scanner = Scanner(path, outline.stretches[-1].offset, lambda *span: warn(damage_message(path, *span)))

    def new_events() -> Iterator[list[Event]]:
        for offset, following, frame in scanner.frames():
            if offset >= outline.size:
                if (records := records_in(frame)) is None:
                    warn(damage_message(path, offset, following))
                yield [event for record in records or () if (event := to_event(record, media))]

    is_live = True
    while is_live:
        is_live = is_being_written(path)  # Asked first, so that the last read misses nothing.
        for events in new_events():
            printer.write(events)
        printer.write([])
        time.sleep(_POLL_SECONDS * is_live)
    printer.flush()
    printer.close("finished")
    click.echo(f"run {reader.status}", err=True)


def _last(path: Path, outline: Outline, count: int) -> deque[Record]:
    """Reads ever more of the journal's end, until that holds enough."""
    back = _RECENT_BYTES
    while True:
        batches = kept_records(path, outline, outline.position_of_last(back))
        shown = (each for records in batches for each in records if not getattr(each, "detail", False))
        last = deque(shown, count)
        if len(last) == count or back >= outline.size:
            return last
        back *= 8
