"""Turns stored records back into events."""

from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

import msgspec

from busylog.capture.kinds import custom
from busylog.capture.kinds.base import KINDS, Named, kind_of
from busylog.events import Event, Metrics, Rewind
from busylog.journal import format
from busylog.journal.format import UNREADABLE, Frame
from busylog.journal.records import Data, Record, Rewound, Scalars


def _data_event(record: Data, media: Path) -> Event:
    if (kind := KINDS.get(record.kind)) is None or kind.fields is None:
        return custom.restored(record)
    stored = msgspec.msgpack.decode(record.fields, type=kind.fields)
    fields = stored.restored(media / PurePath(record.file or "").name)  # A stranger's can't point elsewhere.
    if issubclass(kind.event, Named):
        fields |= {"step": record.step or 0, "axis": record.axis or "step"}
    return kind.event(**fields, wall_time=record.time, rank=record.rank)


def to_metrics(records: Iterable[Any]) -> list[Metrics]:
    return [
        Metrics(
            r.values,
            r.step,
            axis=r.axis,
            span=r.span,
            note=r.note,
            partial=r.partial,
            wall_time=r.time,
            rank=r.rank,
        )
        if r.span or r.reduced or r.rank
        else Metrics(r.values, r.step, axis=r.axis, wall_time=r.time)
        for r in records
    ]


def to_event(record: Record | Rewound, media: Path) -> Event | None:
    """None stands for a record that can't be read."""
    if isinstance(record, Scalars):
        return to_metrics([record])[0]
    if isinstance(record, Rewound):
        return Rewind(record.step, axis=record.axis, after=record.after, wall_time=record.time)
    try:
        return _data_event(record, media)
    except UNREADABLE:
        return None


def is_whole(event: Any) -> bool:
    """A file is missing if it could not be encoded, or if the job was killed first."""
    if (fields := kind_of(type(event)).fields) is None or not fields.has_files:
        return True
    return all(path.is_file() for path in (event.data if isinstance(event.data, list) else [event.data]))


def records_in(frame: Frame) -> list[Record] | list[Rewound] | None:
    """The record at each of the frame's positions, or None if the frame can't be read."""
    try:
        if frame.is_note:
            note = format.decode_note(frame.payload)
            records: list[Record] | list[Rewound] = [note] if isinstance(note, Rewound) else []
        else:
            records = format.decode_records(frame.payload)
    except UNREADABLE:
        return None
    return records if len(records) == frame.end - frame.first else None
