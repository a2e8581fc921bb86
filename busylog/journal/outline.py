"""What is known of a journal without reading its events again: notes, hparams, and where steps lie."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from busylog.journal import format
from busylog.journal.format import EVENTS, NOTE, STRETCH, STRETCH_BYTES, Frame
from busylog.journal.layouts import Layout
from busylog.journal.reader import scan
from busylog.journal.records import Data, Note, Record, Rewound, by_layout

_ALERTS_AT_EACH_END = 10
N = TypeVar("N", bound=Note)
OnRows = Callable[[int, list[Any], dict[Layout, Sequence[int]]], None]
"""Takes a first position, the records from there, and where among them each layout's rows are."""


class Stretch(msgspec.Struct, array_like=True):
    """A place where reading can begin."""

    position: int
    offset: int
    steps: dict[str, int] = {}
    """The highest on each axis, up to the next such place."""
    has_gap: bool = False
    """Events are missing from it, and they may have had any step."""


class Outline(msgspec.Struct):
    notes: list[tuple[int, Note]] = []
    """Each with its position."""
    end: int = 0
    """The position after the last event."""
    size: int = 0
    """The offset after the last whole frame."""
    stretches: list[Stretch] = msgspec.field(default_factory=lambda: [Stretch(0, 0)])
    hparams: list[tuple[int, Data]] = []
    alerts: list[Data] = []
    """The first few and the last few. No rewind drops one."""
    alert_count: int = 0
    unchanged_before: dict[int, int] = {}
    """By the position of each rewind: it neither dropped nor brought back anything before this."""
    guests: dict[str, tuple[int, int]] = {}
    """By id, how far each guest's journal has been taken."""
    has_guests: bool = False
    damage: list[tuple[int, int]] = []

    def all(self, kind: type[N]) -> list[tuple[int, N]]:
        return [(position, note) for position, note in self.notes if isinstance(note, kind)]

    def offset_before(self, position: int) -> int:
        return self.stretches[
            bisect_right(self.stretches, position, key=lambda each: each.position) - 1
        ].offset

    def position_of_last(self, size: int) -> int:
        """From there on, the journal has at least this many bytes, if it has so many at all."""
        return next(
            (each.position for each in reversed(self.stretches) if each.offset <= self.size - size), 0
        )

    def extend(self, start: int, stop: int, frame: Frame) -> None:
        """All that a writer needs to keep up to date."""
        if frame.kind == STRETCH:
            self._add_stretch(frame.first, start)
        self.end, self.size = max(self.end, frame.end), stop

    def _add_stretch(self, position: int, offset: int) -> None:
        if offset - (last := self.stretches[-1]).offset >= STRETCH_BYTES and position >= last.position:
            self.stretches.append(Stretch(position, offset))

    def catch_up(self, path: Path, on_rows: OnRows | None = None) -> None:
        """Takes in the frames after `size`. `on_rows` is shown their events too, whether rewound or not."""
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
        """They end at `end`."""
        first, places, steps = self.end - len(records), by_layout(records), self.stretches[-1].steps
        for layout, found in places.items():
            steps[layout.axis] = max(steps.get(layout.axis, 0), *[records[at].step for at in found])
        for position, record in enumerate(records, first) if Data in map(type, records) else ():
            if type(record) is Data and record.axis is not None:
                steps[record.axis] = max(record.step or 0, steps.get(record.axis, 0))
            elif type(record) is Data and record.kind == "HParams":
                record.fields = record.fields.copy()  # Else it keeps the whole frame alive.
                self.hparams.append((position, record))
            elif type(record) is Data and record.kind == "Alert":
                record.fields, self.alert_count = record.fields.copy(), self.alert_count + 1
                self.alerts.append(record)
                del self.alerts[_ALERTS_AT_EACH_END:-_ALERTS_AT_EACH_END]
        if on_rows:
            on_rows(first, records, places)

    def _take_note(self, frame: Frame) -> bool:
        try:
            note = format.decode_note(frame.payload)
        except format.UNREADABLE:
            return False
        self.notes.append((frame.first, note))
        if isinstance(note, Rewound):
            self.unchanged_before[frame.first] = min([frame.first, *self._changed_by(note)])
        return True

    def _changed_by(self, rewind: Rewound) -> list[int]:
        if rewind.to is not None:  # It also undoes the rewinds since.
            return [rewind.to, *(first for at, first in self.unchanged_before.items() if at >= rewind.to)]
        stretches, axis = self.stretches, rewind.axis
        return [
            each.position for each in stretches if each.has_gap or each.steps.get(axis, -1) >= rewind.step
        ]
