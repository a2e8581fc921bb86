"""The side of every rank that doesn't combine."""

import math
import secrets
import time
from collections import deque
from typing import NamedTuple

import msgspec

from busylog._base.text import printable
from busylog._base.warner import Warner, logger
from busylog.journal.records import Data
from busylog.reduce import sums
from busylog.reduce.futures import Futures
from busylog.reduce.parts import Moment, Part, Reached, Result
from busylog.reduce.ranks.identity import Ranks, Store, collectives_begun
from busylog.reduce.ranks.link import SEND_SECONDS, Link, LinkedReducer, Wake
from busylog.reduce.ranks.protocol import Message, RankState, Sender, Sent, WriterClosed
from busylog.reduce.reducer import GRACE_SECONDS, TRAINER, AddRecord, Mail
from busylog.reduce.timeline import Timeline

_IDLE_SECONDS = 0.09
_MOST_UNSENT, _MOST_UNSENT_BYTES = 20_000, 128 << 20
_MOST_VALUES_A_MESSAGE = 20_000  # The store takes 8 MiB at a time.


class _SendingLink(Link):
    def __init__(self, ranks: Ranks, mail: Mail, on_news: Wake) -> None:
        # The bus's thread writes these.
        self.unsent: deque[Part | Sent] = deque()
        self.reached = Reached()
        """This is replaced, never changed, and only after the parts that it covers are in `unsent`."""
        self.state: RankState = "open"
        self.is_leaving = self.expects_results = False
        self.blocked_for = 0.0
        self.rewinds = 0
        # The link's own thread writes these.
        self.results: deque[Result] = deque()
        self.has_writer = False
        self.heard_at = -math.inf
        self.unconfirmed: Message | None = None
        self._confirmed = Message(ranks.rank, 0, bus=secrets.randbits(32))
        super().__init__(ranks, mail, on_news)

    @property
    def has_sent_all(self) -> bool:
        last = self._confirmed
        is_current = (last.reached, last.state, last.is_gone) == (self.reached, self.state, self.is_leaving)
        return is_current and not self.unsent and self.unconfirmed is None

    def _serve(self, store: Store) -> None:
        sender, began = Sender(store, self._ranks), time.monotonic()
        while self._find_writer(sender, began):
            try:
                return self._talk(sender)
            except WriterClosed:  # The writer may build another bus on this folder.
                sender, began = Sender(store, self._ranks._replace(line="-")), time.monotonic()
        return None

    def _find_writer(self, sender: Sender, began: float) -> bool:
        while not sender.find_writer(has_any=self._has_any):
            waited = time.monotonic() - began
            if self.has_writer and (self.state != "open" or waited > GRACE_SECONDS):
                self.ended = "the writer has closed its bus"
            if not self._pause(min(0.02 + waited / 10, 0.5), has_news=self.ended):
                return False
        self.has_writer, self.ended = True, None
        return True

    def _has_any(self, names: list[str]) -> bool:
        parts = (item for item in self.unsent.copy() if isinstance(item, Part)) if names else ()
        return not set(names).isdisjoint(part.name for part in parts)

    def _talk(self, sender: Sender) -> None:
        sent_at = -math.inf
        while True:
            now, timeout = time.monotonic(), self._ranks.timeout
            is_due = not self.has_sent_all or bool(self._mail.outgoing) or now - sent_at > min(timeout / 4, 2)
            if is_due or self.expects_results:
                self.results.extend(sender.listen())
                self.heard_at, self._mail.notice = sender.heard_at, sender.notice
                is_due |= sender.results_read != self._confirmed.results_read
            # Messages for a writer that has died would pile up in the store.
            if is_due and now - sender.heard_at < timeout:
                if not sender.send(message := self.unconfirmed or self._next_message(sender.results_read)):
                    continue
                self._confirmed, self.unconfirmed, sent_at = message, None, now
                if message.is_gone:
                    return
            if not self._pause(0 if self.unsent and sent_at == now else SEND_SECONDS, has_news=self.results):
                return

    def _next_message(self, results_read: int) -> Message:
        is_leaving, state, reached, last = self.is_leaving, self.state, self.reached, self._confirmed
        self.unconfirmed = message = Message(last.rank, last.number + 1, [], last.reached, [], results_read)
        message.bus, message.collectives, message.blocked_for = (
            last.bus,
            collectives_begun(),
            self.blocked_for,
        )
        message.rewinds = self.rewinds
        message.mail = [self._mail.outgoing.popleft() for _ in range(len(self._mail.outgoing))]
        values = 0
        while self.unsent and values < _MOST_VALUES_A_MESSAGE:
            if isinstance(item := self.unsent.popleft(), Part):
                message.parts.append(item)
                values += sum(map(len, item.sums)) + 1
            else:
                message.lines.append(item)
                values += len(item.record.fields) // 100 + 1
        if values < _MOST_VALUES_A_MESSAGE:
            message.reached, message.state, message.is_gone = reached, state, is_leaving
        return message


class _Seen(NamedTuple):
    """When a step's sums last changed, and the longest gap between their earlier changes."""

    step: int
    counts: object
    at: float
    longest_gap: float


class SendingReducer(LinkedReducer):
    _link: _SendingLink

    def __init__(
        self, ranks: Ranks, timeline: Timeline, log: AddRecord, warn: Warner, futures: Futures, wake: Wake
    ) -> None:
        super().__init__(ranks, timeline, log, warn, futures)
        self._link = _SendingLink(ranks, self.mail, wake)
        self._moments: dict[str, Moment] = {}
        """When this rank gave its part of each value. It is kept only if every rank writes."""
        self._seen: dict[str, _Seen] = {}

    def add_line(self, record: Data) -> None:
        if self._ranks.writes:
            self._log(record)
        else:
            self._send(Sent(record, self._timeline.now.rewinds))

    def _send(self, item: Part | Sent) -> None:
        if isinstance(item, Part) and self._is_alone:
            self._log_alone(item)
            return
        if isinstance(item, Part):
            item.sums, item.rewinds = sums.ranked(item.sums, self._ranks.rank), self._timeline.now.rewinds
            if self._ranks.all_write and item.sums:
                self._moments[item.name] = self._timeline.now
        if self._link.ended is None and self._has_room_for(item):
            self._link.unsent.append(item)
        else:
            self._give_up_on(item)

    def _has_room_for(self, item: Part | Sent) -> bool:
        unsent = self._link.unsent
        if isinstance(item, Sent) and len(item.record.fields) > _MOST_UNSENT_BYTES // _MOST_UNSENT:
            sizes = (len(each.record.fields) for each in unsent.copy() if isinstance(each, Sent))
            return sum(sizes) < _MOST_UNSENT_BYTES
        return len(unsent) < _MOST_UNSENT

    def _give_up_on(self, item: Part | Sent) -> None:
        if isinstance(item, Sent) and item.record.axis is None:
            fields = msgspec.msgpack.decode(item.record.fields)
            text = ": ".join(fields[name] for name in ("message", "title", "text") if name in fields)
            self._warn.aside(logger.error, f"rank {self._ranks.rank}: " + printable(text, keep="\n"))
        elif isinstance(item, Sent) or item.sums:
            self.shed += 1
            why = self._link.ended or "the writer can't be reached"
            self._warn(f"rank {self._ranks.rank}'s values are being dropped: {why}", "no writer")

    def tick(self, is_urgent: bool) -> None:
        if self._is_alone:
            return
        link, ended = self._link, self._link.ended
        self._send_idle_steps()
        link.reached = self.steps[TRAINER].reached
        while link.results:
            result = link.results.popleft()
            result.moment = self._moments.pop(result.name, self._timeline.now)
            self._log_result(result)
        self._fail_overdue_futures(link.heard_at, ended)
        link.blocked_for, link.rewinds = self.futures.blocked_for, self._timeline.now.rewinds
        link.expects_results = bool(self._awaiting) or self._ranks.all_write
        link.hurry(is_urgent)

    def _send_idle_steps(self) -> None:
        """Sends sums that have stopped changing, as a flushing writer may be what this rank waits for."""
        steps, now = self.steps[TRAINER], time.monotonic()
        for axis, part in list(steps.open.items()):
            seen = self._seen.get(axis)
            if seen is None or seen.step != part.step:
                self._seen[axis] = _Seen(part.step, part.counts, now, 0)
            elif part.sums and seen.counts is not part.counts:
                self._seen[axis] = _Seen(part.step, part.counts, now, max(seen.longest_gap, now - seen.at))
            elif part.sums and now - seen.at >= _IDLE_SECONDS:
                if not steps.is_as_usual(axis) and now - seen.at < 3 * seen.longest_gap:
                    continue  # The rank may only be between two batches, as in an evaluation.
                steps.hand_on(axis)
                self._link.nudge()

    async def flush(self, until: float) -> None:
        link = self._link
        await self._wait(until, lambda: link.has_sent_all or not link.is_connected or link.ended is not None)

    async def leave(self, has_failed: bool, until: float, leave_by: float) -> None:
        if self._is_alone:
            return
        link, strangers_until = self._link, time.monotonic() + GRACE_SECONDS
        self.tick(True)
        link.state = "failed" if has_failed else "finished"

        def is_over() -> bool:
            is_pointless = not link.has_writer and not (link.unsent and link.is_connected)
            has_waited = self._ranks.is_loose or time.monotonic() > strangers_until
            return link.ended is not None or (is_pointless and has_waited)

        await self._wait(until, lambda: is_over() or not (self._awaiting or self._ranks.all_write))
        link.is_leaving = True
        await self._wait(until, lambda: is_over() or link.has_sent_all)

    def problems(self, after_barrier: bool) -> list[str]:
        found = super().problems(after_barrier)
        is_cut_off = self._link.is_leaving and not self._link.is_connected
        if is_cut_off and not (self._ranks.writes or self._ranks.is_loose):
            found.append(
                f"this process wrote nothing, as it is rank {self._ranks.rank} of {self._ranks.world} by its "
                "environment, and no process group was made. If it is a job of its own, give it a folder of "
                "its own, or pass rank=0"
            )
        return found

    def close(self) -> None:
        self._link.stop()
        message = self._link.unconfirmed or Message(0, 0)
        unsent: list[Part | Sent] = [*message.parts, *message.lines, *self._link.unsent.copy()]
        for item in unsent:
            self._give_up_on(item)
        super().close()
