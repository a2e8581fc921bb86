"""Tells a spike in a loss from the noise of a healthy run, and a new problem from a repeat."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from busylog._base.text import matches, short_number
from busylog.events import Alert, AlertLevel

LOSSES, DEVIATIONS, REPEAT_MINUTES = "*loss*", 10.0, 10.0
_NO_LOSSES = ("scale", "scaler", "weight", "weights", "coef", "coeff", "coefficient")
_POINTS_BEFORE_SPIKES, _SMOOTHING, _LAG = 20, 0.05, 2
_FEWEST_POINTS, _VAST = 5, 1000
_TIMES_THE_LARGEST_RISE, _FADING = 3.0, 0.999
_MUCH_WORSE = 10


class Problem(NamedTuple):
    kind: str
    level: AlertLevel
    text: str
    size: float = 0.0


def not_finite(value: float) -> Problem | None:
    return None if math.isfinite(value) else Problem("is not finite", "error", f"it is {value}")


def is_a_loss(name: str, pattern: str = LOSSES) -> bool:
    """A `GradScaler`'s `loss_scale`, for one, doubles when all is well."""
    if pattern != LOSSES:
        return matches(name, [pattern])
    return "loss" in (name := name.casefold()) and not name.endswith(_NO_LOSSES)


class Spikes:
    def __init__(self, deviations: float = DEVIATIONS) -> None:
        self._deviations = deviations
        self._first: list[float] = []
        self._usual = self._deviation = 0.0
        self._largest_rise = 0.0
        """It fades slowly. Losses in RL or of small batches leap now and then, far beyond their deviation."""
        self._recent: deque[float] = deque()
        """Rises that don't count as noise yet, or a steep climb would keep lifting its own limit."""

    def problem(self, value: float) -> Problem | None:
        """Takes the curve's next value."""
        if len(self._first) < _POINTS_BEFORE_SPIKES:
            return self._warm_up(value)
        usual, rise = self._usual, value - self._usual
        # A curve that has been flat has no deviation, so a rise must also be large beside the value itself.
        limit = max(
            self._deviations * self._deviation, _TIMES_THE_LARGEST_RISE * self._largest_rise, abs(usual) / 4
        )
        is_spike = rise > limit > 0
        self._recent.append(limit if is_spike else rise)  # One great spike must not hide the next.
        self._usual += _SMOOTHING * self._recent[-1]
        if len(self._recent) > _LAG:
            earlier = self._recent.popleft()
            self._deviation += _SMOOTHING * (abs(earlier) - self._deviation)
            self._largest_rise = max(self._largest_rise * _FADING, earlier)
        return _spike(value, usual) if is_spike else None

    def _warm_up(self, value: float) -> Problem | None:
        """A job that has just resumed can spike too. Medians keep an early blip from counting as noise."""
        first = self._first
        is_vast = len(first) >= _FEWEST_POINTS and value > _VAST * max(map(abs, first)) > 0
        first.append(value)
        if len(first) == _POINTS_BEFORE_SPIKES:
            rises = [after - before for before, after in pairwise(first)]
            self._usual, self._deviation = median(first[-5:]), median(map(abs, rises))
            self._largest_rise = max(sorted(rises)[-2], 0)
        return _spike(value, first[-2]) if is_vast else None


def _spike(value: float, usual: float) -> Problem:
    text = f"it is {short_number(value)}, after about {short_number(usual)}"
    return Problem("has spiked", "warning", text, value - usual)


class Repeats:
    """Holds back an alert that comes too soon after one like it, unless it is much worse."""

    def __init__(self, minutes: float = REPEAT_MINUTES) -> None:
        self._seconds = minutes * 60
        self._last: dict[tuple[str, str], tuple[float, float]] = {}
        self._held: dict[tuple[str, str], int] = {}

    def is_due(self, kind: str, name: str, now: float, size: float = 0.0) -> bool:
        when, last_size = self._last.get((kind, name), (-math.inf, 0.0))
        if is_due := now - when >= self._seconds or size > _MUCH_WORSE * last_size:
            self._last[kind, name] = (now, size)
        else:
            self._held[kind, name] = self._held.get((kind, name), 0) + 1
        return is_due

    def alerts(
        self, found: dict[str, Problem], now: float, axis: str, step: int | None, guest: str | None = None
    ) -> Iterator[Alert]:
        """Takes one row's problems, by name. A NaN spreads to every metric, so like ones share an alert."""
        by_kind: dict[str, list[str]] = {}
        for name, problem in found.items():
            if self.is_due(problem.kind, name, now, problem.size):
                by_kind.setdefault(problem.kind, []).append(name)
        for kind, (name, *others) in by_kind.items():
            more = f" and {len(others)} more" if others else ""
            text = f"At {axis} {step:,}{'' if guest is None else f' of {guest}'}, {found[name].text}."
            if count := self._held.pop((kind, name), 0):
                text += f" It happened {count:,} more times since the last alert."
            yield Alert(f"{name}{more} {kind}", text, level=found[name].level, axis=axis, step=step)
