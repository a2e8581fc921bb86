"""Thins a fast stream of metrics, keeping what a chart of it would show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from busylog.events import Event, Metrics


@dataclass(slots=True)
class _Kept:
    """The points kept of one name, each as its number in the stream and its event."""

    last: tuple[int, Metrics]
    lowest: tuple[int, Metrics] | None = None
    highest: tuple[int, Metrics] | None = None
    not_finite: tuple[int, Metrics] | None = None
    low: float = math.inf
    high: float = -math.inf


class Thinner:
    """Of each name in each stretch of `seconds`, keeps the extremes, the first NaN or inf, and the last."""

    def __init__(self, seconds: float) -> None:
        self.dropped = 0
        self._seconds, self._began = seconds, math.inf
        self._count = self._seen = 0
        self._kept: dict[tuple[str, str], _Kept] = {}

    def add(self, events: Sequence[Event]) -> list[Event]:
        """Gives what is settled. Other kinds of event are never thinned, and never overtake."""
        settled: list[Event] = []
        for event in events:
            if not isinstance(event, Metrics):
                settled += [*self.release(), event]
                continue
            if not 0 <= event.wall_time - self._began < self._seconds:
                settled += self.release()
                self._began = event.wall_time
            self._count += 1
            self._seen += len(event.values)
            point = (self._count, event)
            for name, value in event.values.items():
                kept = self._kept.get((event.axis, name))
                if kept is None:
                    kept = self._kept[event.axis, name] = _Kept(point)
                kept.last = point
                if not math.isfinite(value):
                    kept.not_finite = kept.not_finite or point
                    continue
                if value < kept.low:
                    kept.lowest, kept.low = point, value
                if value > kept.high:
                    kept.highest, kept.high = point, value
        return settled

    def release(self) -> list[Event]:
        rows: dict[int, Metrics] = {}
        for (axis, name), kept in self._kept.items():
            for number, event in filter(None, (kept.lowest, kept.highest, kept.not_finite, kept.last)):
                row: Any = rows.setdefault(
                    number, Metrics({}, event.step, axis=axis, wall_time=event.wall_time)
                )
                row.values[name] = event.values[name]
        self.dropped += self._seen - sum(len(row.values) for row in rows.values())
        self._kept, self._seen, self._began = {}, 0, math.inf
        return [rows[number] for number in sorted(rows)]
