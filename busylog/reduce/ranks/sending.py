"""The side of every rank that doesn't combine."""

import math
import time
from collections import deque
from collections.abc import Callable

import msgspec

from busylog.journal.records import Data
from busylog.reduce import sums
from busylog.reduce.parts import Part, Reached, Result
from busylog.reduce.ranks.identity import Ranks, Store
from busylog.reduce.ranks.link import SEND_SECONDS, Link, LinkedReducer
from busylog.reduce.ranks.protocol import Message, RankState, Sender
from busylog.reduce.reducer import GRACE_SECONDS, TRAINER, AddRecord
from busylog.text import printable
from busylog.warner import Warner, logger

_MOST_UNSENT = 20_000
_MOST_VALUES_A_MESSAGE = 20_000  # The store takes 8 MiB at a time.


class _SendingLink(Link):
    def __init__(self, ranks: Ranks, on_news: Callable[[], None]) -> None:
        # The bus's thread writes these.
        self.unsent: deque[Part | Data] = deque()
        self.reached = Reached()
        """Replaced, never changed, and only after the parts that it covers are in `unsent`."""
        self.state: RankState = "open"
        self.is_leaving = self.expects_results = False
        # The link's own thread writes these.
        self.results: deque[Result] = deque()
        self.has_writer = False
        self.unconfirmed: Message | None = None
        self._confirmed = Message(ranks.rank, 0)
        super().__init__(ranks, on_news)

    @property
    def has_sent_all(self) -> bool:
        last = self._confirmed
        is_current = (last.reached, last.state, last.is_gone) == (self.reached, self.state, self.is_leaving)
        return is_current and not self.unsent and self.unconfirmed is None

    def _serve(self, store: Store) -> None:
        sender = Sender(store, self._ranks)
        began, sent_at = time.monotonic(), -math.inf
        while not sender.find_writer():
            if not self._pause(min(0.02 + (time.monotonic() - began) / 10, 1)):
                return
        self.has_writer = True
        while True:
            now, timeout = time.monotonic(), self._ranks.timeout
            is_due = not self.has_sent_all or now - sent_at > min(timeout / 4, 2)
            if is_due or self.expects_results:
                self.results.extend(sender.listen())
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
        values = 0
        while self.unsent and values < _MOST_VALUES_A_MESSAGE:
            if isinstance(item := self.unsent.popleft(), Part):
                message.parts.append(item)
                values += len(item.sums) + 1
            else:
                message.lines.append(item)
                values += len(item.fields) // 100 + 1
        if values < _MOST_VALUES_A_MESSAGE:
            message.reached, message.state, message.is_gone = reached, state, is_leaving
        return message


class SendingReducer(LinkedReducer):
    def __init__(self, ranks: Ranks, log: AddRecord, warn: Warner, wake: Callable[[], None]) -> None:
        super().__init__(ranks, log, warn)
        self._link = _SendingLink(ranks, wake)

    def add_line(self, record: Data) -> None:
        (self._log if self._ranks.all_write else self._send)(record)

    def _send(self, item: Part | Data) -> None:
        if isinstance(item, Part):
            item.sums = sums.ranked(item.sums, self._ranks.rank)
        if self._link.ended is None and len(self._link.unsent) < _MOST_UNSENT:
            self._link.unsent.append(item)
        else:
            self._give_up_on(item)

    def _give_up_on(self, item: Part | Data) -> None:
        if isinstance(item, Data):
            fields = msgspec.msgpack.decode(item.fields)
            text = fields["message"] if item.kind == "Log" else f"{fields['title']}: {fields['text']}"
            self._warn.aside(logger.error, f"rank {self._ranks.rank}: " + printable(text, keep="\n"))
        else:
            self.shed += 1
            why = self._link.ended or "the writer can't be reached"
            self._warn(f"rank {self._ranks.rank}'s values are being dropped: {why}", "no writer")

    def tick(self, is_urgent: bool) -> None:
        link, ended = self._link, self._link.ended
        link.reached = self.steps[TRAINER].reached
        while link.results:
            self._log_result(link.results.popleft())
        self._fail_overdue_futures(ended)
        link.expects_results = bool(self._awaiting) or self._ranks.all_write
        link.hurry(is_urgent)

    async def flush(self, until: float) -> None:
        link = self._link
        await self._wait(until, lambda: link.has_sent_all or not link.is_connected or link.ended is not None)

    async def close(self, has_failed: bool, until: float, leave_by: float) -> None:
        link, strangers_until = self._link, time.monotonic() + GRACE_SECONDS
        self.tick(True)
        link.state = "failed" if has_failed else "finished"

        def is_over() -> bool:
            is_pointless = not link.has_writer and not (link.unsent and link.is_connected)
            return link.ended is not None or (is_pointless and time.monotonic() > strangers_until)

        await self._wait(until, lambda: is_over() or not (self._awaiting or self._ranks.all_write))
        link.is_leaving = True
        await self._wait(until, lambda: is_over() or link.has_sent_all)
        if not link.is_connected and not self._ranks.writes:
            self._warn(
                f"this process wrote nothing, as it is rank {self._ranks.rank} of {self._ranks.world} by its "
                "environment. If it is a job of its own, pass rank=0"
            )

    def stop(self) -> None:
        self._link.stop()
        message = self._link.unconfirmed or Message(0, 0)
        unsent: list[Part | Data] = [*message.parts, *message.lines, *self._link.unsent.copy()]
        for item in unsent:
            self._give_up_on(item)
        super().stop()
