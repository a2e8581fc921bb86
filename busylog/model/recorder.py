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

from busylog.capture.kinds.alert import Alert, alert_record, subject_of
from busylog.journal.records import Data, Record, row_of
from busylog.model import totals
from busylog.reduce.parts import Result
from busylog.reduce.timeline import Timeline
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop

_LATE_PREFIX = "recorder/"
_ALERT_DELAY_SECONDS, _MOST_SPARE_STEPS = 3.0, 1000
"""A subscriber's alert comes some time after its step, so the ring keeps more than it is asked to."""
_STEPS_TO_RECOVER = 10
_IDLE_SECONDS = 600.0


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


class Recorder:
    """Keeps one watcher's recent steps in a ring, and logs those that are due or lead to an alert."""

    def __init__(self, timeline: Timeline, log: Callable[[Record], None]) -> None:
        self._timeline, self._log = timeline, log
        self._ring: deque[_Step] = deque()
        self._size, self.used_at = 0, 0.0
        self._names: tuple[str, ...] = ()
        self._bad: list[str] = []
        self._good_steps = _STEPS_TO_RECOVER
        self._awaited: tuple[str, int, int] | None = None
        """The last alert's axis and step, and how many steps to log if they arrive after the alert."""

    def add(self, result: Result) -> None:
        values, result, ring = result.values, replace(result, values={}), self._ring
        self._size, self.used_at = int(values[totals.RING]), time.monotonic()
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

    def log_up_to(self, axis: str, step: int) -> None:
        """Logs the steps that led up to an alert, or the latest ones if the alert is on another axis."""
        if self._size:
            places = [at for at, each in enumerate(self._ring) if each.result.axis == axis]
            end = max((at + 1 for at in places if self._ring[at].result.step <= step), default=0)
            self._log_ring(end if places else len(self._ring), self._size)
            self._awaited = (axis, step, self._size)

    def log_due(self) -> None:
        last = max((at for at, each in enumerate(self._ring) if each.is_due), default=-1)
        for at, each in enumerate(self._ring):
            if each.is_due:
                self._write(each)
            each.is_passed |= at < last

    def forget_rewound(self) -> None:
        self._ring = deque(each for each in self._ring if not self._timeline.was_rewound(each.result))
        self._good_steps, self._awaited = _STEPS_TO_RECOVER, None

    def _log_ring(self, end: int, count: int) -> list[_Step]:
        """Logs the `count` steps before `end`, and returns them."""
        steps = [self._ring.popleft() for _ in range(end)]
        for at, each in enumerate(steps):
            if each.is_due or at >= end - count:
                self._write(each)
        return steps[-count:]

    def _alert(self, result: Result, finding: str) -> None:
        place, _, text = finding.partition("\n")
        steps, prefix = self._log_ring(len(self._ring), self._size or 1), result.prefix
        if self._size:
            text += " The steps that led up to it have been logged."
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
        if curves := totals.curves(zip(step.names, step.numbers, strict=True)):
            named = {prefix + name: value for name, value in curves.items()}
            row = row_of(result.time, result.axis, result.step, named)
            row.detail, row.partial = True, result.partial
            row.before_mark = self._timeline.first_mark_after(result)
            self._log(row)


class Recorders(Feature):
    def __init__(self, loop: Loop) -> None:
        self._timeline, self._log = loop.dispatcher.timeline, loop.dispatcher.log
        self._each: dict[str, Recorder] = {}

    def on_result(self, result: Result) -> None:
        if self._timeline.was_rewound(result):
            return
        if (watcher := str(result.key).rpartition(" ")[0]) not in self._each:
            # Drop idle recorders, or a long series of trials would pile up rings.
            idle = time.monotonic() - _IDLE_SECONDS
            for old in [name for name, each in self._each.items() if each.used_at < idle]:
                self._each.pop(old).log_due()
            self._each[watcher] = Recorder(self._timeline, self._log)
        self._each[watcher].add(result)

    def on_record(self, record: Data) -> None:
        if record.kind == Alert.__name__ and (subject := subject_of(record)):
            for recorder in self._each.values():
                recorder.log_up_to(*subject)

    def on_rewind(self) -> None:
        for recorder in self._each.values():
            recorder.forget_rewound()

    def log_what_is_held(self) -> None:
        for recorder in self._each.values():
            recorder.log_due()


Loop.feature_makers.append(Recorders)
