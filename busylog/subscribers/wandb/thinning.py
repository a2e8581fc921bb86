"""Thins a fast stream of metrics, keeping what a chart of it would show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from busylog.events import Event, Metrics
from busylog.subscribers.wandb.rows import Rows, in_rows


@dataclass(slots=True)
class _Kept:
    """The points kept of one name, each as its number in the stream and its event."""

    last: tuple[int, Metrics]
    lowest: tuple[int, Metrics] | None = None
    highest: tuple[int, Metrics] | None = None
    not_finite: tuple[int, Metrics] | None = None
    low: float = math.inf
    high: float = -math.inf


class ThinnedRows(Rows):
    """Of each name in each stretch of `seconds`, logs the extremes, the first NaN or inf, and the last."""

    def __init__(self, *arguments: Any, seconds: float) -> None:
        super().__init__(*arguments)
        self._seconds = seconds
        self._began = math.inf
        self._newest: Event | None = None
        self._dropped = 0
        self._count = self._seen = 0
        self._kept: dict[tuple[str, str], _Kept] = {}

    def log(self, events: Sequence[Any]) -> None:
        super().log(self._add(events))
        if counted := in_rows(events):
            self._sent.events += len(counted)
            self._newest = counted[-1]

    def _count_sent(self, count: int, wall_time: float) -> None:
        """Thinned rows don't match the journal's events. So `log` counts, and `flush` adds the landmarks."""

    def flush(self) -> None:
        super().log(self._release())
        if self._newest:
            self.add_landmark(self._newest.wall_time)
            self._newest = None
        if self._dropped:
            self._sent.thinned += self._dropped
            self._dropped = 0
            self._run.summary["busylog/thinned"] = self._sent.thinned
            self._warn("metrics come fast enough to be thinned, as asked. The journal has them all")

    def _add(self, events: Sequence[Event]) -> list[Event]:
        """Gives what is settled. Other kinds of event are never thinned, and never overtake."""
        settled: list[Event] = []
        for event in events:
            if not isinstance(event, Metrics):
                settled += [*self._release(), event]
                continue
            if not 0 <= event.wall_time - self._began < self._seconds:
                settled += self._release()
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

    def _release(self) -> list[Event]:
        rows: dict[int, Metrics] = {}
        for (axis, name), kept in self._kept.items():
            for number, event in filter(None, (kept.lowest, kept.highest, kept.not_finite, kept.last)):
                row: Any = rows.setdefault(
                    number, Metrics({}, event.step, axis=axis, wall_time=event.wall_time)
                )
                row.values[name] = event.values[name]
        self._dropped += self._seen - sum(len(row.values) for row in rows.values())
        self._kept, self._seen, self._began = {}, 0, math.inf
        return [rows[number] for number in sorted(rows)]
