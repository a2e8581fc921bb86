"""Turns stored records back into events."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import msgspec

from busylog.events import Audio, Event, GenericEvent, Image, Metrics, Rewind, Video
from busylog.journal import format
from busylog.journal.format import Frame
from busylog.journal.kinds import KINDS
from busylog.journal.records import Data, Record, Rewound, Scalars

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


# A notebook can define a class twice, so the one that was last emitted wins.
_emitted_classes: dict[str, type[Event]] = {}


def _kind_of(event_class: type[Event]) -> str:
    return f"{event_class.__module__}:{event_class.__qualname__}"


def register(event_class: type[Event]) -> str:
    if event_class.__module__ == Event.__module__ and event_class.__name__ in KINDS:
        return event_class.__name__
    kind = _kind_of(event_class)
    _emitted_classes[kind] = event_class
    return kind


def _subclasses(base: type[Event]) -> Iterator[type[Event]]:
    for subclass in reversed(base.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def _decode_path(wanted: type, value: Any) -> Any:
    if issubclass(wanted, PurePath):
        return wanted(value)
    raise TypeError(f"{wanted.__name__} is not plain data")


def decode_as(event_class: type[Event], fields: bytes | msgspec.Raw) -> Event:
    return msgspec.msgpack.decode(fields, type=event_class, dec_hook=_decode_path)


def _users_event(record: Data) -> Event:
    """Looks only among classes that are loaded already: a journal never causes an import."""
    event_class = _emitted_classes.get(record.kind) or next(
        (loaded for loaded in _subclasses(Event) if _kind_of(loaded) == record.kind), None
    )
    if event_class is not None and event_class.__module__ != Event.__module__:
        try:
            event = decode_as(event_class, record.fields)
        except Exception:  # The class has changed since, and its own checks may raise anything.
            pass
        else:
            msgspec.structs.force_setattr(event, "wall_time", record.time)
            msgspec.structs.force_setattr(event, "rank", record.rank)
            return event
    fields = msgspec.msgpack.decode(record.fields)
    return GenericEvent(record.kind, fields, wall_time=record.time, rank=record.rank)


def _data_event(record: Data, media: Path) -> Event | None:
    if record.kind not in KINDS:
        return _users_event(record)
    event_class, fields_class = KINDS[record.kind]
    stored = msgspec.msgpack.decode(record.fields, type=fields_class)
    fields = stored.restored(media / PurePath(record.file or "").name)  # A stranger's can't point elsewhere.
    if "axis" in event_class.__struct_fields__:
        fields |= {"step": record.step or 0, "axis": record.axis or "step"}
    return event_class(**fields, wall_time=record.time, rank=record.rank)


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
    if type(record) is Scalars:
        return to_metrics([record])[0]
    if isinstance(record, Rewound):
        return Rewind(record.step, axis=record.axis, after=record.after, wall_time=record.time)
    assert isinstance(record, Data)
    try:
        return _data_event(record, media)
    except UNREADABLE:
        return None


def is_whole(event: Event) -> bool:
    """A file is missing if it could not be encoded, or if the job was killed first."""
    if isinstance(event, Image):
        return all(path.is_file() for path in event.data)
    return not isinstance(event, Audio | Video) or bool(event.data.is_file())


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
