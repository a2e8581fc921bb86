"""On the writer: matches the ranks' parts, and decides when each value is complete."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from busylog.reduce import sums
from busylog.reduce.parts import WATCHED, Moment, Part, Pause, Result
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.ranks.protocol import Message
from busylog.reduce.reducer import GRACE_SECONDS
from busylog.reduce.timeline import Timeline

_REJOIN_SECONDS = 2.0
_FAR_STEPS = 16
_MOST_TOTALS = 20_000
_MOST_DECIDED_KEYS = 10_000


@dataclass(slots=True)
class Peer:
    heard_at: float
    last: Message | None = None
    """The rank's last message, without its parts. None until the rank has announced itself."""
    moved_at: float = 0.0
    """When the rank last came to another step."""
    missed_since: float | None = None
    """When a value first lacked this rank after it had closed its bus."""
    closed_steps: dict[str, int] = field(default_factory=dict)
    """The last step on each axis that was logged without this rank. A late part would log it twice."""


@dataclass(slots=True)
class _Total:
    """The parts that have come for one visit to a step, or for one of a tracker's windows."""

    so_far: Part
    moment: Moment
    opened_at: float
    waiting: list[int]
    """The ranks that may yet report. `decide` pops ranks off the end once they are no longer awaited."""
    left: set[int] = field(default_factory=set)
    """The ranks that have left the step. A further part of theirs belongs to a later visit to it."""
    counts: dict[int, Counter[str]] = field(default_factory=dict)
    """How many values of each name have come from the ranks that are still at the step."""
    pauses: set[tuple[Pause, int]] = field(default_factory=set)
    """The pauses at which other ranks sent a part. The total is complete once every rank has made one."""
    own_pauses: set[tuple[Pause, int]] = field(default_factory=set)
    earlier: dict[str, Moment] = field(default_factory=dict)
    """The moment of each name that the writer gave before a later checkpoint or rewind."""
    split_off: set[str] = field(default_factory=set)
    """The names that were logged at the writer's flush, and that it has not given again."""
    collectives: int = 0
    """The most collectives that a rank had begun when it gave its part."""
    partial: bool = False

    def results(self) -> list[Result]:
        if not self.earlier:
            return [Result.of(self.so_far, self.moment, self.partial)]
        by_moment: dict[Moment, sums.Sums] = {}
        sums.split(self.so_far.sums, set(self.earlier))
        for group, value in self.so_far.sums.items():
            by_moment.setdefault(self.earlier.get(group[1], self.moment), {})[group] = value
        return [Result.of(replace(self.so_far, sums=own), at, self.partial) for at, own in by_moment.items()]


class Combiner:
    def __init__(self, ranks: Ranks, timeline: Timeline, warn: Callable[..., None]) -> None:
        self.peers = [Peer(time.monotonic()) for _ in range(ranks.world)]
        self.missed: deque[str] = deque(maxlen=32)
        """The latest values that lack a rank which closed its bus. That rank's next bus may supply them."""
        self.left_out = self.owed = 0
        """`owed` counts the values that the writer has done its part for, and that wait for other ranks."""
        self._rank, self._timeout, self._timeline, self._warn = ranks.rank, ranks.timeout, timeline, warn
        self._longest_block = ranks.longest_block
        self._totals: dict[str | tuple[str, int], list[_Total]] = {}
        self._decided_keys: dict[str, None] = {}

    @property
    def waiting(self) -> int:
        return len(self._totals)

    def is_absent(self, rank: int, now: float) -> bool:
        return rank != self._rank and now - self.peers[rank].heard_at > self._timeout

    def receive(self, message: Message, now: float) -> bool:
        """Takes in a message's parts. Returns False for a repeat, or a message from an unknown rank."""
        if not 0 <= message.rank < len(self.peers):
            return False
        peer = self.peers[message.rank]
        if peer.last is not None and message.bus == peer.last.bus and message.number <= peer.last.number:
            return False
        for part in message.parts:
            self._add(message.rank, part, now, message.collectives)
        message.parts = []
        if peer.last is None or peer.last.reached.steps != message.reached.steps:
            peer.moved_at = now
        peer.heard_at, peer.last, peer.missed_since = now, message, None
        return True

    def add_own(self, part: Part, collectives: int) -> None:
        now, names = self._timeline.now, set(sums.names_in(part.sums))
        for visit in self._totals.get((part.axis, part.step), ()) if names and part.key is None else ():
            if self._rank not in visit.left and visit.moment != now:
                visit.earlier = dict.fromkeys(visit.counts.get(self._rank, ()), visit.moment) | visit.earlier
        if (total := self._add(self._rank, part, time.monotonic(), collectives)) and (names or part.key):
            total.so_far.time, total.so_far.step, total.moment = part.time, part.step, now
            total.split_off -= names

    def _add(self, rank: int, part: Part, now: float, collectives: int) -> _Total | None:
        key = (part.axis, part.step) if part.key is None else part.key
        total: _Total | None
        for total in self._totals.get(key, ()):  # This runs for each part of each rank, so it is kept lean.
            if rank not in total.left:
                break
        else:
            total = None
        if part.key is None and not part.sums and (total is None or rank not in total.counts):
            return None  # This empty part belongs to a visit that has been logged.
        if total is None:
            closed = self.peers[rank].closed_steps.get(part.axis, -1)
            if part.key in self._decided_keys or (part.key is None and part.highest == part.step <= closed):
                self.left_out += 1
                self._warn(f"values from rank {rank} came after their deadline, and were left out", "late")
                return None
            total = _Total(part, self._timeline.moment_of(part), now, list(range(len(self.peers))))
            self._totals.setdefault(key, []).append(total)
        else:
            so_far = total.so_far
            sums.merge(so_far.sums, part.sums, self._warn)
            so_far.is_short |= part.is_short
            if part.highest > so_far.highest:
                so_far.highest = part.highest
            if part.key is not None:
                so_far.seconds = max(so_far.seconds, part.seconds)
                so_far.iterations = max(so_far.iterations, part.iterations)
        if collectives > total.collectives:
            total.collectives = collectives
        if part.has_left:
            # The timeout starts when the first rank leaves the step.
            total.opened_at = total.opened_at if total.left else now
            total.left.add(rank)
        else:
            total.counts.setdefault(rank, Counter()).update(part.counts)
            if part.pause and (rank != self._rank or total.counts[rank]):
                (total.own_pauses if rank == self._rank else total.pauses).add(part.pause)
        return total

    def decide(self, now: float, *, everything: bool = False) -> list[Result]:
        decided, owed = [], 0
        surplus = len(self._totals) - _MOST_TOTALS
        present = cache(lambda: [rank for rank in range(len(self.peers)) if not self.is_absent(rank, now)])
        for index, (key, visits) in enumerate(list(self._totals.items())):
            total = visits[0]
            while total.waiting and not self._is_awaited(total, total.waiting[-1]):
                total.waiting.pop()
            if total.waiting and total.own_pauses and (own := self._split_off_own(total)):
                decided.append(own)
            has_values = bool(total.so_far.sums or total.so_far.key)
            if total.waiting and not (everything or index < surplus or self._is_overdue(total, now, present)):
                owed += has_values and bool(total.own_pauses or not self._is_awaited(total, self._rank))
                continue
            if total.waiting and has_values:
                self._expire(total)
            if again := total.split_off.intersection(sums.names_in(total.so_far.sums)):
                total.partial = True
                self._warn(
                    f"a rank gave more of {min(again)!r} at {total.so_far.name} after the writer's flush, "
                    "so that step has a second point. Call dist.barrier() before such a flush",
                    "split",
                )
            decided.append(total)
            if isinstance(key, str):
                self._decided_keys[key] = None
                if len(self._decided_keys) > _MOST_DECIDED_KEYS:
                    del self._decided_keys[next(iter(self._decided_keys))]
            del visits[0]
            if not visits:
                del self._totals[key]
        # Ranks report in any order, and TensorBoard drops points when a step goes back.
        decided.sort(key=lambda total: (max(total.so_far.highest, total.so_far.step), total.so_far.step))
        results = [result for total in decided for result in total.results()]
        self.owed = owed
        return results + self.decide(now, everything=True) if everything and self._totals else results

    def _is_overdue(self, total: _Total, now: float, present: Callable[[], list[int]]) -> bool:
        """Whether to stop waiting. No rank counts as late while all are alive and none has left the step."""
        if (age := now - total.opened_at) < min(GRACE_SECONDS, self._timeout / 2):
            return False
        if any(self._is_on_its_way(total, rank, now) for rank in total.waiting) and not self._is_held_up():
            total.opened_at = now
            return False
        is_late = age >= self._timeout and bool(total.left or len(present()) < len(self.peers))
        return is_late or not any(self._is_awaited(total, rank) for rank in present())

    def _is_on_its_way(self, total: _Total, rank: int, now: float) -> bool:
        """Whether the rank is only busy, as with a checkpoint. Its values then come, however late."""
        last, part = self.peers[rank].last, total.so_far
        if last is None or last.state != "open" or self.is_absent(rank, now):
            return False
        is_past = last.reached.steps.get(part.axis, 0) > max(part.step, part.highest)
        waits_for_others = last.blocked_for > 0 or last.collectives > total.collectives
        if is_past or waits_for_others or self._has_stayed_behind(part, rank, now):
            return False
        return self._is_awaited(total, rank)

    def _has_stayed_behind(self, part: Part, rank: int, now: float) -> bool:
        """The writer trains on without the rank's logging a step, so it is likely that it never will."""
        own = self.peers[self._rank].last
        is_far = own is not None and own.reached.steps.get(part.axis, 0) > part.step + _FAR_STEPS
        return is_far and now - self.peers[rank].moved_at > self._timeout

    def _is_held_up(self) -> bool:
        """A rank that seems busy may be waiting in some unseen way, so nobody is blocked for good."""
        return any(peer.last and peer.last.blocked_for > self._longest_block for peer in self.peers)

    def _split_off_own(self, total: _Total) -> _Total | None:
        """Splits off the names that the writer gave before a pause, once other ranks have given as many.

        Those ranks may be waiting for the writer in a collective, and so can't say that they have no more.
        """
        part, own = total.so_far, total.counts[self._rank]
        is_flush = any(why == "flush" for why, _ in total.own_pauses)  # Nobody waits for a checkpoint.
        for rank in total.waiting:
            has_given = rank == self._rank or (is_flush and own <= total.counts.get(rank, Counter()))
            has_paused = (last := self.peers[rank].last) and last.reached.is_past(part, total.own_pauses)
            if not (has_paused or has_given) and self._is_awaited(total, rank):
                return None
        names = sums.names_in(whole := sums.take(part.sums, set(own)))
        for counts in total.counts.values():
            for name in names:
                del counts[name]
        total.own_pauses.clear()
        total.split_off.update(names)
        earlier, total.earlier = total.earlier, {}
        return _Total(replace(part, sums=whole), total.moment, 0, [], earlier=earlier, partial=total.partial)

    def _is_awaited(self, total: _Total, rank: int) -> bool:
        peer, part = self.peers[rank], total.so_far
        if rank in total.left:
            return False
        if peer.last is None:
            return True
        if part.key is None and peer.last.reached.is_past(part, () if total.left else total.pauses):
            return False
        if peer.last.state == "open" or (peer.last.state == "finished" and self._may_rejoin(peer, part)):
            return True
        if rank == self._rank and part.key is None and any(_is_open(other) for other in self.peers):
            return True  # The job goes on, so this rank may have more for the step, on its next bus.
        total.partial |= peer.last.state == "failed" or part.key is not None
        _close_step(peer, part)
        return False

    def _may_rejoin(self, peer: Peer, part: Part) -> bool:
        """A rank that has closed its bus gets a moment to build another, unless the writer is closing too."""
        if not _is_open(self.peers[self._rank]):
            return False
        if part.name not in self.missed:
            self.missed.append(part.name)
        peer.missed_since = peer.missed_since or time.monotonic()
        return time.monotonic() - peer.missed_since < _REJOIN_SECONDS

    def _expire(self, total: _Total) -> None:
        part, late = total.so_far, [rank for rank in total.waiting if self._is_awaited(total, rank)]
        total.partial = True
        for rank in late:
            _close_step(self.peers[rank], part)
        advice = 'emit a tracker at the same step; for one that only some ranks use, pass ranks="local"'
        what = (
            f"the tracker {part.prefix[:-1]!r}"
            if part.key
            else repr(min(sums.names_in(part.sums), default=""))
        )
        if part.key and part.key.startswith(WATCHED):
            what, advice = "its model's statistics", "call watch, and the watcher's emit at each step"
        ranks = ", ".join(map(str, late[:8])) + (f" and {len(late) - 8} more" if len(late) > 8 else "")
        self._warn(
            f"rank {ranks} did not report {what} at {part.axis} {part.step} in time, so it is logged "
            f"over the other ranks and marked as partial. Every rank must {advice}",
            ("partial", what if part.key else None),
        )


def _is_open(peer: Peer) -> bool:
    return peer.last is not None and peer.last.state == "open"


def _close_step(peer: Peer, part: Part) -> None:
    if part.key is None and part.sums:
        peer.closed_steps[part.axis] = max(part.step, peer.closed_steps.get(part.axis, 0))
