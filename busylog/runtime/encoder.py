"""Encodes media on a thread of their own, so that the scalars behind them reach the journal at once."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path

import anyio

from busylog.capture.inbox import Inbox
from busylog.capture.pending import Destination, MediaJob
from busylog.runtime.failures import Failure, Retries
from busylog.runtime.threads import Lane, Wakeup
from busylog.warner import Warner


class Encoder:
    def __init__(self, folder: Path, inbox: Inbox, warn: Warner) -> None:
        self.with_gif = False
        self.dropped = 0
        self.retries = Retries()
        self.on_change: Callable[[], None] = lambda: None
        self._folder, self._inbox, self._warn = folder, inbox, warn
        self._jobs: deque[tuple[int, MediaJob]] = deque()
        self._lane, self._wakeup = Lane("encoder"), Wakeup()
        self._is_stopped = False

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    @property
    def done_before(self) -> float:
        """The position of the first event whose file is yet to come."""
        return self._jobs[0][0] if self._jobs else math.inf

    def add(self, position: int, job: MediaJob) -> None:
        self._jobs.append((position, job))
        self._wakeup.set()

    async def finish(self, position: int) -> None:
        while self.done_before < position:
            await anyio.sleep(0.01)

    async def keep_encoding(self) -> None:
        while True:
            if not self._jobs:
                await self._wakeup.wait()
                continue
            job = self._jobs[0][1]
            if self._inbox.claim(job):
                await self._encode(job)
                job.store = None
                for slot in job.slots:
                    slot.release()
                self._inbox.free(job.size, media=True)
            self._jobs.popleft()
            self.on_change()

    async def _encode(self, job: MediaJob) -> None:
        while failure := await self._lane.run(self._store, job):
            self.retries.failed(failure)
            # Subscribers wait behind it, so even a full disk gets only so long.
            if not failure.is_outage or self.retries.is_hopeless:
                self.dropped += 1
                self._warn(f"{job.what} was dropped: {failure.message}", failure.cause(job.what))
                if not failure.is_outage:
                    self.retries.succeeded()
                return
            await anyio.sleep(self.retries.delay(awaited=True))
        self.retries.succeeded()

    def _store(self, job: MediaJob) -> Failure | None:
        assert job.store is not None
        try:
            job.store(Destination(self._folder, self.with_gif, self._on_frame))
        except Exception as error:
            return Failure.of(error)
        return None

    def _on_frame(self) -> None:
        if self._is_stopped:
            raise InterruptedError("the bus has closed")
        self._inbox.progress += 1

    def stop(self) -> None:
        self._is_stopped = True
        self._lane.stop()
