"""On the writer: matches the ranks' shares, and decides when each value is complete."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from busylog.reduce import sums
from busylog.reduce.messages import Letter, Share, Verdict

GRACE_SECONDS = 3.0
"""How long to wait for a rank that may not exist."""
_MOST_WINDOWS = 20_000
_MOST_DECIDED_KEYS = 10_000


@dataclass(slots=True)
class Peer:
    heard_at: float
    last: Letter | None = None
    """Without its contents. None until the rank has announced itself."""


@dataclass(slots=True)
class _Window:
    total: Share
    opened_at: float
    waiting: list[int]
    """The ranks that may yet report. Those that have are taken off the end as it is reached."""
    reported: set[int] = field(default_factory=set)
    """The ranks that have left the step. A further share of theirs belongs to a later visit to it."""
    partial: bool = False


class Combiner:
    def __init__(self, world: int, rank: int, timeout: float, warn: Callable[..., None]) -> None:
        self.peers = [Peer(time.monotonic()) for _ in range(world)]
        self.checkpoints: deque[tuple[float, dict[str, int]]] = deque(maxlen=16)
        self._rank, self._timeout, self._warn = rank, timeout, warn
        self._windows: dict[str | tuple[str, int], list[_Window]] = {}
        self._decided_keys: dict[str, None] = {}
        self._expired_steps: dict[str, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._windows)

    def is_absent(self, rank: int, now: float) -> bool:
        return rank != self._rank and now - self.peers[rank].heard_at > self._timeout

    def receive(self, letter: Letter, now: float) -> bool:
        """False for a letter that has come before."""
        if not 0 <= letter.rank < len(self.peers):
            return False
        peer = self.peers[letter.rank]
        if peer.last is not None and letter.number <= peer.last.number:
            return False
        for share in letter.shares:
            self._add(letter.rank, share, now)
        letter.shares = []
        peer.heard_at, peer.last = now, letter
        return True

    def _add(self, rank: int, share: Share, now: float) -> None:
        key = (share.axis, share.step) if share.key is None else share.key
        windows = self._windows.get(key, ())
        window = next((each for each in windows if rank not in each.reported), None)
        if window is None:
            has_expired = share.key is None and share.clear == share.step <= self._expired_steps.get(
                share.axis, -1
            )
            if has_expired or share.key in self._decided_keys:
                self._warn(
                    f"values from rank {rank} came after their deadline, and were left out", "late rank"
                )
                return
            window = _Window(share, now, list(range(len(self.peers))))
            self._windows.setdefault(key, []).append(window)
            if rank != self._rank:
                share.time = self._date(share)
        else:
            total = window.total
            sums.merge(total.sums, share.sums, self._warn)
            total.clear = max(total.clear, share.clear)
            total.flush = max(total.flush, share.flush) if total.flush and share.flush else 0
            if share.key is not None:
                total.seconds = max(total.seconds, share.seconds)
                total.iterations = max(total.iterations, share.iterations)
            if rank == self._rank:
                total.time, total.step = share.time, share.step
        if not share.flush:
            window.reported.add(rank)

    def _date(self, share: Share) -> float:
        """Rewinds go by this rank's clock. A value for a step that a checkpoint covers came before it."""
        covering = (
            at for at, steps in self.checkpoints if share.clear == share.step <= steps.get(share.axis, -1)
        )
        return next(covering, time.time())

    def decide(self, now: float, *, everything: bool = False) -> list[Verdict]:
        decided = []
        present = None
        surplus = len(self._windows) - _MOST_WINDOWS
        for index, (key, windows) in enumerate(list(self._windows.items())):
            window = windows[0]
            while window.waiting and not self._is_awaited(window, window.waiting[-1]):
                window.waiting.pop()
            if window.waiting:
                age = now - window.opened_at
                if not (everything or index < surplus or age >= self._timeout):
                    if age < GRACE_SECONDS:
                        continue
                    if present is None:
                        present = [rank for rank in range(len(self.peers)) if not self.is_absent(rank, now)]
                    if any(self._is_awaited(window, rank) for rank in present):
                        continue
                self._expire(window)
            decided.append(window)
            if isinstance(key, str):
                self._decided_keys[key] = None
                if len(self._decided_keys) > _MOST_DECIDED_KEYS:
                    del self._decided_keys[next(iter(self._decided_keys))]
            del windows[0]
            if not windows:
                del self._windows[key]
        # Ranks report in any order, and TensorBoard drops points when a step goes back.
        decided.sort(key=lambda window: (max(window.total.clear, window.total.step), window.total.step))
        verdicts = [Verdict.of(window.total, window.partial) for window in decided]
        return verdicts + self.decide(now, everything=True) if everything and self._windows else verdicts

    def _is_awaited(self, window: _Window, rank: int) -> bool:
        if rank in window.reported:
            return False
        last, total = self.peers[rank].last, window.total
        if last is None:
            return True
        if total.key is None and last.frontier.is_past(total):
            return False
        if last.state == "open":
            return True
        window.partial |= last.state == "failed" or total.key is not None
        return False

    def _expire(self, window: _Window) -> None:
        total, late = window.total, [rank for rank in window.waiting if self._is_awaited(window, rank)]
        window.partial = True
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
