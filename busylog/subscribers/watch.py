"""Watches a run's metrics, and emits an `Alert` when something looks wrong."""

import math
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from busylog._base.text import duration, matches, short_number
from busylog.errors import SubscriberError
from busylog.events import Alert, Event, Metrics
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.spikes import (
    DEVIATIONS,
    LOSSES,
    REPEAT_MINUTES,
    Problem,
    Repeats,
    Spikes,
    is_a_loss,
    not_finite,
)
from busylog.subscribers.system import AXIS

_BLOCK_POINTS, _SLOW_BLOCKS, _KEPT_BLOCKS, _LEAST_SLOWDOWN_SECONDS = 10, 3, 8, 0.001


@dataclass(slots=True)
class _Series:
    above: float
    below: float
    spikes: Spikes | None


@dataclass(slots=True)
class _Pace:
    """Follows a timer's speed by the medians of blocks of calls, so that one long pause is no alert."""

    block: list[float] = field(default_factory=list)
    medians: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_BLOCKS))
    best: float = math.inf

    def slowdown(self, seconds: float, factor: float) -> Problem | None:
        self.block.append(seconds)
        if len(self.block) < _BLOCK_POINTS:
            return None
        self.medians.append(median(self.block))
        self.block.clear()
        if len(self.medians) < _SLOW_BLOCKS:
            return None
        now, usual = min([*self.medians][-_SLOW_BLOCKS:]), self.best
        if now < max(factor * usual, usual + _LEAST_SLOWDOWN_SECONDS):
            self.best = min(usual, median(self.medians))
            return None
        self.medians.clear()
        self.best = math.inf  # The new pace is the usual one from here on.
        return Problem(
            "has slowed", "warning", f"it takes {short_number(now)} s, after {short_number(usual)} s"
        )


def _limits_of(name: str, limits: Mapping[str, float]) -> list[float]:
    return [limit for pattern, limit in limits.items() if matches(name, [pattern])]


class Watch(Subscriber):
    """Watches a run's metrics, and emits an `Alert` when something looks wrong.

    It always alerts on NaN or infinity in a metric. The arguments set its other checks. It takes the place of
    the bus's own checks of the loss. Its name in a config is `watch`.

    Args:
        spike: Alerts when a loss rises above its running mean by this many mean deviations, and also by a
            quarter of that mean and by three times its largest recent rise. The check starts after 20 points.
            The default is 10, and None turns it off.
        losses: The pattern for the names that are checked for spikes. The default is `*loss*`, which leaves
            out a loss's scale, weight or coefficient.
        above: Upper limits by name or pattern, as in `{"grad_norm": 100}`. A value above its limit is an
            alert. By default there are none.
        below: Lower limits, in the same form. A value below its limit is an alert. By default there are none.
        slowdown: Alerts when a timer has taken this many times as long as at its best, and at least 1 ms
            longer, for 30 calls. It goes by medians of ten calls, so one pause is no alert. It must be more
            than 1. The default is 2, and None turns it off.
        silent_minutes: Alerts, with the main thread's stack, when no event has come for this many minutes.
            The default is 30, and None turns it off.
        repeat_minutes: The least time, in minutes, between two alerts of one kind for one name. The default
            is 10. A spike that is ten times the last is never held back.
    """

    catches_up = False

    def __init__(
        self,
        *,
        spike: float | None = DEVIATIONS,
        losses: str = LOSSES,
        above: Mapping[str, float] | None = None,
        below: Mapping[str, float] | None = None,
        slowdown: float | None = 2.0,
        silent_minutes: float | None = 30.0,
        repeat_minutes: float = REPEAT_MINUTES,
    ) -> None:
        self._above, self._below = dict(above or {}), dict(below or {})
        numbers = [
            spike or 0,
            slowdown or 0,
            silent_minutes or 0,
            repeat_minutes,
            *self._above.values(),
            *self._below.values(),
        ]
        if not all(isinstance(number, int | float) for number in numbers):
            raise SubscriberError(f"Watch's limits and times must be numbers, and one of {numbers} is not")
        if slowdown is not None and not slowdown > 1:
            raise SubscriberError(f"Watch's slowdown must be more than 1, or None, not {slowdown}")
        self._slowdown = slowdown
        self._spike, self._losses, self._repeat_minutes = spike, losses, repeat_minutes
        self._silent_seconds = silent_minutes * 60 if silent_minutes else math.inf
        self.tick_interval = self._silent_seconds / 10

    def open(self, run: Run) -> None:
        self._run, self._heard_at = run, time.monotonic()
        self._seconds = self._last_time = 0.0
        """`_seconds` is the time that the metrics have spanned. It never falls if the clock is set back."""
        self._series: dict[tuple[str, str, str | None], _Series] = {}
        self._paces: dict[tuple[str, str, str | None], _Pace] = defaultdict(_Pace)
        self._repeats = Repeats(self._repeat_minutes)

    def write(self, events: Sequence[Event]) -> None:
        # A guest's events must not hide a trainer that hangs.
        own = (event for event in events if event.guest is None)
        if any(not isinstance(event, Alert) and getattr(event, "axis", None) != AXIS for event in own):
            self._heard_at = time.monotonic()
        for event in events:
            if not isinstance(event, Metrics):
                continue
            if event.guest is None:  # A guest may be on another machine, with another clock.
                self._seconds += max(event.wall_time - (self._last_time or event.wall_time), 0)
                self._last_time = event.wall_time
            found = {
                name: problem
                for name, value in event.values.items()
                if (problem := self._problem(name, event, value) or self._slowed(name, event, value))
            }
            for alert in self._repeats.alerts(found, self._seconds, event.axis, event.step, event.guest):
                self._run.emit(alert)

    def tick(self) -> None:
        silence = time.monotonic() - self._heard_at
        if silence >= self._silent_seconds and self._repeats.is_due("silence", "", time.monotonic()):
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            stack = "".join(traceback.format_stack(frame, limit=15)) if frame else ""
            text = f"The main thread is at:\n{stack.rstrip()}"
            title = f"No event for {duration(silence)}"
            self._run.emit(Alert(title, text, level="error", axis=AXIS, step=int(self._seconds)))

    def _slowed(self, name: str, event: Metrics, value: float) -> Problem | None:
        # A timer's first value is its duration. The others are rates.
        if event.span is None or not self._slowdown or name != next(iter(event.values)):
            return None
        return self._paces[name, event.axis, event.guest].slowdown(value, self._slowdown)

    def _problem(self, name: str, event: Metrics, value: float) -> Problem | None:
        if problem := not_finite(value):  # A model watcher emits a fuller alert for its own statistics.
            return None if event.detail else problem
        series = self._series.get(key := (name, event.axis, event.guest))
        if series is None:
            above = min(_limits_of(name, self._above), default=math.inf)
            below = max(_limits_of(name, self._below), default=-math.inf)
            is_loss = not event.detail and is_a_loss(name, self._losses)
            spikes = Spikes(self._spike) if self._spike and is_loss else None
            series = self._series[key] = _Series(above, below, spikes)
        if not series.below <= value <= series.above:
            limit = short_number(series.above if value > series.above else series.below)
            return Problem(
                "is past its limit", "warning", f"it is {short_number(value)}, and its limit is {limit}"
            )
        return series.spikes.problem(value) if series.spikes else None
