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

from msgspec.structs import replace

from busylog._base.text import duration, matches, short_number
from busylog.errors import SubscriberError
from busylog.events import Alert, AlertLevel, Event, Metrics
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.system import AXIS

_POINTS_BEFORE_SPIKES, _SMOOTHING = 20, 0.05
_BLOCK_POINTS, _SLOW_BLOCKS, _KEPT_BLOCKS, _LEAST_SLOWDOWN_SECONDS = 10, 3, 8, 0.001
Problem = tuple[str, AlertLevel, str]


@dataclass(slots=True)
class _Series:
    above: float
    below: float
    is_loss: bool
    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0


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
        return "has slowed", "warning", f"it takes {short_number(now)} s, after {short_number(usual)} s"


def _limits_of(name: str, limits: Mapping[str, float]) -> list[float]:
    return [limit for pattern, limit in limits.items() if matches(name, [pattern])]


class Watch(Subscriber):
    """Watches a run's metrics, and emits an `Alert` when something looks wrong.

    It always alerts on NaN or infinity in a metric. The arguments set its other checks. Alerts go to the
    console, `log.txt`, W&B and any `Webhook`. Its name in a config is `watch`.

    Args:
        spike: Alerts when a loss rises above its running mean by this many mean deviations, and also by a
            quarter of that mean. The check starts after 20 points. The default is 10, and None turns it off.
        losses: The pattern for the names that are checked for spikes. The default is `*loss*`.
        above: Upper limits by name or pattern, as in `{"grad_norm": 100}`. A value above its limit is an
            alert. By default there are none.
        below: Lower limits, in the same form. A value below its limit is an alert. By default there are none.
        slowdown: Alerts when a timer has taken this many times as long as at its best, and at least 1 ms
            longer, for 30 calls. It goes by medians of ten calls, so one pause is no alert. It must be more
            than 1. The default is 2, and None turns it off.
        silent_minutes: Alerts, with the main thread's stack, when no event has come for this many minutes.
            The default is 30, and None turns it off.
        repeat_minutes: The least time, in minutes, between two alerts of one kind for one name. The default
            is 10.
    """

    catches_up = False

    def __init__(
        self,
        *,
        spike: float | None = 10.0,
        losses: str = "*loss*",
        above: Mapping[str, float] | None = None,
        below: Mapping[str, float] | None = None,
        slowdown: float | None = 2.0,
        silent_minutes: float | None = 30.0,
        repeat_minutes: float = 10.0,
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
        self._spike, self._losses, self._repeat_seconds = spike, losses, repeat_minutes * 60
        self._silent_seconds = silent_minutes * 60 if silent_minutes else math.inf
        self.tick_interval = self._silent_seconds / 10

    def open(self, run: Run) -> None:
        self._run, self._heard_at = run, time.monotonic()
        self._seconds = self._last_time = 0.0
        """`_seconds` is the time that the metrics have spanned. It never falls if the clock is set back."""
        self._series: dict[tuple[str, str, str | None], _Series] = {}
        self._paces: dict[tuple[str, str, str | None], _Pace] = defaultdict(_Pace)
        self._alerted: dict[tuple[str, str], tuple[float, int]] = {}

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
            found: dict[tuple[str, AlertLevel], dict[str, str]] = {}
            for name, value in event.values.items():
                if problem := self._problem(name, event, value) or self._slowed(name, event, value):
                    found.setdefault(problem[:2], {})[name] = problem[2]
            # A NaN spreads to every metric, so names with the same problem share one alert.
            for (kind, level), details in found.items():
                if names := [name for name in details if self._is_due(kind, name, self._seconds)]:
                    source = "" if event.guest is None else f" of {event.guest}"
                    more = f" and {len(names) - 1} more" * (len(names) > 1)
                    text = f"At {event.axis} {event.step:,}{source}, {details[names[0]]}."
                    alert = Alert(f"{names[0]}{more} {kind}", text, level=level)
                    self._alert(kind, names[0], alert, event.axis, event.step)

    def tick(self) -> None:
        silence = time.monotonic() - self._heard_at
        if silence >= self._silent_seconds and self._is_due("silence", "", time.monotonic()):
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            stack = "".join(traceback.format_stack(frame, limit=15)) if frame else ""
            text = f"The main thread is at:\n{stack.rstrip()}"
            alert = Alert(f"No event for {duration(silence)}", text, level="error")
            self._alert("silence", "", alert, AXIS, int(self._seconds))

    def _slowed(self, name: str, event: Metrics, value: float) -> Problem | None:
        # A timer's first value is its duration. The others are rates.
        if event.span is None or not self._slowdown or name != next(iter(event.values)):
            return None
        return self._paces[name, event.axis, event.guest].slowdown(value, self._slowdown)

    def _problem(self, name: str, event: Metrics, value: float) -> Problem | None:
        if not math.isfinite(value):  # A model watcher emits a fuller alert for its own statistics.
            return None if event.detail else ("is not finite", "error", f"it is {value}")
        series = self._series.get(key := (name, event.axis, event.guest))
        if series is None:
            above = min(_limits_of(name, self._above), default=math.inf)
            below = max(_limits_of(name, self._below), default=-math.inf)
            is_loss = bool(self._spike) and not event.detail and matches(name, [self._losses])
            series = self._series[key] = _Series(above, below, is_loss)
        if not series.below <= value <= series.above:
            limit = short_number(series.above if value > series.above else series.below)
            return "is past its limit", "warning", f"it is {short_number(value)}, and its limit is {limit}"
        if not series.is_loss:
            return None
        usual, rise = series.mean, value - series.mean if series.count else 0.0
        # A curve that has been flat has no deviation, so a rise must also be large beside the value itself.
        is_spike = series.count >= _POINTS_BEFORE_SPIKES and rise > max(
            (self._spike or 0) * series.deviation, abs(usual) / 4
        )
        series.count += 1
        weight = max(_SMOOTHING, 1 / series.count)
        series.mean += weight * (value - usual)
        series.deviation += weight * (abs(rise) - series.deviation)
        if not is_spike:
            return None
        return "has spiked", "warning", f"it is {short_number(value)}, after about {short_number(usual)}"

    def _is_due(self, kind: str, name: str, now: float) -> bool:
        last, held_back = self._alerted.get((kind, name), (-math.inf, 0))
        is_due = now - last >= self._repeat_seconds
        self._alerted[kind, name] = (now, held_back) if is_due else (last, held_back + 1)
        return is_due

    def _alert(self, kind: str, name: str, alert: Alert, axis: str, step: int | None) -> None:
        at, held_back = self._alerted[kind, name]
        self._alerted[kind, name] = (at, 0)
        repeats = f" It happened {held_back:,} more times since the last alert." * bool(held_back and name)
        self._run.emit(replace(alert, text=alert.text + repeats, axis=axis, step=step))
