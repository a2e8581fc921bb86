"""The journal as the bus sees it: recent frames in memory, all of them on disk."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio

from busylog._base.failures import Failure
from busylog._base.threads import Lane, OwnLane, Pool, SharedLane, Wakeup
from busylog._base.warner import Warner
from busylog.delivery.retry import Retries
from busylog.journal import cursors, format
from busylog.journal.format import Frame
from busylog.journal.outline import Outline
from busylog.journal.reader import scan
from busylog.journal.records import Note, Record, Taken
from busylog.journal.writer import JournalWriter

T = TypeVar("T")

_READ_BYTES = 1 << 19
_WRITE_BYTES = 4 << 20
_CACHE_BYTES = 8 << 20
_STUCK_SECONDS = 4.0
_LOOK_SECONDS = 1.0
SYNC_SECONDS = 3.0
_MOST_UNSYNCED_BYTES = 16 << 20


def _weight(frame: Frame) -> int:
    return len(frame.payload) + 200 + sum(layout.memory for layout in frame.layouts.values())


class LiveJournal:
    def __init__(
        self,
        writer: JournalWriter | None,
        max_bytes: int,
        warn: Warner,
        pool: Pool,
        on_change: Callable[[], None],
    ) -> None:
        self.writer = writer
        self.outline = writer.outline if writer else Outline()
        # A subscriber can be ahead of a journal that lost its end, and no position is used twice.
        self.end = max(self.outline.end, cursors.furthest(writer.path.parent)) if writer else 0
        self.last_news = 0
        """The position after the last frame that held anything but plain rows of metrics."""
        self.retries = Retries()
        self.displacement: str | None = None
        self.give_way: Callable[[], None] | None = None
        """If set, a takeover is no trouble. This is called, and from then on nothing is stored."""
        self.unstored = 0
        """How many events were dropped from a full buffer before they reached the disk."""
        self._max_bytes, self._warn, self._on_change = max_bytes, warn, on_change
        self.lane = OwnLane("journal") if writer else None
        # A sync can take many seconds beside a checkpoint's writes, and appends must not wait for it.
        self._sync_lane = SharedLane(pool)
        self._sync_at = time.monotonic() + SYNC_SECONDS
        self._wakeup = Wakeup()
        self._recent: deque[Frame] = deque()
        self._unwritten: deque[Frame] = deque()
        self._recent_bytes = self._unwritten_bytes = self._writing_bytes = 0
        self._written = self._released = self.end
        self._writing_since: float | None = None
        self._syncs: list[anyio.Event] = []

    @property
    def held(self) -> int:
        return max(self._recent_bytes, self._unwritten_bytes)

    def held_after(self, position: int) -> int:
        return sum(_weight(frame) for frame in self._recent.copy() if frame.end > position)

    @property
    def trouble(self) -> str | None:
        if (since := self._writing_since) is not None and time.monotonic() - since > _STUCK_SECONDS:
            return "the disk is not answering"
        return failure.message if (failure := self.retries.failure) else None

    @property
    def _disk_works(self) -> bool:
        return self.writer is not None and self.trouble is None

    @property
    def has_room(self) -> bool:
        """A disk that is only slow holds the queue back. One that has failed holds nothing back."""
        return self._unwritten_bytes < self._max_bytes or not self._disk_works

    @property
    def is_about_to_change(self) -> bool:
        """Whether a write is about to start, after which `on_change` is called."""
        return bool(self._unwritten) and self._writing_since is None and self.retries.failure is None

    @property
    def released(self) -> int:
        """How far subscribers may read. While the disk works, they get only what the journal's file has."""
        self._released = max(self._released, self._written if self._disk_works else self.end)
        return self._released

    def append_records(self, records: list[Record], taken: Taken | None, has_news: bool) -> Frame:
        self._append(frame := format.records_frame(self.end, records, taken))
        if has_news:
            self.last_news = self.end
        return frame

    def append_note(self, note: Note) -> None:
        self.outline.add_note(self.end, note)
        self._append(format.note_frame(self.end, note))

    def _append(self, frame: Frame) -> None:
        if frame.end > frame.first:
            self.end = frame.end
            self._recent.append(frame)
            self._recent_bytes += _weight(frame)
        if self.writer:
            self._unwritten.append(frame)
            self._unwritten_bytes += _weight(frame)
            if self.retries.failure is None:
                self._wakeup.set()

    def trim(self, needed_from: int) -> None:
        while self._recent:
            oldest = self._recent[0]
            if oldest.end <= self._written:
                is_surplus = self._recent_bytes > min(_CACHE_BYTES, self._max_bytes)
            else:
                is_surplus = self._recent_bytes > self._max_bytes and not self._disk_works
            if oldest.end > needed_from and not is_surplus:
                break
            self._recent_bytes -= _weight(self._recent.popleft())
        notes = []
        # Frames being written still count as unwritten. Newer ones must not be dropped on their account.
        room = self._max_bytes + self._writing_bytes
        while self._unwritten and self._unwritten_bytes > room and not self._disk_works:
            frame = self._unwritten.popleft()
            if frame.kind == format.NOTE:
                notes.append(frame)
            else:
                self._unwritten_bytes -= _weight(frame)
                self.unstored += frame.end - frame.first
                self._warn("the journal can't be written and its buffer is full, so it is losing events")
        self._unwritten.extendleft(reversed(notes))

    def reader(self, start: int, stop: int) -> Callable[[], tuple[list[Frame], int]]:
        """Returns a function for another thread, which gives frames from `start` on and where they end."""
        in_memory = self._recent[0].first if self._recent else self.end
        if start >= in_memory:
            frames = [frame for frame in self._recent if frame.end > start]
            return lambda: _batch(frames, start, stop)
        stop, offset, writer = min(stop, in_memory), self.outline.offset_before(start), self.writer
        if writer is None:
            return lambda: ([], stop)
        return lambda: _batch((frame for _, _, frame in scan(writer.readable_path(), offset)), start, stop)

    async def sync(self) -> None:
        """Returns when all so far is on disk, or the disk has failed for too long."""
        if self.writer:
            self._syncs.append(done := anyio.Event())
            self._wakeup.set()
            await done.wait()

    async def keep_writing(self) -> None:
        look_at = 0.0
        while self.writer and self.lane:
            if self._syncs or time.monotonic() >= look_at:
                look_at = time.monotonic() + _LOOK_SECONDS
                displacement = await self._on_disk(self.lane, self._look, self.writer)
                if displacement and await self._has_given_way(self.writer, self.lane):
                    return
                self.displacement = displacement
                if displacement:
                    self._warn(displacement)
            self._start_sync_if_due(self.writer)
            if not (self._unwritten or self._syncs or self.writer.is_in_doubt):
                await self._wakeup.wait(_LOOK_SECONDS)
                continue
            waiting = len(self._syncs)
            try:
                await self._write(self.writer, self.lane, sync=waiting > 0)
            except OSError as error:
                if await self._has_given_way(self.writer, self.lane):
                    return
                failure = Failure.of(error)
                self.retries.failed(failure)
                self._warn(
                    f"can't write to {self.writer.path.parent} ({failure.message}). Training goes on, "
                    "and logs are kept in memory and retried",
                    failure.cause("journal"),
                )
            if self.retries.failure is None or self.retries.is_hopeless:
                for _ in range(waiting):
                    self._syncs.pop(0).set()
            if self.retries.failure is not None:
                self._on_change()
                await self._wakeup.wait(min(self.retries.delay(awaited=bool(self._syncs)), 1))

    async def _has_given_way(self, writer: JournalWriter, lane: Lane) -> bool:
        if self.give_way is None or not await lane.run(lambda: writer.is_taken_over):
            return False
        self.close()
        self.writer = self.lane = None
        self._unwritten.clear()
        self._unwritten_bytes = 0
        for waiting in self._syncs:
            waiting.set()
        self.give_way()
        return True

    @staticmethod
    def _look(writer: JournalWriter) -> str | None:
        writer.keep_alive()
        return writer.displacement()

    def _start_sync_if_due(self, writer: JournalWriter) -> None:
        def sync() -> None:
            began = time.monotonic()
            with suppress(OSError):  # The writer is then in doubt, and the next write syncs and reports.
                writer.sync()
            # An object store takes the whole file at each sync, which then gets slow.
            self._sync_at = began + max(SYNC_SECONDS, 4 * (time.monotonic() - began))

        is_large = writer.unsynced_bytes > _MOST_UNSYNCED_BYTES // 4 and self._sync_at < math.inf
        if writer.unsynced_bytes and (is_large or time.monotonic() >= self._sync_at):
            self._sync_at = math.inf
            self._sync_lane.post(sync)

    async def _write(self, writer: JournalWriter, lane: Lane, sync: bool) -> None:
        goal = self.end
        while self._unwritten and self._unwritten[0].first <= goal:
            frames, size = [], 0
            while self._unwritten and size < _WRITE_BYTES:
                frames.append(self._unwritten.popleft())
                size += _weight(frames[-1])
            self._writing_bytes = size
            try:
                await self._on_disk(lane, writer.append, frames)
            except OSError:
                self._unwritten.extendleft(reversed(frames))
                raise
            finally:
                self._writing_bytes = 0
            self._unwritten_bytes -= size
            self._written = frames[-1].end
            self._on_change()
        if sync or writer.is_in_doubt or writer.unsynced_bytes > _MOST_UNSYNCED_BYTES:
            await self._sync_now(writer, lane)
        self.retries.succeeded()

    async def _sync_now(self, writer: JournalWriter, lane: Lane) -> None:
        async def keep_the_lease() -> None:
            while True:
                await anyio.sleep(_LOOK_SECONDS)
                lane.post(writer.keep_alive)

        try:
            async with anyio.create_task_group() as meanwhile:
                meanwhile.start_soon(keep_the_lease)
                await self._on_disk(self._sync_lane, writer.sync)
                meanwhile.cancel_scope.cancel()
        except* OSError as errors:
            raise errors.exceptions[0] from None

    async def _on_disk(self, lane: Lane, call: Callable[..., T], *arguments: object) -> T:
        def timed() -> T:
            try:
                return call(*arguments)
            finally:
                self._writing_since = None

        self._writing_since = time.monotonic()
        return await lane.run(timed)

    @property
    def unwritten(self) -> int:
        return sum(frame.end - frame.first for frame in self._unwritten.copy())

    def close(self) -> None:
        if self.writer and self.lane:
            if self._writing_since is None and self._sync_at < math.inf:
                self.writer.close()
            # A write that is stuck keeps the lock.
            self.lane.stop(partial(self._sync_lane.start, self.writer.close))


def _batch(frames: Iterable[Frame], start: int, stop: int) -> tuple[list[Frame], int]:
    batch, size = [], 0
    for frame in frames:
        if frame.first >= stop:
            break
        if frame.end > max(start, frame.first):
            batch.append(frame)
            size += len(frame.payload) + 200
            if size >= _READ_BYTES:
                return batch, min(frame.end, stop)
    return batch, stop
