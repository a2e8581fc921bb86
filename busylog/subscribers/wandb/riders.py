"""Chooses which riders go in each of a W&B script's rows.

A rider is a point that didn't come from `wandb.log`, such as a timer's or an evaluator's. The script numbers
W&B's rows, so a rider is added to one of those, and its own step goes in an extra column. That column has one
value in each row, so a row can take only one point of each series. If a series comes faster than the rows,
several of its points are merged into one, so that its curve keeps up with the run.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple

from busylog.subscribers.wandb.growing import joined

_MOST_BEHIND = 4
"""A series may fall this many points behind before any are merged, so a short burst keeps every point."""
_MOST_POINTS = 2000
"""When a series has this many points waiting, they are merged in pairs."""


class Place(NamedTuple):
    """Where an event is in the run: its number among the events that go in rows, and its time."""

    number: int
    wall_time: float


class Point(NamedTuple):
    """A rider. It stands for `weight` merged events, from `first` to `last`."""

    first: Place
    last: Place
    step: int
    value: Any
    weight: int = 1


def _merged(points: Sequence[Point]) -> Point:
    """Gives the mean of numbers, all of a table's rows, or else the newest value, at the newest step."""
    newest, weight = points[-1], sum(point.weight for point in points)
    value = reduce(joined, (point.value for point in points))
    if len(points) > 1 and all(isinstance(point.value, int | float) for point in points):
        value = sum(point.value * point.weight for point in points) / weight
    return Point(points[0].first, newest.last, newest.step, value, weight)


class Room(NamedTuple):
    """The rows that are about to be sent, starting with the one that is being filled."""

    rows: int
    next_begins: float
    """The number of the event that begins the next row. Points that came after it wait for that row."""
    last_ends: int
    """The number of the last event in these rows."""
    is_final: bool
    """Whether these may be the last rows."""


@dataclass
class _Series:
    is_timer: bool
    points: list[Point] = field(default_factory=list)

    def is_due(self, room: Room) -> bool:
        """Whether its oldest point should go in this row: it came in time, or the last rows are too few."""
        is_running_out = room.is_final and len(self.points) >= room.rows
        return self.points[0].first.number < room.next_begins or is_running_out

    def share_of(self, room: Room) -> int:
        """How many points to merge into this row, so that the rest are spread evenly over the other rows."""
        if not room.is_final:
            due = bisect_left(self.points, room.last_ends, key=attrgetter("first.number"))
            return max(ceil((due - _MOST_BEHIND) / room.rows), 1)
        is_stream = self.is_timer or len(self.points) > room.rows + _MOST_BEHIND
        return ceil(len(self.points) / room.rows) if is_stream else 1

    def count_up_to(self, step: int, room: Room) -> int:
        """How many points to merge into a row whose step another series has set. 0 if none is at `step`."""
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
            series.points = [_merged(points[at : at + 2]) for at in range(0, len(points), 2)]

    def oldest(self) -> Place | None:
        heads = (series.points[0].first for column in self._columns.values() for series in column.values())
        return min(heads, default=None)

    def waiting(self) -> Iterator[tuple[str, str, Point]]:
        for column, by_name in self._columns.items():
            for name, series in by_name.items():
                yield from ((column, name, point) for point in series.points)

    def take(self, room: Room) -> Iterator[tuple[str, str, Point]]:
        """Removes the riders of one row, and gives the column, name and point of each.

        In each column, the series that has waited longest sets the step. Others join if they have that step.
        """
        for column, by_name in self._columns.items():
            ready = [series for series in by_name.values() if series.is_due(room)]
            if not ready:
                continue
            lead = min(ready, key=lambda series: series.points[0].first)
            share = lead.share_of(room)
            step = lead.points[share - 1].step
            for name, series in list(by_name.items()):
                if count := share if series is lead else series.count_up_to(step, room):
                    yield column, name, _merged(series.points[:count])
                    del series.points[:count]
                if not series.points:
                    del by_name[name]
