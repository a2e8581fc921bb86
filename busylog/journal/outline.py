"""What is known of a journal without reading its events again: notes, hparams, and where steps lie."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from busylog.journal import format
from busylog.journal.courses import Courses
from busylog.journal.format import DECLARATION, EVENTS, NOTE, STRETCH, STRETCH_BYTES, Frame
from busylog.journal.layouts import Layout
from busylog.journal.reader import scan
from busylog.journal.records import Data, Note, Opened, Record, Rewound, Subscribed, by_layout, has_results

_ALERTS_AT_EACH_END, _MOST_THINGS = 10, 100
N = TypeVar("N", bound=Note)
OnRows = Callable[[int, list[Any], dict[Layout, Sequence[int]]], None]
"""Is called with a batch's first position, its records, and the indices of each layout's rows."""


Thing = tuple[str, str, str]
"""A kind of event, a counter and a name. Either of the last two may be empty."""
Tallies = dict[Thing, tuple[int, int, int]]
"""How many there are of each, and their lowest and highest step."""


class _Name(msgspec.Struct):
    name: Any = ""


_decode_name = msgspec.msgpack.Decoder(_Name).decode


def thing_of(record: Data) -> Thing:
    with suppress(*format.UNREADABLE):
        if record.axis is not None and isinstance(name := _decode_name(record.fields).name, str):
            return record.kind, record.axis, name
    return record.kind, "", ""


def add_tally(tallies: Tallies, thing: Thing, count: int, first: int, last: int) -> None:
    before, low, high = tallies.get(thing, (0, first, last))
    tallies[thing] = (before + count, min(low, first), max(high, last))


class Stretch(msgspec.Struct, array_like=True):
    """A place where reading can begin."""

    position: int
    offset: int
    steps: dict[str, int] = {}
    """The highest step on each axis in this stretch."""
    has_gap: bool = False
    """Whether events were lost from this stretch. They may have had any step."""
    things: Tallies | None = {}
    """The events other than metrics. None if they have too many names."""


class Outline(msgspec.Struct):
    notes: list[tuple[int, Note]] = []
    """Each note with its position."""
    end: int = 0
    """The position after the last event."""
    size: int = 0
    """The offset after the last whole frame."""
    stretches: list[Stretch] = msgspec.field(default_factory=lambda: [Stretch(0, 0)])
    hparams: list[tuple[int, Data]] = []
    alerts: list[Data] = []
    """The first few alerts and the last few. Rewinds never drop an alert."""
    alert_count: int = 0
    unchanged_before: dict[int, int] = {}
    """Maps each rewind's position to the position before which that rewind changed nothing."""
    guests: dict[str, tuple[int, int]] = {}
    """How far the owner has copied each guest's journal, by the guest's id."""
    has_guests: bool = False
    damage: list[tuple[int, int]] = []
    split_id: str | None = None
    """The present run's id, if it has replaced another in its folder."""
    courses: Courses = msgspec.field(default_factory=Courses)

    def all(self, kind: type[N]) -> list[tuple[int, N]]:
        return [(position, note) for position, note in self.notes if isinstance(note, kind)]

    def add_note(self, position: int, note: Note) -> None:
        self.notes.append((position, note))
        if isinstance(note, Rewound) and note.run_id:
            self.split_id = note.run_id

    def subscribers(self) -> dict[str, Subscribed]:
        """The last note for each name."""
        return {note.name: note for _, note in self.all(Subscribed)}

    @property
    def run_id(self) -> str | None:
        return self.split_id or next(
            (note.run_id for _, note in self.notes if isinstance(note, Opened)), None
        )

    def offset_before(self, position: int) -> int:
        return self.stretches[
            bisect_right(self.stretches, position, key=lambda each: each.position) - 1
        ].offset

    def position_of_last(self, size: int) -> int:
        """Returns the position of the last stretch with `size` bytes or more from it to the end, or 0."""
        return next(
            (each.position for each in reversed(self.stretches) if each.offset <= self.size - size), 0
        )

    def extend(self, start: int, stop: int, frame: Frame) -> None:
        """Updates only the end, the size and the stretches, which is all that `JournalWriter` needs."""
        if frame.kind == STRETCH:
            self._add_stretch(frame.first, start)
        self.end, self.size = max(self.end, frame.end), stop

    def _add_stretch(self, position: int, offset: int) -> None:
        if offset - (last := self.stretches[-1]).offset >= STRETCH_BYTES and position >= last.position:
            self.stretches.append(Stretch(position, offset))

    def catch_up(self, path: Path, on_rows: OnRows | None = None) -> None:
        """Reads the frames after `size`, and passes their events to `on_rows`, even rewound ones."""
        if path.stat().st_size == self.size:
            return
        known, batch_ends_at = self.size, 0
        batch: list[Record] = []
        self.damage = [span for span in self.damage if span[0] < known]

        def on_damage(start: int, stop: int) -> None:
            self.damage += [(start, stop)] * (start >= known)

        for start, stop, frame in scan(path, self.stretches[-1].offset, on_damage):
            if start < known:
                continue
            if frame.kind == DECLARATION and frame.first == self.end:  # No reason to end the batch.
                self.extend(start, stop, frame)
                continue
            records = format.records_of(frame) if frame.kind == EVENTS else None
            if records is None or frame.first != self.end or start >= batch_ends_at:
                self._take_events(batch, on_rows)
                batch, batch_ends_at = [], start + STRETCH_BYTES * (4 if frame.layouts else 1)
                self.stretches[-1].has_gap |= frame.first > self.end
                if not frame.layouts:  # With nothing declared, as in format 1, reading can begin here.
                    self._add_stretch(frame.first, start)
            self.extend(start, stop, frame)
            if records is not None:
                batch += records
                if taken := frame.taken:
                    self.guests, self.has_guests = self.guests | taken.cursors, True
                    for id in taken.gone:
                        self.guests.pop(id, None)
            elif frame.kind == EVENTS or (frame.kind == NOTE and not self._take_note(frame)):
                self.stretches[-1].has_gap = True
                on_damage(start, stop)
        self._take_events(batch, on_rows)

    def _take_events(self, records: list[Any], on_rows: OnRows | None) -> None:
        """Notes the steps, hparams and alerts in `records`, which are the events just before `self.end`."""
        first, places, steps = self.end - len(records), by_layout(records), self.stretches[-1].steps
        for layout, found in places.items():
            steps[layout.counter] = max(steps.get(layout.counter, 0), *[records[at].step for at in found])
        for position, record in enumerate(records, first) if Data in map(type, records) else ():
            if type(record) is Data and (things := self.stretches[-1].things) is not None:
                add_tally(things, thing_of(record), 1, record.step or 0, record.step or 0)
                self.stretches[-1].things = things if len(things) <= _MOST_THINGS else None
            if type(record) is Data and record.axis is not None:
                steps[record.axis] = max(record.step or 0, steps.get(record.axis, 0))
            elif record.traits.is_setting:
                record.fields = record.fields.copy()  # Without a copy, it would keep the whole frame alive.
                self.hparams.append((position, record))
            elif record.traits.is_alarm:
                record.fields, self.alert_count = record.fields.copy(), self.alert_count + 1
                self.alerts.append(record)
                del self.alerts[_ALERTS_AT_EACH_END:-_ALERTS_AT_EACH_END]
        self.courses.add(first, records, places, self.has_guests)
        if on_rows and records:
            on_rows(first, records, places)

    def _take_note(self, frame: Frame) -> bool:
        try:
            note = format.decode_note(frame.payload)
        except format.UNREADABLE:
            return False
        self.add_note(frame.first, note)
        if isinstance(note, Rewound):
            self.unchanged_before[frame.first] = min([frame.first, *self._changed_by(note)])
            if note.is_fresh:
                began = max((opened.time for _, opened in self.all(Opened)[-1:]), default=0)
                self.alerts = [alert for alert in self.alerts if alert.time >= began]
                self.alert_count = len(self.alerts)
        self.courses.note(note)
        return True

    def _changed_by(self, rewind: Rewound) -> list[int]:
        if rewind.is_fresh:
            return [0]
        results = [at for at, record in self.hparams if has_results(record)] if rewind.run_id else []
        if rewind.to is not None:  # Going back to a checkpoint also undoes the rewinds since.
            undone = [first for at, first in self.unchanged_before.items() if at >= rewind.to]
            return [rewind.to, *undone, *results]
        return results + [
            stretch.position
            for stretch in self.stretches
            if stretch.has_gap or any(stretch.steps.get(each, -1) >= rewind.step for each in rewind.counters)
        ]
