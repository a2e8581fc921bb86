"""Points with steps of their own, such as a timer's or an evaluator's, that wait for a W&B script's rows.

A row has one step in each column of steps, and so room for one point of each series. A series that comes
faster than the rows is summed up, so that its curve keeps up with the run.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple

_MOST_BEHIND = 4
"""So many points may wait for later rows, so that a short burst is not summed up."""
_MOST_POINTS = 2000


class Place(NamedTuple):
    """Identifies an event, by how many of the run's events in rows came before it, and by its time."""

    number: int
    wall_time: float


class Point(NamedTuple):
    first: Place
    last: Place
    step: int
    value: Any
    weight: int = 1


def _summed_up(points: Sequence[Point]) -> Point:
    """Gives the mean of numbers, or else the newest value, at the newest step."""
    newest, weight = points[-1], sum(point.weight for point in points)
    value = newest.value
    if len(points) > 1 and all(isinstance(point.value, int | float) for point in points):
        value = sum(point.value * point.weight for point in points) / weight
    return Point(points[0].first, newest.last, newest.step, value, weight)


class Room(NamedTuple):
    """What is known of the rows from the one that is being filled, to the last that is ready."""

    rows: int
    next_begins: float
    """The number of the first event of a later row. A point from after that would rather wait."""
    last_ends: int
    """The number of the last event in these rows."""
    is_final: bool
    """Whether these may be the last rows."""


@dataclass
class _Series:
    is_timer: bool
    points: list[Point] = field(default_factory=list)

    def wants(self, room: Room) -> bool:
        is_running_out = room.is_final and len(self.points) >= room.rows
        return self.points[0].first.number < room.next_begins or is_running_out

    def share_of(self, room: Room) -> int:
        """How many points have to go in this row."""
        if not room.is_final:
            due = bisect_left(self.points, room.last_ends, key=attrgetter("first.number"))
            return max(ceil((due - _MOST_BEHIND) / room.rows), 1)
        is_stream = self.is_timer or len(self.points) > room.rows + _MOST_BEHIND
        return ceil(len(self.points) / room.rows) if is_stream else 1

    def count_up_to(self, step: int, room: Room) -> int:
        """How many points it can give to a row that is at `step`, which may be none."""
        near = self.points[: self.share_of(room) + (_MOST_BEHIND if self.is_timer else 0)]
        return next((count for count, point in enumerate(near, 1) if point.step == step), 0)


class Riders:
    def __init__(self) -> None:
        self._columns: dict[str, dict[str, _Series]] = {}
        """The series that have points waiting, by the column of their steps and then by name."""

    def __bool__(self) -> bool:
        return any(self._columns.values())

    def add(self, column: str, name: str, point: Point, *, is_timer: bool) -> None:
        series = self._columns.setdefault(column, {}).setdefault(name, _Series(is_timer))
        series.points.append(point)
        if len(points := series.points) >= _MOST_POINTS:
            series.points = [_summed_up(points[at : at + 2]) for at in range(0, len(points), 2)]

    def oldest(self) -> Place | None:
        heads = (series.points[0].first for column in self._columns.values() for series in column.values())
        return min(heads, default=None)

    def waiting(self) -> Iterator[tuple[str, str, Point]]:
        for column, by_name in self._columns.items():
            for name, series in by_name.items():
                yield from ((column, name, point) for point in series.points)

    def take(self, room: Room) -> Iterator[tuple[str, str, Point]]:
        """Gives the column, name and point of each rider of one row. Who has waited longest sets the step."""
        for column, by_name in self._columns.items():
            ready = [series for series in by_name.values() if series.wants(room)]
            if not ready:
                continue
            lead = min(ready, key=lambda series: series.points[0].first)
            share = lead.share_of(room)
            step = lead.points[share - 1].step
            for name, series in list(by_name.items()):
                if count := share if series is lead else series.count_up_to(step, room):
                    yield column, name, _summed_up(series.points[:count])
                    del series.points[:count]
                if not series.points:
                    del by_name[name]
