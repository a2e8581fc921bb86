"""The side of the rank that combines."""

import time
from collections import deque

from busylog._base.text import counted
from busylog._base.warner import Warner
from busylog.journal.format import UNREADABLE
from busylog.journal.records import Data
from busylog.reduce import sums
from busylog.reduce.futures import Futures
from busylog.reduce.parts import Part, Result
from busylog.reduce.ranks.arrivals import Arrivals
from busylog.reduce.ranks.combiner import Combiner
from busylog.reduce.ranks.identity import Ranks, Store, collectives_begun
from busylog.reduce.ranks.link import COLLECT_SECONDS, Link, LinkedReducer, Wake
from busylog.reduce.ranks.protocol import Message, RankState, Receiver, messages_in
from busylog.reduce.reducer import GRACE_SECONDS, TRAINER, AddRecord, Mail
from busylog.reduce.timeline import Timeline


class _ReceivingLink(Link):
    def __init__(self, ranks: Ranks, mail: Mail, on_news: Wake) -> None:
        self.messages: deque[memoryview] = deque()
        self.results: deque[list[Result]] = deque()
        self.read_by_all = self.collections = 0
        self.missed: list[str] = []
        super().__init__(ranks, mail, on_news)

    def _serve(self, store: Store) -> None:
        receiver = Receiver(store, self._ranks)
        while self._pause(COLLECT_SECONDS, has_news=self.messages):
            while self.results:
                receiver.publish(self.results.popleft())
            receiver.forget_results(self.read_by_all)
            if collected := receiver.collect(self.missed, self._mail.notice):
                self.messages.append(collected)
            self.collections += 1
        receiver.close()


class CombiningReducer(LinkedReducer):
    _link: _ReceivingLink

    def __init__(
        self, ranks: Ranks, timeline: Timeline, log: AddRecord, warn: Warner, futures: Futures, wake: Wake
    ) -> None:
        super().__init__(ranks, timeline, log, warn, futures)
        self._combiner, self._link = Combiner(ranks, timeline, warn), _ReceivingLink(ranks, self.mail, wake)
        self._arrivals = Arrivals(timeline)
        self._state: RankState = "open"
        self._published_at: deque[float] = deque()
        self._published = self._ticks = self._logged_alone = 0
        self._began = time.monotonic()

    def _send(self, part: Part) -> None:
        if self._ranks.is_loose:
            self._log_alone(part)
        elif self._is_alone:
            self._logged_alone += bool(part.sums)
            self._log_alone(part)
        else:
            part.sums = sums.ranked(part.sums, self._ranks.rank)
            self._combiner.add_own(part, collectives_begun())

    def early_rows(self) -> list[Data]:
        return self._arrivals.early()

    def tick(self, is_urgent: bool, *, everything: bool = False) -> None:
        now, link, self._ticks = time.monotonic(), self._link, self._ticks + 1
        link.hurry(is_urgent)
        own = Message(self._ranks.rank, self._ticks, [], self.steps[TRAINER].reached, state=self._state)
        own.collectives, own.blocked_for = collectives_begun(), self.futures.blocked_for
        self._combiner.receive(own, now)
        for _ in range(len(link.messages)):
            self._receive(link.messages.popleft(), now)
        results = self._combiner.decide(now, everything=everything)
        link.missed, self.shed = list(self._combiner.missed), self._combiner.left_out
        if self._logged_alone and link.is_connected:
            self._warn("values from before torch.distributed.init_process_group are those of rank 0 alone")
        for result in results:
            self._log_result(result)
        self._fail_overdue_futures(now)
        wanted = [
            result for result in results if self._ranks.all_write or (result.key and not result.is_watched)
        ]
        if link.is_connected and link.ended is None:
            for start in range(0, len(wanted), 100):
                link.results.append(wanted[start : start + 100])
                self._published_at.append(now)
                self._published += 1
        if self._published_at:
            self._forget_results(now)
        if results and not link.is_connected:
            self._warn(
                "values can't be combined over ranks before torch.distributed.init_process_group is called"
            )

    def _receive(self, collected: memoryview, now: float) -> None:
        try:
            for message in messages_in(collected):
                if self._combiner.receive(message, now):
                    self.mail.incoming += message.mail
                    for record in self._arrivals.standing(message):
                        self._log(record)
        except UNREADABLE:
            self._warn("another rank's values can't be read: give every rank the same version of busylog")

    def _others(self) -> list[Message | None]:
        return [peer.last for rank, peer in enumerate(self._combiner.peers) if rank != self._ranks.rank]

    def _forget_results(self, now: float) -> None:
        read = (last.results_read if last else 0 for last in self._others() if not (last and last.is_gone))
        read_by_all = min(read, default=self._published)
        while self._published_at and (
            self._link.read_by_all < read_by_all or now - self._published_at[0] > 2 * self._ranks.timeout
        ):
            self._published_at.popleft()
            self._link.read_by_all += 1

    async def flush(self, until: float) -> None:
        # The next collection may have begun before this flush.
        link, fresh = self._link, self._link.collections + 2

        def has_all() -> bool:
            has_looked = link.collections >= fresh or not link.is_connected or link.ended is not None
            return has_looked and not link.messages and not self._combiner.owed

        await self._wait(until, lambda: self._ranks.is_loose or has_all())

    async def leave(self, has_failed: bool, until: float, leave_by: float) -> None:
        self._state = "failed" if has_failed else "finished"
        if self._ranks.is_loose:
            return
        combiner, latecomers_until = self._combiner, time.monotonic() + GRACE_SECONDS

        def present() -> list[Message]:
            now, others = time.monotonic(), self._others() if self._link.ended is None else []
            return [one for one in others if one and not (one.is_gone or combiner.is_absent(one.rank, now))]

        def has_heard_all() -> bool:
            # A rank that has built its bus may need a moment more to announce itself.
            is_young = time.monotonic() < self._began + GRACE_SECONDS and not all(self._others())
            may_come = is_young or (combiner.waiting and time.monotonic() < latecomers_until)
            return not may_come and all(last.state != "open" for last in present())

        await self._wait(until, lambda: self._is_alone or has_heard_all())
        self.tick(True, everything=True)
        until = min(time.monotonic() + GRACE_SECONDS, leave_by)
        await self._wait(until, lambda: all(last.results_read >= self._published for last in present()))

    def problems(self, after_barrier: bool) -> list[str]:
        waiting = self._combiner.owed if after_barrier else 0
        late = [f"values for {counted(waiting, 'step')} are still waiting for other ranks"] if waiting else []
        return [*super().problems(after_barrier), *late]

    def close(self) -> None:
        self._link.stop()
        super().close()
