"""Turns reduced values into records, on the bus thread."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import anyio

from busylog.capture.weighted import Averages, Weighted, WindowEnd
from busylog.errors import ReductionError
from busylog.journal.records import Data, Record, Rewound, Scalars
from busylog.reduce import sums
from busylog.reduce.combiner import GRACE_SECONDS
from busylog.reduce.messages import Share, Verdict
from busylog.reduce.ranks import Ranks
from busylog.reduce.steps import StepSums
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.threads import Lane
from busylog.text import counted
from busylog.warner import Warner

_MOST_KEPT_VERDICTS = 1000


def _settle(future: Future[Averages], outcome: Averages | Exception) -> None:
    with suppress(InvalidStateError):
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


class Exchange:
    """A process with no other ranks, for which a share is its own verdict."""

    def __init__(self, ranks: Ranks, log: Callable[[Record], None], warn: Warner) -> None:
        self.steps = StepSums(self._share, warn)
        self.futures: set[Future[Averages]] = set()
        """All that trackers have handed out and nobody has settled."""
        self.callbacks: Lane | None = None
        """Futures are settled here, since that runs users' callbacks."""
        self.partial = self.shed = 0
        self._ranks, self._log, self._warn = ranks, log, warn
        self._awaiting: dict[str, tuple[WindowEnd, float]] = {}
        self._early: dict[str, Verdict] = {}
        """Verdicts that came before this rank asked."""
        self._rewinds: deque[Rewound] = deque(maxlen=16)

    def add(self, update: Weighted) -> None:
        more = sums.of_update(update.values, update.weights, update.how)
        if update.window is None:
            self.steps.add(update.time, update.axis, update.step, update.highest, more)
        else:
            update.window.add(update, more, self._warn)

    def end_window(self, end: WindowEnd) -> None:
        totals = end.window.totals
        iterations = max(totals.counts.values(), default=0)
        share = Share(
            end.time, end.axis, end.step, dict(totals.sums), 0, end.key, end.prefix, end.seconds, iterations
        )
        self._awaiting[end.key] = (end, time.monotonic())
        if end.is_local:
            if not self._ranks.writes:
                self._warn(
                    "a local tracker's averages are logged only on the writer; elsewhere, use its future"
                )
            self._conclude(Verdict.of(share))
        elif verdict := self._early.pop(end.key, None):
            self._warn(
                "this rank emitted a tracker after its deadline, and gets the other ranks' averages. "
                "If ranks can skip an emit, give each emit its step"
            )
            self._answer(end.key, Averages(verdict.values, partial=verdict.partial))
        else:
            self._share(share)

    def add_message(self, record: Data) -> None:
        self._log(record)

    def note_checkpoint(self, at: float, steps: dict[str, int]) -> None:
        pass

    def note_rewind(self, rewind: Rewound) -> None:
        """Values from before it may still be on their way."""
        self._rewinds.append(rewind)

    def tick(self, is_urgent: bool) -> None:
        pass

    async def settle(self, barrier: Barrier) -> None:
        """Waits, for a while, for what other ranks have yet to give or take."""

    def problems(self, barrier: Barrier | None) -> list[str]:
        return (
            [f"{counted(self.partial, 'event')} had to be logged without some ranks"] if self.partial else []
        )

    def stop(self) -> None:
        def fail_the_rest() -> None:
            for future in list(self.futures):
                _settle(future, ReductionError("the bus closed before these averages were complete"))

        if self.callbacks is not None:
            self.callbacks.stop(fail_the_rest)
            self.callbacks.join(0.2)

    def _share(self, share: Share) -> None:
        self._conclude(Verdict.of(share))

    def _conclude(self, verdict: Verdict) -> None:
        values = {verdict.prefix + name: value for name, value in verdict.values.items()}
        if verdict.iterations:
            values.setdefault(verdict.prefix + "iteration_seconds", verdict.seconds / verdict.iterations)
            values.setdefault(verdict.prefix + "window_seconds", verdict.seconds)
        note = None if verdict.key is None else ""
        if verdict.key in self._awaiting:
            end, _ = self._awaiting[verdict.key]
            note, values = end.note, values | end.extras
        self.partial += verdict.partial
        if values and not any(_drops(rewind, verdict) for rewind in self._rewinds):
            self._log(
                Scalars(
                    verdict.time, verdict.axis, verdict.step, values, None, 0, verdict.partial, True, note
                )
            )
        if verdict.key in self._awaiting:
            self._answer(verdict.key, Averages(verdict.values, partial=verdict.partial))
        elif verdict.key is not None:
            self._early[verdict.key] = verdict
            if len(self._early) > _MOST_KEPT_VERDICTS:
                del self._early[next(iter(self._early))]

    def _answer(self, key: str, outcome: Averages | Exception) -> None:
        end, _ = self._awaiting.pop(key)
        assert self.callbacks is not None
        self.callbacks.start(_settle, end.future, outcome)

    async def _wait(self, until: float, is_done: Callable[[], bool]) -> None:
        self.tick(True)
        while not is_done() and time.monotonic() < until:
            await anyio.sleep(0.005)
            self.tick(True)

    @staticmethod
    def _patience(barrier: Barrier) -> float:
        """When to stop waiting. After a failure, the other ranks are likely to be stuck on this one."""
        soon = time.monotonic() + GRACE_SECONDS
        if isinstance(barrier, Closing):
            return min(barrier.abandon_fences_at, math.inf if barrier.status == "finished" else soon)
        return min(soon, barrier.began + barrier.timeout / 2)


def _drops(rewind: Rewound, verdict: Verdict) -> bool:
    if rewind.after is not None:
        return rewind.after < verdict.time < rewind.time
    return verdict.time < rewind.time and verdict.axis == rewind.axis and verdict.step >= rewind.step
