"""A guest's side: it is a whole session, whose journal lies in `guests/` and which has no subscribers."""

import time

from busylog.guests.collector import Collector
from busylog.guests.journals import GuestWriter
from busylog.journal.records import Closed, Encoded
from busylog.runtime.barrier import Barrier
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop
from busylog.runtime.roles import Role


def guest_named(name: str) -> Role:
    return Role(own_journal=lambda run_dir, session: GuestWriter(run_dir, name, session))


class _Visit(Feature):
    def __init__(self, loop: Loop) -> None:
        self._journal, self._media = loop.journal, loop.media
        self._media.sent_away = (object,)  # A guest can't know the owner's subscribers.
        self._noted = 0

    def on_change(self) -> None:
        """The owner collects a media event only after such a note."""
        if self._media.written > self._noted:
            self._noted = self._media.written
            position = min(self._media.first_unwritten(), self._journal.end)
            self._journal.append_note(Encoded(time.time(), int(position)))

    async def finish(self, barrier: Barrier) -> None:
        """This note comes last, as the owner may remove the journal once it has read it."""
        self._journal.append_note(Closed(time.time(), barrier.status or "finished"))
        await self._journal.sync()


def _feature_for(loop: Loop) -> Feature | None:
    if loop.role.own_journal:
        return _Visit(loop)
    return Collector(loop, loop.runs_journal) if loop.runs_journal else None


Loop.feature_makers.append(_feature_for)
