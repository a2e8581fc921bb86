"""All that a run has besides metrics, such as texts, tables and pictures. The index says where each lies."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from busylog.journal.format import FILE_NAME, MEDIA_FOLDER
from busylog.journal.history import Cuts, kept_in_place
from busylog.journal.layouts import shown_axis
from busylog.journal.outline import Outline, Tallies, Thing, add_tally, thing_of
from busylog.journal.reader import OnDamage
from busylog.journal.records import Data, Record, Rewound
from busylog.reading.restore import is_whole, to_event

ALBUM = "/pictures"
"""After a table's name, that of its pictures."""
_FOR_ONE_BACKEND = ("BoardRecord",)


class Logged(NamedTuple):
    """One name's events of one kind, on one axis."""

    name: str
    kind: str
    axis: str
    times: int
    first: int
    last: int


class _Part(NamedTuple):
    start: int
    stop: int
    tallies: Tallies


class Things:
    def __init__(self, run_dir: Path, outline: Outline, untaken: list[Record], on_damage: OnDamage) -> None:
        self._run_dir, self._outline, self._untaken, self._on_damage = run_dir, outline, untaken, on_damage
        cuts = Cuts(outline.all(Rewound))
        stops = [*(each.position for each in outline.stretches[1:]), outline.end]
        self._parts = [_Part(outline.end, outline.end, {})]
        """Where there are any such events. The last stands for those that still lie in guests' journals."""
        self._count(self._parts[0])
        for stretch, stop in zip(outline.stretches, stops, strict=True):
            if stretch.things != {} and stop > max(cuts.beginning, stretch.position):
                is_known = stretch.things is not None and cuts.spare(stretch.position, stop, stretch.steps)
                part = _Part(stretch.position, stop, stretch.things if stretch.things and is_known else {})
                self._parts.insert(-1, part if is_known else self._count(part))

    def _records(self, part: _Part) -> Iterator[Data]:
        batches: Any = [(0, self._untaken)]
        if part.start < part.stop:
            path = self._run_dir / FILE_NAME
            batches = kept_in_place(
                path, self._outline, part.start, on_damage=self._on_damage, until=part.stop
            )
        return (each for _, records in batches for each in records if type(each) is Data)

    def _count(self, part: _Part) -> _Part:
        for record in self._records(part):
            add_tally(part.tallies, thing_of(record), 1, record.step or 0, record.step or 0)
        return part

    def _tallies(self) -> Tallies:
        found: Tallies = {}
        for part in self._parts:
            for thing, tally in part.tallies.items():
                add_tally(found, _as_shown(thing), *tally)
        return found

    def named(self) -> list[Logged]:
        """In the order in which they first came."""
        return [
            Logged(name, kind, axis, *tally)
            for (kind, axis, name), tally in self._tallies().items()
            if name and kind not in _FOR_ONE_BACKEND
        ]

    def unnamed(self) -> dict[str, int]:
        """How many there are of each kind that has no name, such as log lines."""
        found: dict[str, int] = {}
        for (kind, _, name), (count, _, _) in self._tallies().items():
            if not name:
                found[kind] = found.get(kind, 0) + count
        return found

    def _parts_with(self, logged: Logged, step: int | None) -> list[_Part]:
        wanted = (logged.kind, logged.axis, logged.name)
        return [
            part
            for part in self._parts
            if any(
                _as_shown(thing) == wanted and (step is None or first <= step <= last)
                for thing, (_, first, last) in part.tallies.items()
            )
        ]

    def _of(self, logged: Logged, parts: list[_Part], is_wanted: Callable[[Data], bool]) -> Iterator[Data]:
        wanted = (logged.kind, logged.axis, logged.name)
        records = (each for part in parts for each in self._records(part) if each.kind == logged.kind)
        return (each for each in records if is_wanted(each) and _as_shown(thing_of(each)) == wanted)

    def _events(self, records: Iterator[Data]) -> Iterator[Any]:
        events = (to_event(each, self._run_dir / MEDIA_FOLDER, is_for_reader=True) for each in records)
        return (each for each in events if each is not None and is_whole(each))

    def events(self, logged: Logged, step: int | None = None) -> Iterator[Any]:
        parts = self._parts_with(logged, step)
        events = self._events(self._of(logged, parts, lambda record: step in (None, record.step)))
        album = logged._replace(name=logged.name + ALBUM, kind="Image")
        if logged.kind != "Table" or not self._parts_with(album, step):
            return events
        return (_with_pictures(each, self.events(album, each.step)) for each in events)

    def some_steps(self, logged: Logged, most: int) -> list[int]:
        """Spread evenly, with the first and the last. Most of a long run is not read for this."""
        parts = evenly(self._parts_with(logged, None), most)
        steps = {each.step or 0 for each in self._of(logged, parts, lambda record: True)}
        return evenly(sorted({logged.first, logged.last, *steps}), most)

    def steps_around(self, logged: Logged, step: int) -> list[int]:
        """The nearest step below, and the nearest above."""
        parts = self._parts_with(logged, step)
        steps = {each.step or 0 for each in self._of(logged, parts, lambda record: True)}
        for tallies in (part.tallies for part in self._parts):
            ends = (tally[1:] for thing, tally in tallies.items() if thing[::2] == (logged.kind, logged.name))
            steps.update(*ends)
        return [
            *sorted(each for each in steps if each < step)[-1:],
            *sorted(each for each in steps if each > step)[:1],
        ]

    def newest(self, kind: str, parts: int) -> list[Any]:
        """The events of a kind that has no name, from the last few parts of the journal that have any."""
        found = [part for part in self._parts if (kind, "", "") in part.tallies][-parts:]
        return list(self._events(each for part in found for each in self._records(part) if each.kind == kind))


def _with_pictures(table: Any, albums: Iterator[Any]) -> Any:
    """Puts a picture's path in place of its name. The drop-in logs a table's pictures just before it."""
    earlier = [each for each in albums if each.wall_time <= table.wall_time]
    paths = {f"{each.name}/{at}": path for each in earlier[-1:] for at, path in enumerate(each.data)}
    table.data = [
        [paths.get(cell, cell) if type(cell) is str else cell for cell in row] for row in table.data
    ]
    return table


def _as_shown(thing: Thing) -> Thing:
    return thing[0], shown_axis(thing[1]), thing[2]


def evenly(items: list[Any], most: int) -> list[Any]:
    if len(items) <= most:
        return items
    return [items[round((len(items) - 1) * (1 - at / max(most - 1, 1)))] for at in reversed(range(most))]
