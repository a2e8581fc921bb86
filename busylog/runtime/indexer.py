"""Keeps the index close to the journal's end, on another thread, so that no write waits for it."""

from contextlib import suppress

import anyio

from busylog._base.processes import spawning
from busylog._base.threads import Lane, Wakeup
from busylog.errors import JournalError
from busylog.journal.index import WORTH_STORING_BYTES, Index
from busylog.journal.writer import JournalWriter
from busylog.runtime.barrier import Barrier
from busylog.runtime.feature import Feature

_PAUSE_SECONDS = 2.0
"""An update waits this long first, so that a flood of events gets few of them."""
_GROWTH_OVER_INDEX = 8
"""The index is rewritten whole, so an update waits until the journal grows by this many times its size."""
_WORTH_STORING_AT_CLOSE_BYTES = 1 << 15
_CLOSE_SECONDS = 2.0


class Indexer(Feature):
    def __init__(self, writer: JournalWriter, lane: Lane) -> None:
        self._writer, self._lane, self._wakeup = writer, lane, Wakeup()
        self._covered, self._size = writer.indexed, 0

    def on_change(self) -> None:
        if self._writer.outline.size >= self._covered + self._worthwhile_growth:
            self._wakeup.set()

    @property
    def _worthwhile_growth(self) -> int:
        return max(WORTH_STORING_BYTES, _GROWTH_OVER_INDEX * self._size)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            await anyio.sleep(_PAUSE_SECONDS)
            await self._update_after(self._worthwhile_growth)

    async def finish(self, barrier: Barrier) -> None:
        if barrier.unfinished:
            return
        with anyio.move_on_after(_CLOSE_SECONDS):  # Readers index whatever is left.
            # An index that exists is always updated: one that is behind can't tell an edit from growth.
            await self._update_after(1 if self._covered else _WORTH_STORING_AT_CLOSE_BYTES)

    async def _update_after(self, growth: int) -> None:
        if (size := self._writer.outline.size) >= self._covered + growth:
            await self._lane.run(self._update)
            self._covered = size

    def _update(self) -> None:
        with spawning:  # It may bring in NumPy, and a fork during that import could hang the child.
            import busylog.journal.summary  # noqa: F401

        with suppress(OSError, JournalError):  # The journal's writes report trouble with the folder.
            if self._writer.claim.holds():
                self._size = Index(self._writer.path).update(self._writer.claim.holds)
