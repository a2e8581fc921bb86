"""The `Exchange` of a job of many ranks: the writer's, and that of every other rank."""

import itertools
import time
from collections import deque
from collections.abc import Callable

import msgspec

from busylog.errors import ReductionError
from busylog.journal.records import Data, Record, Rewound
from busylog.reduce import sums
from busylog.reduce.combiner import GRACE_SECONDS, Combiner
from busylog.reduce.messages import Letter, Share
from busylog.reduce.ranks import Ranks
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.exchange import Exchange
from busylog.runtime.links import RankLink, WriterLink
from busylog.text import counted, printable
from busylog.warner import Warner, logger

_MOST_WAITING = 20_000


class WriterExchange(Exchange):
    def __init__(
        self, ranks: Ranks, log: Callable[[Record], None], warn: Warner, folder: str, wake: Callable[[], None]
    ) -> None:
        super().__init__(ranks, log, warn)
        self._combiner = Combiner(ranks.world, ranks.rank, ranks.timeout, warn)
        self._link = WriterLink(ranks, folder, warn, wake)
        self._own = Letter(ranks.rank, 0)
        self._numbers = itertools.count(1)
        self._published_at: deque[float] = deque()
        self._published = 0
        self._began = time.monotonic()

    def _share(self, share: Share) -> None:
        share.sums = sums.ranked(share.sums, self._ranks.rank)
        self._own.shares.append(share)

    def note_checkpoint(self, at: float, steps: dict[str, int]) -> None:
        self._combiner.checkpoints.append((at, steps))

    def note_rewind(self, rewind: Rewound) -> None:
        super().note_rewind(rewind)
        self._combiner.checkpoints.clear()

    def tick(self, is_urgent: bool, *, everything: bool = False) -> None:
        now, link, own = time.monotonic(), self._link, self._own
        link.hurry(is_urgent)
        letter = Letter(own.rank, next(self._numbers), own.shares, self.steps.frontier, state=own.state)
        own.shares = []
        self._combiner.receive(letter, now)
        for _ in range(len(link.letters)):
            if self._combiner.receive(letter := link.letters.popleft(), now):
                for record in letter.records:
                    self._log(record)
        verdicts = self._combiner.decide(now, everything=everything)
        for verdict in verdicts:
            self._conclude(verdict)
        wanted = [verdict for verdict in verdicts if verdict.key is not None or self._ranks.all_write]
        if wanted and link.is_connected and link.ended is None:
            for start in range(0, len(wanted), 100):
                link.verdicts.append(wanted[start : start + 100])
                self._published_at.append(now)
                self._published += 1
        if self._published_at:
            self._forget_verdicts(now)
        if verdicts and not link.is_connected:
            self._warn(
                "values can't be combined over ranks before torch.distributed.init_process_group is called"
            )

    def _others(self) -> list[tuple[int, Letter | None]]:
        return [
            (rank, peer.last) for rank, peer in enumerate(self._combiner.peers) if rank != self._ranks.rank
        ]

    def _forget_verdicts(self, now: float) -> None:
        read = (
            last.verdicts_read if last else 0 for _, last in self._others() if not (last and last.is_gone)
        )
        read_by_all = min(read, default=self._published)
        while self._published_at and (
            self._link.read_by_all < read_by_all or now - self._published_at[0] > 2 * self._ranks.timeout
        ):
            self._published_at.popleft()
            self._link.read_by_all += 1

    async def settle(self, barrier: Barrier) -> None:
        combiner, until = self._combiner, self._patience(barrier)
        if not isinstance(barrier, Closing):
            await self._wait(until, lambda: not combiner.waiting)
            return
        self._own.state = "finished" if barrier.status == "finished" else "failed"
        latecomers_until = time.monotonic() + GRACE_SECONDS

        def present() -> list[Letter]:
            now, is_linked = time.monotonic(), self._link.ended is None
            announced = ((rank, last) for rank, last in self._others() if last and not last.is_gone)
            return [last for rank, last in announced if is_linked and not combiner.is_absent(rank, now)]

        def has_heard_all() -> bool:
            # A rank that has built its bus may need a moment more to announce itself.
            is_young = time.monotonic() < self._began + GRACE_SECONDS and any(
                not last for _, last in self._others()
            )
            may_come = is_young or (combiner.waiting and time.monotonic() < latecomers_until)
            return not may_come and all(last.state != "open" for last in present())

        await self._wait(until, has_heard_all)
        self.tick(True, everything=True)
        until = min(time.monotonic() + GRACE_SECONDS, (until + barrier.stop_writing_at) / 2)
        await self._wait(until, lambda: all(last.verdicts_read >= self._published for last in present()))

    def problems(self, barrier: Barrier | None) -> list[str]:
        waiting = self._combiner.waiting if barrier else 0
        late = [f"values for {counted(waiting, 'step')} are still waiting for other ranks"] if waiting else []
        return [*super().problems(barrier), *late]

    def stop(self) -> None:
        self._link.stop()
        super().stop()


class RankExchange(Exchange):
    def __init__(
        self, ranks: Ranks, log: Callable[[Record], None], warn: Warner, folder: str, wake: Callable[[], None]
    ) -> None:
        super().__init__(ranks, log, warn)
        self._link = RankLink(ranks, folder, warn, wake)

    def _share(self, share: Share) -> None:
        share.sums = sums.ranked(share.sums, self._ranks.rank)
        self._send(share)

    def add_message(self, record: Data) -> None:
        if self._ranks.all_write:
            self._log(record)
        else:
            self._send(record)

    def _send(self, item: Share | Data) -> None:
        if self._link.ended is None and len(self._link.outbox) < _MOST_WAITING:
            self._link.outbox.append(item)
        else:
            self._give_up_on(item)

    def _give_up_on(self, item: Share | Data) -> None:
        if isinstance(item, Data):
            fields = msgspec.msgpack.decode(item.fields)
            text = fields["message"] if item.kind == "Log" else f"{fields['title']}: {fields['text']}"
            logger.error("rank %d: %s", self._ranks.rank, printable(text, keep="\n"))
        else:
            self.shed += 1
            why = self._link.ended or "the writer can't be reached"
            self._warn(f"rank {self._ranks.rank}'s values are being dropped: {why}", "no writer")

    def tick(self, is_urgent: bool) -> None:
        link, ended = self._link, self._link.ended
        link.frontier = self.steps.frontier
        while link.verdicts:
            self._conclude(link.verdicts.popleft())
        # The writer's own wait may have begun a whole timeout after this rank's.
        oldest = time.monotonic() - 2 * self._ranks.timeout - GRACE_SECONDS
        for key, (_, since) in list(self._awaiting.items()):
            if ended is None and since > oldest:
                break
            why = (
                ended or f'rank {self._ranks.combiner} did not answer. For one rank alone, pass ranks="local"'
            )
            self._answer(key, ReductionError(f"there are no averages over the ranks: {why}"))
        link.expects_verdicts = bool(self._awaiting) or self._ranks.all_write
        link.hurry(is_urgent)

    async def settle(self, barrier: Barrier) -> None:
        link, until = self._link, self._patience(barrier)
        if not isinstance(barrier, Closing):
            await self._wait(
                until, lambda: link.has_told_all or not link.is_connected or link.ended is not None
            )
            return
        self.tick(True)
        link.state = "finished" if barrier.status == "finished" else "failed"
        strangers_until = time.monotonic() + GRACE_SECONDS

        def is_over() -> bool:
            is_pointless = not link.has_writer and not (link.outbox and link.is_connected)
            return link.ended is not None or (is_pointless and time.monotonic() > strangers_until)

        await self._wait(until, lambda: is_over() or not (self._awaiting or self._ranks.all_write))
        link.is_leaving = True
        await self._wait(until, lambda: is_over() or link.has_told_all)
        if not link.is_connected and not self._ranks.writes:
            self._warn(
                f"this process wrote nothing, as it is rank {self._ranks.rank} of {self._ranks.world} by its "
                "environment. If it is a job of its own, pass rank=0"
            )

    def stop(self) -> None:
        link = self._link
        link.stop()
        letter = link.unconfirmed or Letter(0, 0)
        unsent: list[Share | Data] = [*letter.shares, *letter.records, *link.outbox.copy()]
        for item in unsent:
            self._give_up_on(item)
        super().stop()


def exchange_for(
    ranks: Ranks, log: Callable[[Record], None], warn: Warner, folder: str, wake: Callable[[], None]
) -> Exchange:
    if ranks.world == 1:
        return Exchange(ranks, log, warn)
    return (WriterExchange if ranks.rank == ranks.combiner else RankExchange)(ranks, log, warn, folder, wake)
