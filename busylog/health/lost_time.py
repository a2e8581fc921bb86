"""Shares out a run's whole time, over all of its attempts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from busylog.health.signs import Period

PARTS = ("training", "repeated", "stalled", "starting", "down", "unknown")


class Course(NamedTuple):
    """One attempt. Its periods are None if it kept no vital signs."""

    process_began: float
    opened: float
    end: float
    periods: Sequence[Period] | None


def shared_out(attempts: Iterable[Course]) -> dict[str, float]:
    """The seconds of each of `PARTS`, which add up to the time from the first opening to the last end."""
    seconds = dict.fromkeys(PARTS, 0.0)
    reached: dict[str, int] = {}
    now: float | None = None

    def spend(part: str, until: float) -> float:
        nonlocal now
        now = until if now is None else now
        spent = max(until - now, 0)  # Attempts on different machines have different clocks.
        seconds[part] += spent
        now += spent
        return spent

    for attempt in attempts:
        spend("down", attempt.opened if now is None else min(attempt.process_began, attempt.opened))
        if attempt.periods is None:
            spend("unknown", attempt.end)
            continue
        spend("starting", _training_began(attempt.periods[0]) if attempt.periods else attempt.end)
        if attempt.periods:
            spend("training", attempt.periods[0].start)
        for period in attempt.periods:
            spend("stalled", period.start + period.stalled)
            again = spend("training", period.end) * _share_below(period, reached.get(period.axis, -1))
            seconds["training"] -= again
            seconds["repeated"] += again
        if attempt.periods and attempt.end - (last := attempt.periods[-1]).end < max(2 * last.pace, 1):
            spend("training", attempt.end)
        spend("stalled", attempt.end)
        for period in attempt.periods:
            reached[period.axis] = max(period.last_step, reached.get(period.axis, 0))
    return seconds


def _training_began(first: Period) -> float:
    """A job that logs once an epoch has made two of those by the time that its step first changes."""
    is_from_the_start = first.first_step <= first.steps
    return first.start - (first.pace * (first.first_step + 1) if is_from_the_start else 0)


def _share_below(period: Period, step: int) -> float:
    if period.last_step <= period.first_step:
        return 0.0
    return min(max((step - period.first_step) / (period.last_step - period.first_step), 0.0), 1.0)
