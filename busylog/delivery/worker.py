"""One task for each subscriber, which reads the journal after its cursor, writes, and retries."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from busylog._base.failures import Failure
from busylog._base.threads import OwnLane, Wakeup
from busylog.capture.kinds.base import KINDS
from busylog.delivery.child import InChild
from busylog.delivery.endpoint import Endpoint, InThread
from busylog.delivery.host import DISPLACED, Host, Outcome, Services, Setting
from busylog.delivery.live_journal import LiveJournal
from busylog.delivery.retry import MAX_BATCH, TRIES, WriteRetries
from busylog.journal.cursors import Cursor
from busylog.journal.history import Cuts
from busylog.journal.records import TRAITS, Rewound, Status
from busylog.report import SubscriberReport
from busylog.subscribers.subscription import Subscription

_FEW = 1000


class Past(Protocol):
    """What is known of how this attempt stands to the folder's earlier run."""

    old_status: Status | None

    def holds_back(self, *, is_awaited: bool) -> bool: ...


class Worker:
    """The caller's thread builds a worker and starts its threads. From `run` on, the bus's thread owns it."""

    _setting: Setting

    def __init__(
        self,
        wanted: Subscription,
        cursor: Cursor | None,
        services: Services,
        journal: LiveJournal,
        files_end: Callable[[], float],
    ) -> None:
        """`files_end` gives the position of the first event whose files are not written yet."""
        self.subscription, self.name, subscriber = wanted, wanted.name, wanted.subscriber
        self.endpoint: Endpoint = (InChild if subscriber.process else InThread)(subscriber, services)
        self.position = sys.maxsize
        """The first event that the subscriber has not had. It is huge until the start, so there is no lag."""
        self.had_all = False
        """Whether it had been given all that there was when it was told to close."""
        self.wakeup = Wakeup()
        self.tick_due = time.monotonic() + subscriber.tick_interval
        taken = {name: kind for name, kind in KINDS.items() if issubclass(kind.event, subscriber.accepts)}
        takes_files = any(kind.fields and kind.fields.has_files for kind in taken.values())
        self._files_end = files_end if takes_files else lambda: math.inf
        self._is_read_live = any(TRAITS[name].is_read_live for name in taken)
        self._subscriber, self._journal, self._warn = subscriber, journal, services.warn
        self._lane, self._retries = OwnLane(self.name), WriteRetries()
        self._delivered = self._shed = self._probed = 0
        self._failed: set[int] = set()
        self.cursor, self._earlier = cursor, cursor.set_aside if cursor else []
        """The stored cursor, and the events that earlier attempts set aside, which a replay sends again."""
        self._early: tuple[int, int] | None = None
        """The start and end of an event that a probe delivered ahead of its turn, so it is not sent twice."""
        self._url: str | None = None
        self._past: Past | None = None
        self._is_open, self.flushed, self._flush_due, self._write_due = False, 0, math.inf, 0.0
        self._barriers: list[tuple[int, anyio.Event]] = []
        self._ending: tuple[Status, anyio.Event] | None = None

    def report(self) -> SubscriberReport:
        return SubscriberReport(
            delivered=self._delivered,
            lag=max(self._journal.end - self.position, 0),
            bytes_held=self._journal.held_after(self.position),
            failed=len(self._failed),
            shed=self._shed,
            errors=self._retries.total,
            error=failure.message if (failure := self._retries.failure) else None,
            url=self._url,
        )

    def wake_if_due(self) -> None:
        """Called when there are new events. A few may wait for `write_interval`, if a journal keeps them.

        If someone may be reading along, only plain metrics wait.
        """
        may_wait = self._journal.writer and not self._barriers and self._journal.end < self.position + _FEW
        has_news = self._is_read_live and self.position < self._journal.last_news
        if not may_wait or has_news or time.monotonic() >= self._write_due:
            self.wakeup.set()

    async def flush(self, position: int) -> None:
        """Returns once all before `position` is written and flushed, or has failed for too long."""
        if self._is_held(is_awaited=True):
            return
        self._barriers.append(barrier := (position, anyio.Event()))
        self.wakeup.set()
        try:
            await barrier[1].wait()
        finally:
            self._barriers.remove(barrier)

    async def close(self, position: int, status: Status, stop_writing_at: float) -> None:
        """A subscriber that is too far behind still gets time to flush what it has, and to close."""
        if not self._is_open or self.flushed < position or self._has_to_resend:
            with anyio.move_on_after(stop_writing_at - time.monotonic()):
                await self.flush(position)
        self.had_all, self._ending = self.position >= position, (status, closed := anyio.Event())
        self.wakeup.set()
        await closed.wait()

    def stop(self) -> None:
        """Safe from any thread."""
        self.endpoint.abandon()
        self._lane.stop(self.endpoint.release)

    def _is_held(self, *, is_awaited: bool) -> bool:
        return self._past is not None and self._past.holds_back(is_awaited=is_awaited or self._is_open)

    async def _follow_the_run(self) -> None:
        """If another run has replaced the folder's, a subscriber that starts anew ends the old one."""
        outline = self._journal.outline
        is_other_run = (found := outline.split_id) != self._setting.split_id
        self._setting = self._setting._replace(split_id=found)
        if self._past is None:
            if is_other_run and self._is_open:
                await self._call(Host.note_split, found)
            return
        if is_other_run and self._is_open:
            await self._call(Host.close, self._past.old_status or "finished", -1)
            await self._lane.run(self.endpoint.release)
            self._is_open = False
        if not self._is_open:  # It has waited, so it can be spared what has been dropped meanwhile.
            cuts = Cuts(outline.all(Rewound))
            self._setting = self._setting._replace(cuts=cuts, first=max(self._setting.first, cuts.beginning))
        if is_other_run and not (self.cursor and self.cursor.split_id == found):
            self._earlier = []

    async def run(self, setting: Setting, past: Past) -> None:
        self._setting, self._past = setting, past if setting.starts_anew else None
        try:
            while self._ending is None:
                await self._step_or_back_off()
            await self._finish(self._ending[0])
        finally:
            self.stop()
            for _, done in filter(None, (*self._barriers, self._ending)):
                done.set()

    async def _step_or_back_off(self) -> None:
        waiting = [barrier for barrier in self._barriers if not barrier[1].is_set()]
        try:
            failure = await self._step(any(position <= self.position for position, _ in waiting))
        except Exception as error:  # Whatever goes wrong, it is this subscriber's trouble alone.
            failure = Failure.of(error)
        if failure is not None:
            await self._back_off(failure, [done for _, done in waiting])

    async def _step(self, is_awaited: bool) -> Failure | None:
        if self._is_held(is_awaited=bool(self._barriers)):
            for _, done in self._barriers:
                done.set()
            await self.wakeup.wait()
            return None
        if not self._is_open or self._journal.outline.split_id != self._setting.split_id:
            await self._follow_the_run()
        if not self._is_open:
            return await self._open()
        if self._has_to_resend:
            return await self._send_again(self._earlier[0])
        if is_awaited or time.monotonic() >= self._flush_due:
            failure = await self._flush()
            for position, done in self._barriers if failure is None else ():
                if position <= self.flushed:
                    done.set()
            return failure
        if time.monotonic() >= self.tick_due:
            self.tick_due = time.monotonic() + self._subscriber.tick_interval
            failure = (await self._call(Host.tick)).failure
            if failure is None and self.position >= self._available:
                self._retries.succeeded()
            if failure is not None or not self._is_open:
                return failure
        return await (self._deliver() if self.position < self._available else self._idle())

    @property
    def _has_to_resend(self) -> bool:
        return bool(self._earlier) and self._setting.is_replay

    @property
    def _available(self) -> int:
        return int(min(self._journal.released, self._files_end()))

    async def _call(self, method: Callable[..., Outcome], *arguments: Any) -> Outcome:
        return self._noted(await self._lane.run(self.endpoint.call, method, *arguments))

    def _noted(self, outcome: Outcome) -> Outcome:
        self._url = outcome.url or self._url
        if outcome.failure is not None and outcome.failure.is_death:
            self._is_open, self._early = False, None
        return outcome

    async def _open(self) -> Failure | None:
        outcome = await self._call(Host.open, self._setting, self.position)
        if outcome.failure is None:
            self._is_open = True
            self.position = self.flushed = outcome.position
            if not self._retries.strikes:  # A process that opens and then dies again is not on the mend.
                self._retries.succeeded()
        return outcome.failure

    async def _flush(self) -> Failure | None:
        position = self.position
        outcome = await self._call(Host.flush, position, sorted({*self._earlier, *self._failed}))
        is_stored = outcome.failure is None and outcome.position == position
        self._flush_due = math.inf if is_stored else time.monotonic() + self._subscriber.flush_interval
        if outcome.failure is None:
            self.flushed = position
            if position >= self._available:
                self._retries.succeeded()
        return outcome.failure

    async def _idle(self) -> Failure | None:
        poll_due = (now := time.monotonic()) + self.endpoint.poll_seconds
        await self.wakeup.wait(min(self._flush_due, self.tick_due, poll_due) - now)
        if self.position < self._available:  # Before any flush, which would leave these events out.
            is_plain = self._ending is None and self._past is None
            return await self._deliver() if is_plain else None
        return (await self._call(Host.poll)).failure if poll_due < math.inf else None

    async def _write(self, start: int, limit: int, stop: int | None = None) -> Outcome:
        began = time.monotonic()
        read = self._journal.reader(start, self._available if stop is None else stop)

        def read_and_write() -> Outcome:
            try:
                frames, reach = read()
            except Exception as error:
                return Outcome(start, failure=Failure.of(error)._replace(is_outage=True))
            return self.endpoint.call(Host.write, frames, start, reach, limit)

        outcome = self._noted(await self._lane.run(read_and_write))
        if outcome.failure is None:
            self._delivered += outcome.events
            # A little early, or the tick that ends the interval would come just before it is over.
            self._write_due = began + 0.98 * self._subscriber.write_interval
            self._flush_due = min(self._flush_due, time.monotonic() + self._subscriber.flush_interval)
        return outcome

    def _advance(self, outcome: Outcome) -> None:
        self.position = outcome.position
        if outcome.missing:
            self._shed += outcome.missing
            if self._journal.writer is None:
                self._warn(f"{self.name} missed events, as there is no journal for it to catch up from")

    async def _deliver(self) -> Failure | None:
        retries, start = self._retries, self.position
        if retries.strikes[start] >= TRIES and retries.failure:
            self._set_aside(retries.failure)
            return await self._flush()
        if self._early and self._early[0] == start:
            self.position, self._early = self._early[1], None
            return None
        outcome = await self._write(start, retries.batch, self._early[0] if self._early else None)
        if (failure := outcome.failure) is not None:
            return None if await self._probe(retries.write_failed(failure, start)) else failure
        self._advance(outcome)
        if outcome.events:
            if retries.strikes and retries.batch < MAX_BATCH:
                self._flush_due = 0  # So that the next death costs no progress.
            retries.wrote(start)
            self._probed = 0
        return None

    async def _probe(self, count: int) -> bool:
        """Tries later events. Once one works, each earlier one gets a last try before it is set aside."""
        self._probed = max(self._probed, self.position + 1)
        while count and not self._early and self._probed < self._available:
            probe = await self._write(start := self._probed, 1)
            if probe.failure is not None and (probe.failure.is_outage or probe.failure.is_death):
                break
            self._probed, count = probe.position, count - probe.events
            if probe.events and probe.failure is None:
                while self.position < start:
                    last = await self._write(self.position, 1, start)
                    if last.failure and (last.failure.is_outage or last.failure.is_death):
                        self._early = (start, probe.position) if self._is_open else None
                        return False
                    self._set_aside(last.failure) if last.failure else self._advance(last)
                self._advance(probe)
                self._retries.succeeded()
                return True
        return False

    def _set_aside(self, failure: Failure) -> None:
        self._retries.set_aside(failure)
        self._note_failed(self.position, failure)
        self.position += 1

    def _note_failed(self, position: int, failure: Failure) -> None:
        self._failed.add(position)
        self._warn(
            f"{self.name} always fails on event {position:,} of the run ({failure.message}), so it was "
            "set aside. bus.stats() counts such events, and the journal keeps them",
            (self.name, failure.kind, "set aside"),
        )

    async def _send_again(self, position: int) -> Failure | None:
        failure = (await self._write(position, 1, position + 1)).failure
        if failure is not None and failure.is_outage:
            return failure
        self._earlier.remove(position)
        if failure is not None:
            self._note_failed(position, failure)
        self._retries.succeeded()
        return None

    async def _back_off(self, failure: Failure, barriers: list[anyio.Event]) -> None:
        retries = self._retries
        retries.failed(failure)
        # Other failures get no warning yet, as they may prove to be a blip or one bad event.
        if failure != DISPLACED and (retries.is_hopeless or failure.is_outage or not self._is_open):
            self._warn(
                f"{self.name} is failing ({failure.message}). Training goes on, and it will be retried",
                failure.cause(self.name),
            )
        if retries.is_hopeless:
            for done in barriers:
                done.set()
        started = time.monotonic()
        while self._ending is None:  # New events wake this task too, but are no reason to try sooner.
            awaited = any(not done.is_set() for _, done in self._barriers)
            if (left := started + retries.delay(awaited=awaited) - time.monotonic()) <= 0:
                return
            await self.wakeup.wait(left)

    async def _finish(self, status: Status) -> None:
        failure = await self._flush() if self._is_open and self.flushed < self.position else None
        if self._is_open:
            failure = (await self._call(Host.close, status, self.flushed)).failure or failure
        if failure is not None:
            self._retries.failed(failure)
        await self._lane.run(self.endpoint.release)
