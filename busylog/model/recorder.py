"""Decides which of a watcher's steps are logged, on the bus's thread.

A curve must stay in step order. So a step that is due waits in the ring until no alert can ask for an
earlier one, or until a flush. A step that is asked for after a later one was logged goes under `recorder/`.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from busylog.capture.kinds.alert import alert_record
from busylog.capture.kinds.text import text_record
from busylog.journal.records import Record, row_of
from busylog.model import totals
from busylog.model.wording import Context, as_text, moved_most
from busylog.reduce.parts import Result
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.sums import Sums
from busylog.reduce.timeline import Timeline

_LATE_PREFIX = "recorder/"
_ALERT_DELAY_SECONDS, _MOST_SPARE_STEPS = 3.0, 1000
"""A subscriber's alert comes some time after its step, so the ring keeps more than it is asked to."""
_STEPS_TO_RECOVER = 10
LONGEST_HOLD_SECONDS = 30.0
_MOST_LOGGED_CONTEXTS, _MOST_COMPARED, _MOST_RANKS_IN_AN_ALERT = 100, 16, 16


@dataclass(slots=True)
class _Step:
    result: Result
    """The result without its values, which take less room as `names` and `numbers`."""
    names: tuple[str, ...]
    numbers: "array[float]"
    came_at: float
    is_due: bool
    is_logged: bool = False
    is_passed: bool = False
    """A later step has been logged."""
    contexts: str = ""
    """Those of all the ranks, if there are a few."""

    def curves(self) -> dict[str, float]:
        return totals.curves(zip(self.names, self.numbers, strict=True))


def _moved_most(steps: list[_Step]) -> str:
    """A long ring is sampled, as this holds the GIL."""
    sample = [*steps[: -1 : len(steps) // _MOST_COMPARED + 1], *steps[-1:]]
    return moved_most([each.curves() for each in sample]) if steps else ""


class Recorder:
    """Keeps one watcher's recent steps in a ring, and logs those that are due or lead to an alert."""

    def __init__(self, timeline: Timeline, log: Callable[[Record], None], ranks: Ranks) -> None:
        self._timeline, self._log, self._ranks = timeline, log, ranks
        self._ring: deque[_Step] = deque()
        self._size, self.used_at = 0, time.monotonic()
        self._names: tuple[str, ...] = ()
        self._bad: list[str] = []
        self._good_steps = _STEPS_TO_RECOVER
        self._awaited: tuple[str, int, int] | None = None
        """The last alert's axis and step, and how many steps to log if they arrive after the alert."""
        self._contexts: deque[tuple[str, int, Context]] = deque()
        self._reached: tuple[str, int] | None = None
        self._bad_step: tuple[str, int] | None = None

    def keep_context(self, axis: str, step: int, context: Context) -> None:
        self._contexts.append((axis, step, context))
        if len(self._contexts) > self._size + _MOST_SPARE_STEPS:
            self._contexts.popleft()
        if not self._size:
            self._reached, self.used_at = (axis, step), time.monotonic()

    def _context_at(self, axis: str, step: int) -> Context | None:
        return next((each[2] for each in reversed(self._contexts) if each[:2] == (axis, step)), None)

    def context_of(self, axis: str, step: int, share: int = 1) -> str:
        if not (found := self._context_at(axis, step)):
            return ""
        whose = f"Rank {self._ranks.rank}'s" if self._ranks.world > 1 else "Its"
        return f" {whose} context: {as_text(found, share)}."

    def for_the_writer(self, axis: str, step: int) -> Sums:
        """Any rank's batch may be behind a spike. Those of a large job would flood the writer."""
        world = self._ranks.world
        text = self.context_of(axis, step, world) if 1 < world <= _MOST_RANKS_IN_AN_ALERT else ""
        return {("min", totals.key(totals.CONTEXT, text)): ([float(self._ranks.rank)], 0.0)} if text else {}

    def is_about_to_reach(self, axis: str, step: int) -> bool:
        """A script often logs its loss before it ends the step."""
        if self._reached is None or time.monotonic() - self.used_at > LONGEST_HOLD_SECONDS:
            return False
        return axis == self._reached[0] and 0 < step - self._reached[1] <= _MOST_SPARE_STEPS

    def add(self, result: Result) -> None:
        values, result, ring = result.values, replace(result, values={}), self._ring
        told = sorted(
            (each for each in values if each.startswith(f"{totals.CONTEXT}/")), key=values.__getitem__
        )
        values = {name: value for name, value in values.items() if name not in told} if told else values
        self._size, self.used_at = int(values[totals.RING]), time.monotonic()
        if self._size:
            self._reached = (result.axis, result.step)
        if (names := tuple(values)) != self._names:
            self._names = names
            self._bad = [name for name in names if name.startswith(f"{totals.BAD}/")]
        is_news = bool(self._bad) and self._good_steps >= _STEPS_TO_RECOVER
        if not (is_news or values[totals.IS_FINISHED]):
            return
        axis, until, room = self._awaited or ("", 0, 0)
        is_awaited = bool(room) and result.axis == axis and result.step <= until
        self._awaited = (axis, until, room - 1) if is_awaited else None
        is_due = is_awaited or bool(values[totals.IS_DUE])
        ring.append(_Step(result, self._names, array("d", values.values()), self.used_at, is_due))
        ring[-1].contexts = "".join(each.partition("/")[2] for each in told)
        if is_news:
            self._alert(result, min(self._bad, key=values.__getitem__).partition("/")[2])
        self._good_steps = 0 if self._bad else self._good_steps + 1
        if ring and ring[-1].is_due and (len(ring) == 1 or ring[-2].is_logged):
            self._write(ring[-1])
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        ring, stale = self._ring, self.used_at - _ALERT_DELAY_SECONDS
        while (spare := len(ring) - self._size) > 0:
            if self._size and spare <= _MOST_SPARE_STEPS and ring[self._size].came_at > stale:
                break
            if (oldest := ring.popleft()).is_due:
                self._write(oldest)

    def log_up_to(self, axis: str, step: int) -> str:
        """Logs the steps that led up to an alert, or the latest ones if the alert is on another axis.

        Returns what it can add to the alert.
        """
        steps = []
        if self._size:
            places = [at for at, each in enumerate(self._ring) if each.result.axis == axis]
            end = max((at + 1 for at in places if self._ring[at].result.step <= step), default=0)
            steps = self._log_ring(end if places else len(self._ring), self._size)
            self._awaited = (axis, step, self._size)
        if self._bad_step == (axis, step):
            return ""
        of_all = next(
            (each.contexts for each in steps if (each.result.axis, each.result.step) == (axis, step)), ""
        )
        return (of_all or self.context_of(axis, step)) + _moved_most(steps)

    def log_due(self) -> None:
        last = max((at for at, each in enumerate(self._ring) if each.is_due), default=-1)
        for at, each in enumerate(self._ring):
            if each.is_due:
                self._write(each)
            each.is_passed |= at < last

    def forget_rewound(self) -> None:
        self._ring = deque(each for each in self._ring if not self._timeline.was_rewound(each.result))
        self._good_steps, self._awaited, self._reached, self._bad_step = _STEPS_TO_RECOVER, None, None, None

    def _log_ring(self, end: int, count: int) -> list[_Step]:
        """Logs the `count` steps before `end`, and returns them."""
        steps = [self._ring.popleft() for _ in range(end)]
        for at, each in enumerate(steps):
            if each.is_due or at >= end - count:
                self._write(each)
        if self._size and steps:
            self._log_contexts(steps[-min(count, _MOST_LOGGED_CONTEXTS) :])
        return steps[-count:]

    def _log_contexts(self, steps: list[_Step]) -> None:
        """The batch to blame may be an earlier one."""
        kept, last = {each[:2]: each[2] for each in self._contexts}, steps[-1].result
        found = ((each.result.step, kept.get((each.result.axis, each.result.step))) for each in steps[::-1])
        if lines := [f"{last.axis} {step:,}: {as_text(context)}" for step, context in found if context]:
            self._log(text_record(last.time, f"{last.prefix}context", "\n".join(lines), last.axis, last.step))

    def _alert(self, result: Result, finding: str) -> None:
        place, _, text = finding.partition("\n")
        steps, prefix = self._log_ring(len(self._ring), self._size or 1), result.prefix
        self._bad_step = (result.axis, result.step)
        if self._size:
            text += f"{_moved_most(steps[:-1])} The steps that led up to it have been logged."
        else:
            text += " It may have begun at an earlier step: watch(recorder=50) measures each one."
        if late := [each.result.step for each in steps if each.is_passed and not each.is_due]:
            text += f" Those up to {late[-1]:,} are under {prefix}{_LATE_PREFIX}, to keep curves in order."
        title = f"{prefix[:-1]}: " * bool(prefix) + f"Not finite at {result.axis} {result.step:,}"
        self._log(alert_record(result.time, f"{title}: {place}", text, result.axis, result.step))

    def _write(self, step: _Step) -> None:
        if step.is_logged:
            return
        result, step.is_logged = step.result, True
        prefix = result.prefix + _LATE_PREFIX * step.is_passed
        if curves := step.curves():
            named = {prefix + name: value for name, value in curves.items()}
            row = row_of(result.time, result.axis, result.step, named)
            row.detail, row.partial = True, result.partial
            row.before_mark = self._timeline.first_mark_after(result)
            self._log(row)
