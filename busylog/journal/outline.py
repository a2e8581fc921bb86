"""What is known of a journal without reading its events again: notes, hparams, and where steps lie."""

from bisect import bisect_right
from pathlib import Path
from typing import TypeVar

import msgspec

from busylog.journal import format
from busylog.journal.format import EVENTS, NOTE, STRETCH, STRETCH_BYTES, Frame
from busylog.journal.reader import scan
from busylog.journal.records import Data, Note, Rewound, Row

N = TypeVar("N", bound=Note)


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
    unchanged_before: dict[int, int] = {}
    """By the position of each rewind: it neither dropped nor brought back anything before this."""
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

    def catch_up(self, path: Path) -> None:
        """Takes in the frames after `size`."""
        known = self.size
        self.damage = [span for span in self.damage if span[0] < known]

        def on_damage(start: int, stop: int) -> None:
            self.damage += [(start, stop)] * (start >= known)

        for start, stop, frame in scan(path, self.stretches[-1].offset, on_damage):
            if start < known:
                continue
            if frame.first > self.end:
                self.stretches[-1].has_gap = True
            if not frame.layouts:  # Format 1 marks no stretches, and needs none.
                self._add_stretch(frame.first, start)
            self.extend(start, stop, frame)
            if frame.kind <= NOTE and not (self._take_events if frame.kind == EVENTS else self._take_note)(
                frame
            ):
                self.stretches[-1].has_gap = True
                on_damage(start, stop)

    def _take_events(self, frame: Frame) -> bool:
        records, steps = format.records_of(frame), self.stretches[-1].steps
        for position, record in enumerate(records or (), frame.first):
            if type(record) is Row:
                if record.step > steps.get(axis := record.layout.axis, -1):
                    steps[axis] = record.step
            elif record.axis is not None:
                steps[record.axis] = max(record.step or 0, steps.get(record.axis, 0))
            elif isinstance(record, Data) and record.kind == "HParams":
                record.fields = record.fields.copy()  # Else it keeps the whole frame alive.
                self.hparams.append((position, record))
        return records is not None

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
