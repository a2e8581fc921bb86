"""Moves guests' events from their journals into the run's, exactly once.

Each frame of guests' events also holds the guests' cursors, so a kill keeps both or neither. A guest's
journal is removed only after the run's journal has reached the disk.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from busylog._base import files
from busylog._base.failures import Failure
from busylog._base.threads import Wakeup
from busylog.errors import JournalError
from busylog.guests import journals as guests
from busylog.guests.journals import GuestReader
from busylog.journal.format import GUESTS_FOLDER
from busylog.journal.lock import marks_of_tidying
from busylog.journal.reader import damage_message
from busylog.journal.records import Record, Row, Taken
from busylog.journal.writer import JournalWriter
from busylog.runtime.barrier import Barrier
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop

LOOK_SECONDS = 0.25
SILENT_SECONDS = 120.0
"""A guest counts as dead once its journal has not changed for this long, unless it is seen to be locked."""
_PROBE_SECONDS = 5.0
_PATIENCE_SECONDS = 5.0
_LINGER_SECONDS = 0.6
"""A guest writes at its next tick, which may be late on a busy machine."""
_BATCH_BYTES = 1 << 19


def _size_of(record: Record) -> int:
    return 100 + len(record.data if isinstance(record, Row) else record.fields)


def _status_of(path: Path) -> os.stat_result:
    with path.open("rb", buffering=0) as file:  # NFS asks its server at an open, and not at a stat.
        return os.fstat(file.fileno())


class _Guest:
    def __init__(self, reader: GuestReader) -> None:
        self.reader, self._seen = reader, (0, 0)
        self._heard_at = time.monotonic()
        self._is_free: bool | None = False
        self._has_died = False
        self.is_read = True
        """False if the last reading failed."""

    @property
    def may_be_encoding(self) -> bool:
        return not (self._is_free or self._has_died)

    @property
    def is_over(self) -> bool:
        return self._has_died or (self.reader.has_closed and self._is_free is not False)

    def has_news(self) -> bool:
        now, file = time.monotonic(), self.reader.file
        status = _status_of(file.path)
        has_grown = status.st_size != self._seen[0]
        if (seen := (status.st_size, status.st_mtime_ns)) != self._seen:
            self._seen, self._heard_at = seen, now
        is_locked = file.is_locked()
        self._is_free = None if is_locked is None else not is_locked
        is_sure = bool(self._is_free and file.is_from_here)  # Another machine's lock may not show.
        is_silent = now - self._heard_at > SILENT_SECONDS
        self._has_died = is_sure or (is_silent and self._is_free is not False)
        can_go_on = self.reader.waits_for_media and not self.may_be_encoding
        return has_grown or self.is_over or can_go_on or not self.is_read


class Collector(Feature):
    """Another thread reads guests' journals, and the loop appends what was read. The two take turns."""

    def __init__(self, loop: Loop, writer: JournalWriter) -> None:
        self._loop, self._journal, self._warn = loop, loop.journal, loop.queue.warn
        self._claim, self._folder = writer.claim, writer.path.parent
        self._problems: dict[object, str] = {}
        self._cursors, self._gone = writer.outline.guests.copy(), list[str]()
        self._guests: dict[str, _Guest] = {}
        """By file name."""
        self._guests_path = os.fspath(self._folder / GUESTS_FOLDER)
        self._sizes: dict[str, int] = {}
        self._peek_at, self._look_at = math.inf, 0.0
        self._lane, self._wakeup = loop.new_lane(), Wakeup()
        self._asked = self._answered = 0
        self._progress_at = 0.0
        self._lingers = self._is_closing = False

    # On the loop.

    def on_subscribed(self) -> None:
        self._peek_at = 0.0

    def on_change(self) -> None:
        """Until there is a guest, the journal's thread looks for one, as that is about to wake anyway."""
        if time.monotonic() >= self._peek_at and self._journal.lane:
            self._peek_at = math.inf
            (self._lane if self._sizes else self._journal.lane).post(self._peek)

    def gate(self, barrier: Barrier | None) -> Callable[[], bool]:
        """Holds the queue until what guests wrote before its turn is collected."""
        question = 0

        def holds() -> bool:
            nonlocal question
            if not question:
                self._asked = question = self._asked + 1
                self._progress_at = time.monotonic()
                # At an owner's close, guests get a moment more to write what they have emitted.
                self._lingers = bool(barrier and barrier.status) and self._loop.role.is_owner
                self._wakeup.set()
            if self._answered >= question:
                return False
            until = min(barrier.halfway if barrier else math.inf, self._progress_at + _PATIENCE_SECONDS)
            if time.monotonic() < until and not self._journal.trouble:
                return True
            if self._guests:
                self._problems[None] = (
                    "guests' events were not all taken in time. Their own journals keep them"
                )
            return False

        return holds

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            asked = self._asked
            with_news = await self._lane.run(self._with_news)
            batches = self._batches(with_news)
            while with_news and (batch := await self._lane.run(next, batches, None)):
                await self._loop.changes.until(lambda: self._journal.has_room and not self._journal.trouble)
                if self._is_closing:
                    return
                self._loop.dispatcher.add_from_elsewhere(*batch)
                self._progress_at = time.monotonic()
            if spent := [guest for guest in with_news if guest.is_over and guest.is_read]:
                await self._journal.sync()
                if not (self._journal.trouble or self._journal.unstored):
                    await self._lane.run(self._remove, spent)
            if self._lingers and not all(guest.is_over for guest in self._guests.values()):
                self._lingers = False
                await anyio.sleep(_LINGER_SECONDS)
                self._wakeup.set()
            elif asked > self._answered:
                self._answered = asked
                self._problems.pop(None, None)
                self._loop.wakeup.set()

    def on_closing(self) -> None:
        self._is_closing = True

    async def finish(self, barrier: Barrier) -> None:
        is_alone = self._loop.role.is_owner and not self._guests
        if is_alone and not barrier.unfinished and self._loop.flushed_by_all() >= self._journal.end:
            await self._loop.media.remove_all_in_transit()

    def problems(self) -> Iterable[str]:
        return self._problems.copy().values()

    # On another thread.

    def _peek(self) -> None:
        """Wakes the task if a file has come or grown, or now and then, so that idle guests cost little."""
        sizes: dict[str, int] = {}
        with suppress(OSError):
            if os.access(self._guests_path, os.F_OK):
                sizes = {path.name: _status_of(path).st_size for path in Path(self._guests_path).iterdir()}
        if sizes != self._sizes or self._problems or (sizes and time.monotonic() >= self._look_at):
            self._look_at = time.monotonic() + _PROBE_SECONDS
            self._wakeup.set_from_thread()
        self._sizes = sizes
        self._peek_at = time.monotonic() + LOOK_SECONDS / 2  # So at the next tick, unless ticks are urgent.

    def _with_news(self) -> list[_Guest]:
        with self._noting_trouble("the guests' folder"):
            self._list()
        with_news = []
        for name, guest in self._guests.items():
            with self._noting_trouble(name):
                if guest.has_news():
                    with_news.append(guest)
        return with_news

    def _list(self) -> None:
        names = guests.names_in(self._folder)
        if names is None or not self._claim.holds():  # If the folder has moved, a sync there takes the rest.
            self._guests = {}
            return
        found = ((name, self._guests.get(name) or self._new(name)) for name in sorted(names))
        self._guests = {name: guest for name, guest in found if guest}
        has_other_files = len(names) > 2 * len(self._guests)
        if has_other_files and not self._loop.role.is_brief:  # Nobody tidies a run while its owner lives.
            for mark in marks_of_tidying(self._folder):
                mark.unlink(missing_ok=True)
        if len(self._cursors) > len(self._guests):
            ids = {name.partition(".")[0] for name in names}
            self._gone += [id for id in self._cursors if id not in ids]
            self._cursors = {id: cursor for id, cursor in self._cursors.items() if id in ids}

    def _new(self, name: str) -> _Guest | None:
        file = guests.guest_file(self._folder, name)
        return (
            _Guest(GuestReader(file, self._cursors.get(file.id, (0, 0)), self._on_damage)) if file else None
        )

    def _batches(self, with_news: list[_Guest]) -> Iterator[tuple[list[Record], Taken]]:
        found: dict[str, list[Record]] = defaultdict(list)
        size = 0
        for guest in with_news:
            reader, guest.is_read = guest.reader, False
            with self._noting_trouble(reader.file.path.name):
                for records in reader.batches(may_be_encoding=guest.may_be_encoding):
                    found[reader.file.id] += records
                    self._cursors[reader.file.id] = reader.cursor
                    size += sum(map(_size_of, records))
                    if size > _BATCH_BYTES:
                        yield self._batch(found)
                        found, size = defaultdict(list), 0
                guest.is_read = True
        if size:
            yield self._batch(found)

    def _batch(self, found: dict[str, list[Record]]) -> tuple[list[Record], Taken]:
        taken, self._gone = Taken({id: self._cursors[id] for id in found}, self._gone), []
        return guests.in_order_of_time(found.values()), taken

    def _remove(self, spent: list[_Guest]) -> None:
        for guest in spent:
            with self._noting_trouble(guest.reader.file.path.name):
                guest.reader.file.remove()
                del self._guests[guest.reader.file.path.name]
        # Without a sync, a power cut could bring back a file whose cursor is forgotten.
        files.sync_folder(self._folder / GUESTS_FOLDER)

    def _on_damage(self, path: Path, start: int, stop: int) -> None:
        self._problems[path] = f"events of a guest were lost: {damage_message(path, start, stop)}"
        self._warn(self._problems[path], path)

    @contextmanager
    def _noting_trouble(self, name: str) -> Iterator[None]:
        """Records an error as a problem, and goes on. The work is tried again at the next look."""
        try:
            yield
            self._problems.pop(name, None)
        except FileNotFoundError:
            pass
        except (OSError, JournalError) as error:
            self._problems[name] = f"a guest's events can't be taken ({Failure.of(error).message})"
            self._warn(self._problems[name], name)
