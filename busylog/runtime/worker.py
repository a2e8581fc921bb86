"""One task for each subscriber: read after my cursor, write, advance."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import anyio

from busylog.events import Audio, Event, Image, Status, Video
from busylog.report import SubscriberReport
from busylog.runtime.blame import MAX_BATCH, TRIES, Blame
from busylog.runtime.child import Child
from busylog.runtime.encoder import Encoder
from busylog.runtime.failures import Failure, Retries
from busylog.runtime.host import Host, Outcome, Setting
from busylog.runtime.tail import Tail
from busylog.runtime.threads import Lane, Wakeup
from busylog.subscribers.base import Subscriber
from busylog.warner import Warner

_POLL_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        subscriber: Subscriber,
        name: str,
        tail: Tail,
        encoder: Encoder,
        emit: Callable[[Event], None],
        warn: Warner,
    ) -> None:
        self.subscriber, self.name = subscriber, name
        self.host: Child | Host = (
            Child(subscriber, emit, warn) if subscriber.process else Host(subscriber, emit, warn)
        )
        self.position = 0
        """The first event that the subscriber has not had."""
        self.setting: Setting | None = None
        """Given when the subscription has passed through the queue."""
        self.wakeup = Wakeup()
        self._tail, self._encoder, self._warn = tail, encoder, warn
        self._lane = Lane(name)
        self._takes_media = any(issubclass(kind, subscriber.accepts) for kind in (Audio, Image, Video))
        self._retries = Retries()
        self._delivered = self._failed = self._shed = 0
        self._url: str | None = None
        self._is_open = False
        self._blame = Blame(self._retries)
        self._probed = 0
        self._deaths: Counter[int] = Counter()
        self._flushed = 0
        self._flush_due = math.inf
        self.tick_due = time.monotonic() + subscriber.tick_interval
        self._barriers: list[tuple[int, anyio.Event]] = []
        self._ending: tuple[Status, anyio.Event] | None = None

    def report(self) -> SubscriberReport:
        position = self.position if self.setting else self._tail.end
        failure = self._retries.failure
        return SubscriberReport(
            delivered=self._delivered,
            lag=max(self._tail.end - position, 0),
            bytes_held=self._tail.held_after(position),
            failed=self._failed,
            shed=self._shed,
            errors=self._retries.total,
            error=failure.message if failure else None,
            url=self._url,
        )

    async def flush(self, position: int) -> None:
        """Returns once all before `position` is written and flushed, or has failed for too long."""
        barrier = (position, anyio.Event())
        self._barriers.append(barrier)
        self.wakeup.set()
        try:
            await barrier[1].wait()
        finally:
            self._barriers.remove(barrier)

    async def close(self, position: int, status: Status, stop_writing_at: float) -> None:
        """A subscriber that is too far behind still gets time to flush what it has, and to close."""
        with anyio.move_on_after(stop_writing_at - time.monotonic()):
            await self.flush(position)
        self._ending = (status, closed := anyio.Event())
        self.wakeup.set()
        await closed.wait()

    def stop(self) -> None:
        self.host.stop()
        self._lane.stop(self.host.reap if isinstance(self.host, Child) else lambda: None)

    async def run(self) -> None:
        while self._ending is None:
            waiting = [barrier for barrier in self._barriers if not barrier[1].is_set()]
            try:
                failure = await self._step([done for position, done in waiting if position <= self.position])
            except Exception as error:  # Whatever goes wrong, it is this subscriber's trouble alone.
                failure = Failure.of(error)
            if failure is not None:
                await self._back_off(failure, [done for _, done in waiting])
        await self._finish(self._ending[0])
        self._ending[1].set()

    async def _step(self, reached: list[anyio.Event]) -> Failure | None:
        if not self._is_open:
            return await self._open()
        if reached or time.monotonic() >= self._flush_due:
            failure = await self._flush()
            for done in reached if failure is None else ():
                done.set()
            return failure
        if time.monotonic() >= self.tick_due:
            self.tick_due = time.monotonic() + self.subscriber.tick_interval
            if (failure := (await self._call("tick")).failure) is None and self.position >= self._available:
                self._retries.succeeded()
            if failure is not None or not self._is_open:
                return failure
        return await (self._deliver() if self.position < self._available else self._idle())

    @property
    def _available(self) -> int:
        return int(min(self._tail.released, self._encoder.done_before if self._takes_media else math.inf))

    async def _call(self, method: str, *arguments: Any) -> Outcome:
        return self._noted(await self._lane.run(self._call_here, method, *arguments))

    def _call_here(self, method: str, *arguments: Any) -> Outcome:
        if isinstance(self.host, Child):
            return self.host.call(method, *arguments)
        outcome: Outcome = getattr(self.host, method)(*arguments)
        return outcome

    def _noted(self, outcome: Outcome) -> Outcome:
        self._url = outcome.url or self._url
        if outcome.failure is not None and outcome.failure.is_death:
            self._is_open = False
        return outcome

    async def _open(self) -> Failure | None:
        outcome = await self._call("open", self.setting, self.position)
        if outcome.failure is None:
            self._is_open = True
            self.position = self._flushed = outcome.position
            if not self._deaths:  # A process that opens and then dies again is not on the mend.
                self._retries.succeeded()
        return outcome.failure

    async def _flush(self) -> Failure | None:
        position = self.position
        outcome = await self._call("flush", position)
        is_stored = outcome.failure is None and outcome.position == position
        self._flush_due = math.inf if is_stored else time.monotonic() + self.subscriber.flush_interval
        if outcome.failure is None:
            self._flushed = position
            if position >= self._available:
                self._retries.succeeded()
        return outcome.failure

    async def _idle(self) -> Failure | None:
        until_due = min(self._flush_due, self.tick_due) - time.monotonic()
        if not isinstance(self.host, Child):
            await self.wakeup.wait(until_due)
            return None
        await self.wakeup.wait(min(until_due, _POLL_SECONDS))
        return None if self.position < self._available else (await self._call("poll")).failure

    async def _write(self, start: int, limit: int, stop: int | None = None) -> Outcome:
        read = self._tail.reader(start, self._available if stop is None else stop)

        def read_and_write() -> Outcome:
            try:
                frames, reach = read()
            except Exception as error:
                return Outcome(start, failure=Failure.of(error)._replace(is_outage=True))
            return self._call_here("write", frames, start, reach, limit)

        outcome = self._noted(await self._lane.run(read_and_write))
        if outcome.failure is None:
            self._delivered += outcome.events
            self._flush_due = min(self._flush_due, time.monotonic() + self.subscriber.flush_interval)
        return outcome

    def _advance(self, outcome: Outcome) -> None:
        self.position = outcome.position
        if outcome.missing:
            self._shed += outcome.missing
            if self._tail.writer is None:
                self._warn(f"{self.name} missed events, as there is no journal for it to catch up from")

    async def _deliver(self) -> Failure | None:
        blame, was_alone = self._blame, self._blame.limit == 1
        works_otherwise = blame.is_suspect and await self._takes_an_empty_batch()
        if not self._is_open:
            return None
        outcome = await self._write(self.position, blame.limit)
        failure = outcome.failure
        if failure is None:
            self._advance(outcome)
            if outcome.events:
                if self._deaths and blame.limit < MAX_BATCH:
                    self._flush_due = 0  # So that the next death costs no progress.
                blame.note_success()
                self._retries.succeeded()
            return None
        blame.note_failure(failure)
        if failure.is_death:
            self._deaths[self.position] += was_alone
            return await self._skip_killer(failure) if self._deaths[self.position] >= TRIES else failure
        is_suspect = works_otherwise and not failure.is_outage
        return None if is_suspect and await self._set_aside_if_at_fault() else failure

    async def _skip_killer(self, failure: Failure) -> Failure | None:
        killer = self.position
        if (reopening := await self._open()) or self.position != killer:
            return reopening
        self._set_aside(failure)
        return await self._flush()

    async def _takes_an_empty_batch(self) -> bool:
        """Asked only after repeated failures. If it fails even so, and alike, no event is to blame."""
        last = self._retries.failure
        if last is None or last.is_outage or last.is_death:
            return False
        failure = (await self._call("write_nothing")).failure
        return failure is None or failure.kind != last.kind

    async def _set_aside_if_at_fault(self) -> bool:
        """An event takes the blame only once the subscriber has shown that it can write a later one."""
        self._probed = max(self._probed, self.position + 1)
        probes = min(self._retries.in_a_row, 8) ** 2
        while probes and self._is_open and self._probed < self._available:
            start = self._probed
            probe = await self._write(start, 1)
            if probe.failure is not None and (probe.failure.is_outage or probe.failure.is_death):
                break
            self._probed = probe.position
            probes -= probe.events
            if probe.events and probe.failure is None:
                await self._settle_all_before(start)
                self._advance(probe)
                self._retries.succeeded()
                return True
        return False

    async def _settle_all_before(self, stop: int) -> None:
        tries = 0
        while self._is_open and self.position < stop:
            outcome = await self._write(self.position, 1, stop)
            tries += 1
            if outcome.failure is None:
                self._advance(outcome)
            elif tries < TRIES or outcome.failure.is_outage:
                await anyio.sleep(0.002 * 2 ** min(tries, 10))
                continue
            else:
                self._set_aside(outcome.failure)
            tries = 0

    def _set_aside(self, failure: Failure) -> None:
        self._failed += 1
        self._blame.note_set_aside(failure)
        self._warn(
            f"{self.name} always fails on event {self.position:,} of the run ({failure.message}), so it was "
            "set aside. bus.stats() counts such events",
            (self.name, failure.kind, "set aside"),
        )
        self.position += 1

    async def _back_off(self, failure: Failure, barriers: list[anyio.Event]) -> None:
        retries = self._retries
        retries.failed(failure)
        # Until then it may prove to be a blip, or one bad event.
        if retries.in_a_row > 2 * TRIES or failure.is_outage or not self._is_open:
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
        failure = await self._flush() if self._is_open and self._flushed < self.position else None
        if self._is_open:
            failure = (await self._call("close", status, self._flushed)).failure or failure
        if failure is not None:
            self._retries.failed(failure)
        if isinstance(self.host, Child):
            await self._lane.run(self.host.reap)
