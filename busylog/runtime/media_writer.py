"""Encodes media on another thread, so that the scalars behind them reach the journal at once."""

import math
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio

from busylog._base.failures import Failure
from busylog._base.threads import Lane, Wakeup
from busylog.capture.entries import Destination, Media
from busylog.capture.queue import Queue
from busylog.delivery.retry import Retries
from busylog.journal.format import IN_TRANSIT, MEDIA_FOLDER


class MediaWriter:
    def __init__(
        self, folder: Callable[[], Path | None], queue: Queue, lane: Lane, on_change: Callable[[], None]
    ) -> None:
        self.with_gif = self._is_stopped = False
        self.written = self.dropped = 0
        self.sent_away: tuple[type, ...] = ()
        self._in_transit: deque[tuple[int, str]] = deque()
        self._folder, self._queue, self._on_change = folder, queue, on_change
        self._jobs: deque[tuple[int, Media]] = deque()
        self._lane, self._wakeup, self._retries = lane, Wakeup(), Retries()

    def first_unwritten(self) -> float:
        """The position of the first event whose file is yet to come."""
        return self._jobs[0][0] if self._jobs else math.inf

    def add(self, position: int, job: Media) -> None:
        self._jobs.append((position, job))
        self._wakeup.set()
        if job.record and job.record.file and job.record.file.endswith(IN_TRANSIT):
            self._in_transit.append((position, job.record.file))

    def remove_delivered(self, delivered: Callable[[], int]) -> None:
        """Removes the copies of large files, once every subscriber has flushed their events."""
        while self._in_transit and self._in_transit[0][0] < min(delivered(), self.first_unwritten()):
            self._lane.post(partial(self._remove, self._in_transit.popleft()[1]))

    async def remove_all_in_transit(self) -> None:
        """Also those that guests, or an attempt that was killed, have left."""
        await self._lane.run(self._remove, f"*{IN_TRANSIT}")

    def _remove(self, pattern: str) -> None:
        with suppress(OSError):
            if folder := self._folder():
                for path in (folder / MEDIA_FOLDER).glob(pattern):
                    shutil.rmtree(path)

    async def keep_writing(self) -> None:
        try:
            while True:
                await (self._write_next() if self._jobs else self._wakeup.wait())
        finally:
            self._is_stopped = True

    async def _write_next(self) -> None:
        job = self._jobs[0][1]
        if self._queue.claim(job):
            await self._encode(job)
            for slot in job.awaited:
                slot.release()
            job.store, job.awaited = None, ()
            self._queue.free(job.size, media=True)
        self._jobs.popleft()
        self.written += 1
        self._on_change()

    async def _encode(self, job: Media) -> None:
        while failure := await self._lane.run(Failure.of_call, self._store, job):
            self._retries.failed(failure)
            # Subscribers wait for this file, so even a full disk is retried only for a while.
            if not failure.is_outage or self._retries.is_hopeless:
                self.dropped += 1
                self._queue.warn(f"{job.what} was dropped: {failure.message}", failure.cause(job.what))
                if not failure.is_outage:
                    self._retries.succeeded()
                return
            await anyio.sleep(self._retries.delay(awaited=True))
        self._retries.succeeded()

    def _store(self, job: Media) -> None:
        if (folder := self._folder()) is None:
            raise FileNotFoundError("the run's folder is gone")
        assert job.store is not None
        job.store(Destination(folder / MEDIA_FOLDER, self.with_gif, self.sent_away, self._on_frame))

    def _on_frame(self) -> None:
        if self._is_stopped:
            raise InterruptedError("the bus has closed")
        self._queue.note_progress()
