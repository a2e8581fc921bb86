"""On the writer: matches the ranks' parts, and decides when each value is complete."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from busylog.reduce import sums
from busylog.reduce.parts import Part, Result
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.ranks.protocol import Message
from busylog.reduce.reducer import GRACE_SECONDS

_MOST_TOTALS = 20_000
_MOST_DECIDED_KEYS = 10_000


@dataclass(slots=True)
class Peer:
    heard_at: float
    last: Message | None = None
    """Without its contents. None until the rank has announced itself."""


@dataclass(slots=True)
class _Total:
    """The parts that have come for one visit to a step, or for one of a tracker's windows."""

    so_far: Part
    opened_at: float
    waiting: list[int]
    """The ranks that may yet report. Those that have are taken off the end as it is reached."""
    reported: set[int] = field(default_factory=set)
    """The ranks that have left the step. A further part of theirs belongs to a later visit to it."""
    partial: bool = False


class Combiner:
    def __init__(self, ranks: Ranks, warn: Callable[..., None]) -> None:
        self.peers = [Peer(time.monotonic()) for _ in range(ranks.world)]
        self.checkpoints: deque[tuple[float, dict[str, int]]] = deque(maxlen=16)
        self._rank, self._timeout, self._warn = ranks.rank, ranks.timeout, warn
        self._totals: dict[str | tuple[str, int], list[_Total]] = {}
        self._decided_keys: dict[str, None] = {}
        self._expired_steps: dict[str, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._totals)

    def is_absent(self, rank: int, now: float) -> bool:
        return rank != self._rank and now - self.peers[rank].heard_at > self._timeout

    def receive(self, message: Message, now: float) -> bool:
        """False for a message that has come before."""
        if not 0 <= message.rank < len(self.peers):
            return False
        peer = self.peers[message.rank]
        if peer.last is not None and message.number <= peer.last.number:
            return False
        for part in message.parts:
            self._add(message.rank, part, now)
        message.parts = []
        peer.heard_at, peer.last = now, message
        return True

    def _add(self, rank: int, part: Part, now: float) -> None:
        key = (part.axis, part.step) if part.key is None else part.key
        visits = self._totals.get(key, ())
        visit = next((each for each in visits if rank not in each.reported), None)
        if visit is None:
            expired = self._expired_steps.get(part.axis, -1)
            if part.key in self._decided_keys or (part.key is None and part.highest == part.step <= expired):
                self._warn(f"values from rank {rank} came after their deadline, and were left out", "late")
                return
            visit = _Total(part, now, list(range(len(self.peers))))
            self._totals.setdefault(key, []).append(visit)
            if rank != self._rank:
                part.time = self._date(part)
        else:
            total = visit.so_far
            sums.merge(total.sums, part.sums, self._warn)
            total.highest = max(total.highest, part.highest)
            total.flush = max(total.flush, part.flush) if total.flush and part.flush else 0
            if part.key is not None:
                total.seconds = max(total.seconds, part.seconds)
                total.iterations = max(total.iterations, part.iterations)
            if rank == self._rank:
                total.time, total.step = part.time, part.step
        if not part.flush:
            visit.reported.add(rank)

    def _date(self, part: Part) -> float:
        """Rewinds go by this rank's clock. A value for a step that a checkpoint covers came before it."""
        covering = (
            at for at, steps in self.checkpoints if part.highest == part.step <= steps.get(part.axis, -1)
        )
        return next(covering, time.time())

    def decide(self, now: float, *, everything: bool = False) -> list[Result]:
        decided = []
        present = None
        surplus = len(self._totals) - _MOST_TOTALS
        for index, (key, visits) in enumerate(list(self._totals.items())):
            visit = visits[0]
            while visit.waiting and not self._is_awaited(visit, visit.waiting[-1]):
                visit.waiting.pop()
            if visit.waiting:
                age = now - visit.opened_at
                if not (everything or index < surplus or age >= self._timeout):
                    if age < GRACE_SECONDS:
                        continue
                    if present is None:
                        present = [rank for rank in range(len(self.peers)) if not self.is_absent(rank, now)]
                    if any(self._is_awaited(visit, rank) for rank in present):
                        continue
                self._expire(visit)
            decided.append(visit)
            if isinstance(key, str):
                self._decided_keys[key] = None
                if len(self._decided_keys) > _MOST_DECIDED_KEYS:
                    del self._decided_keys[next(iter(self._decided_keys))]
            del visits[0]
            if not visits:
                del self._totals[key]
        # Ranks report in any order, and TensorBoard drops points when a step goes back.
        decided.sort(key=lambda visit: (max(visit.so_far.highest, visit.so_far.step), visit.so_far.step))
        results = [Result.of(visit.so_far, visit.partial) for visit in decided]
        return results + self.decide(now, everything=True) if everything and self._totals else results

    def _is_awaited(self, visit: _Total, rank: int) -> bool:
        if rank in visit.reported:
            return False
        last, total = self.peers[rank].last, visit.so_far
        if last is None:
            return True
        if total.key is None and last.reached.is_past(total):
            return False
        if last.state == "open":
            return True
        visit.partial |= last.state == "failed" or total.key is not None
        return False

    def _expire(self, visit: _Total) -> None:
        total, late = visit.so_far, [rank for rank in visit.waiting if self._is_awaited(visit, rank)]
        visit.partial = True
        if total.key is None:
            self._expired_steps[total.axis] = max(total.step, self._expired_steps.get(total.axis, 0))
        what = f"the tracker {total.prefix[:-1]!r}" if total.key else repr(min(total.sums, default=""))
        ranks = ", ".join(map(str, late[:8])) + (f" and {len(late) - 8} more" if len(late) > 8 else "")
        self._warn(
            f"rank {ranks} did not report {what} at {total.axis} {total.step} in time, so it is logged "
            "over the other ranks and marked as partial. Every rank must emit a tracker at the same step; "
            'for one that only some ranks use, pass ranks="local"',
            ("partial", total.prefix if total.key else None),
        )
