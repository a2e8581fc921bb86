"""Moves guests' events from their journals into the run's, exactly once.

Each frame of guests' events also holds the guests' cursors, so a kill keeps both or neither. A guest's
journal is removed only after the run's journal has reached the disk.
"""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from busylog._base import files
from busylog._base.failures import Failure
from busylog._base.threads import Lane
from busylog._base.warner import Warner
from busylog.delivery.live_journal import LiveJournal
from busylog.errors import JournalError
from busylog.guests import journals as guests
from busylog.guests.journals import GuestReader
from busylog.journal.format import GUESTS_FOLDER
from busylog.journal.lock import marks_of_tidying
from busylog.journal.reader import damage_message
from busylog.journal.records import Record, Row, Taken
from busylog.journal.writer import JournalWriter
from busylog.runtime.barrier import Barrier

LOOK_SECONDS = 0.25
SILENT_SECONDS = 120.0
"""A guest counts as dead once its journal has not changed for this long, unless it is seen to be locked."""
_PROBE_SECONDS = 5.0
_PATIENCE_SECONDS = 5.0
_LINGER_SECONDS = 0.3
_BATCH_BYTES = 1 << 19


def _size_of(record: Record) -> int:
    return 100 + len(record.data if isinstance(record, Row) else record.fields)


class _Guest:
    def __init__(self, reader: GuestReader) -> None:
        self.reader, self._seen = reader, (0, 0)
        self._heard_at = self._probe_at = time.monotonic()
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

    def has_news(self, is_asked: bool) -> bool:
        now, file = time.monotonic(), self.reader.file
        descriptor = os.open(file.path, os.O_RDONLY)  # NFS asks its server at an open, and not at a stat.
        try:
            status = os.fstat(descriptor)
            has_grown = status.st_size != self._seen[0]
            if (seen := (status.st_size, status.st_mtime_ns)) != self._seen:
                self._seen, self._heard_at = seen, now
            if has_grown or is_asked or now >= self._probe_at or self.reader.has_closed:
                is_locked, self._probe_at = file.is_locked(), now + _PROBE_SECONDS
                self._is_free = None if is_locked is None else not is_locked
                is_sure = bool(self._is_free and file.is_from_here)  # Another machine's lock may not show.
                is_silent = now - self._heard_at > SILENT_SECONDS
                self._has_died = is_sure or (is_silent and self._is_free is not False)
        finally:
            os.close(descriptor)
        can_go_on = self.reader.waits_for_media and not self.may_be_encoding
        return has_grown or self.is_over or can_go_on or not self.is_read


class Collector:
    """Its own thread reads guests' journals, and the loop appends what was read. The two take turns."""

    def __init__(
        self,
        writer: JournalWriter,
        journal: LiveJournal,
        add: Callable[[list[Record], Taken], None],
        warn: Warner,
        is_owner: bool,
    ) -> None:
        self.problems: dict[object, str] = {}
        self._writer, self._journal, self._add, self._warn = writer, journal, add, warn
        self._cursors, self._gone = writer.outline.guests.copy(), list[str]()
        self._guests: dict[str, _Guest] = {}
        """By file name."""
        self._folder: Path | None = None
        self._is_owner, self._is_started, self.has_files = is_owner, False, False
        self._look_at = 0.0
        self._guests_path = os.fspath(writer.path.with_name(GUESTS_FOLDER))
        self._lane, self._nudge = Lane("guests"), threading.Event()
        self.is_closing = False
        """Once this is set, no more events are collected, as the subscribers would miss them."""
        self._asked = self._answered = 0
        self._progress_at, self._lingers, self._is_stopped = 0.0, False, False

    # On the loop.

    def start(self) -> None:
        """Starts looking for guests on a timer. Before this call, the thread looks only when a gate asks."""
        self._is_started = True
        self._nudge.set()

    def tick(self) -> None:
        """Until there is a guest, the journal's thread looks for one, as that is about to wake anyway."""
        is_due = self._is_started and not self.has_files and time.monotonic() >= self._look_at
        if is_due and self._journal.lane:
            self._look_at = math.inf
            self._journal.lane.post(self._look_for_first_guest)

    def gate(self, barrier: Barrier | None, *, lingers: bool = False) -> Callable[[], bool]:
        """Returns an order that holds the queue until what guests wrote before its turn is collected.

        With `lingers`, guests that are still attached get a moment more to write what they have emitted.
        """
        question = 0

        def holds() -> bool:
            nonlocal question
            if not question:
                self._asked = question = self._asked + 1
                self._progress_at, self._lingers = time.monotonic(), lingers
                self._nudge.set()
            if self._answered >= question:
                return False
            until = barrier.halfway if barrier else math.inf
            if (
                time.monotonic() < min(until, self._progress_at + _PATIENCE_SECONDS)
                and not self._journal.trouble
            ):
                return True
            if self._guests:
                self.problems[None] = (
                    "guests' events were not all taken in time. Their own journals keep them"
                )
            return False

        return holds

    async def keep_collecting(self, on_answer: Callable[[], None]) -> None:
        while True:
            asked, with_news = await self._lane.run(self._wait_for_news)
            batches = self._batches(with_news)
            while with_news and (batch := await self._lane.run(next, batches, None)):
                while self._journal.trouble or not self._journal.has_room:
                    await anyio.sleep(0.05)
                if self.is_closing:
                    return
                self._add(*batch)
                self._progress_at = time.monotonic()
            if spent := [guest for guest in with_news if guest.is_over and guest.is_read]:
                await self._journal.sync()
                if not (self._journal.trouble or self._journal.unstored):
                    await self._lane.run(self._remove, spent)
            if self._lingers and self._guests:
                self._lingers = False
                await anyio.sleep(_LINGER_SECONDS)
                self._nudge.set()
            elif asked > self._answered:
                self._answered = asked
                self.problems.pop(None, None)
                on_answer()

    def stop(self) -> None:
        self._is_stopped = True
        self._nudge.set()
        self._lane.stop()

    # On the journal's thread.

    def _look_for_first_guest(self) -> None:
        self._look_at = time.monotonic() + LOOK_SECONDS / 2  # So at the next tick, unless ticks are urgent.
        try:
            may_have_files = os.access(self._guests_path, os.F_OK) and bool(os.listdir(self._guests_path))
        except OSError:
            may_have_files = True
        if may_have_files or self._journal.displacement:
            self._nudge.set()

    # On its own thread.

    def _wait_for_news(self) -> tuple[int, list[_Guest]]:
        """Polls until a guest has news or a gate asks, so that idle guests never wake the loop."""
        while True:
            self._nudge.wait(LOOK_SECONDS if self._is_started and self.has_files else None)
            self._nudge.clear()
            asked, with_news = self._asked, []
            if self._is_stopped:
                return asked, []
            with self._noting_trouble("the guests' folder"):
                self._list()
            for name, guest in self._guests.items():
                with self._noting_trouble(name):
                    with_news += [guest] * guest.has_news(asked > self._answered)
            if with_news or asked > self._answered:
                return asked, with_news

    def _list(self) -> None:
        names = guests.names_in(folder) if (folder := self._writer.folder_now()) else None
        self.has_files = bool(names)
        if folder is None or names is None or self._writer.folder_now() != folder:
            self._guests = {}  # The cursors are kept, as the run's folder may only be moving.
            return
        known, self._folder = self._guests if folder == self._folder else {}, folder
        self._guests = {
            name: guest for name in sorted(names) if (guest := known.get(name) or self._new(folder, name))
        }
        if (
            len(names) > 2 * len(self._guests) and self._is_owner
        ):  # Nobody tidies a run while its owner lives.
            for mark in marks_of_tidying(folder):
                mark.unlink(missing_ok=True)
        if len(self._cursors) > len(self._guests):
            ids = {name.partition(".")[0] for name in names}
            self._gone += [id for id in self._cursors if id not in ids]
            self._cursors = {id: cursor for id, cursor in self._cursors.items() if id in ids}

    def _new(self, folder: Path, name: str) -> _Guest | None:
        file = guests.guest_file(folder, name)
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
        if self._folder:  # Without a sync, a power cut could bring back a file whose cursor is forgotten.
            files.sync_folder(self._folder / GUESTS_FOLDER)

    def _on_damage(self, path: Path, start: int, stop: int) -> None:
        self.problems[path] = f"events of a guest were lost: {damage_message(path, start, stop)}"
        self._warn(self.problems[path], path)

    @contextmanager
    def _noting_trouble(self, name: str) -> Iterator[None]:
        """Records an error as a problem, and goes on. The work is tried again at the next look."""
        try:
            yield
            self.problems.pop(name, None)
        except FileNotFoundError:
            pass
        except (OSError, JournalError) as error:
            self.problems[name] = f"a guest's events can't be taken ({Failure.of(error).message})"
            self._warn(self.problems[name], name)
