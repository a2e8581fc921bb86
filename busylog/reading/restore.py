"""Turns stored records back into events."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import msgspec

from busylog.capture.kinds import custom
from busylog.capture.kinds.base import KINDS, Named, kind_of
from busylog.events import Event, Metrics, Rewind
from busylog.journal import format
from busylog.journal.format import UNREADABLE, Frame
from busylog.journal.layouts import shown_axis
from busylog.journal.records import Data, Record, Rewound, Row


def _data_event(record: Data, media: Path, is_for_reader: bool) -> Event:
    if (kind := KINDS.get(record.kind)) is None or kind.fields is None:
        return custom.restored(record)
    stored = msgspec.msgpack.decode(record.fields, type=kind.fields)
    file = media / PurePath(record.file or "").name  # Never outside `media`.
    fields = stored.read_back(file) if is_for_reader else stored.restored(file)
    if issubclass(kind.event, Named):
        fields |= {"step": record.step or 0, "axis": shown_axis(record.axis or "step")}
    return kind.event(**fields, wall_time=record.time, rank=record.rank, guest=record.guest)


def as_metrics(events: Sequence[Any]) -> list[Any]:
    return [_as_metrics(event) if type(event) is Row else event for event in events]


def _as_metrics(row: Row) -> Metrics:
    event = Metrics(row.values, row.step, axis=row.layout.axis, wall_time=row.time, guest=row.guest)
    if row.span or row.reduced or row.rank or row.detail:
        event.detail = row.detail
        event.span, event.note, event.partial, event.rank = row.span, row.note, row.partial, row.rank
    return event


def to_event(record: Record | Rewound, media: Path, *, is_for_reader: bool = False) -> Event | None:
    """None stands for a record that can't be read."""
    if isinstance(record, Row):
        return _as_metrics(record)
    if isinstance(record, Rewound):
        return Rewind(
            record.step,
            axis=shown_axis(record.axis),
            after=record.after,
            is_inferred=record.is_inferred,
            is_fresh=record.is_fresh,
            wall_time=record.time,
        )
    try:
        return _data_event(record, media, is_for_reader)
    except UNREADABLE:
        return None


def is_whole(event: Any) -> bool:
    """A file is missing if it could not be encoded, or if the job was killed first."""
    if type(event) is Row or (fields := kind_of(type(event)).fields) is None or not fields.has_files:
        return True
    paths = event.data if isinstance(event.data, list) else [event.data]
    return all(path.is_file() for path in paths if path)


def show_script_rows(record: Record | Rewound, event: object) -> None:
    """Gives an event the axis that it was emitted on, for whoever tells a W&B script's rows from steps."""
    if isinstance(event, Named | Metrics) and not isinstance(record, Rewound) and record.counter:
        event.axis, event.script_row = record.counter, record.script_row


def records_in(frame: Frame) -> list[Record] | list[Rewound] | None:
    """The record at each of the frame's positions, or None if the frame can't be read."""
    if frame.kind != format.NOTE:
        return format.records_of(frame) if frame.kind == format.EVENTS else []
    try:
        note = format.decode_note(frame.payload)
    except UNREADABLE:
        return None
    return [note] if isinstance(note, Rewound) and frame.end == frame.first + 1 else []
