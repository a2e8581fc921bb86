"""Turns stored records back into events."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import msgspec

from busylog.events import Event, GenericEvent, HParams, Log, Metrics, Rewind, Text, Video
from busylog.journal import format
from busylog.journal.format import Frame
from busylog.journal.records import Data, Record, Rewound, Scalars

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class TextFields(msgspec.Struct):
    name: str
    data: str
    markdown: bool = False


class LogFields(msgspec.Struct):
    message: str
    level: int
    logger: str = ""
    file: str = ""
    line: int = 0


class VideoFields(msgspec.Struct):
    name: str
    fps: float


class HParamsFields(msgspec.Struct):
    values: dict[str, Any]
    name: str | None = None
    metrics: dict[str, int | float] | None = None


# A notebook can define a class twice, so the one that was last emitted wins.
_emitted_classes: dict[str, type[Event]] = {}


def _kind_of(event_class: type[Event]) -> str:
    return f"{event_class.__module__}:{event_class.__qualname__}"


def register(event_class: type[Event]) -> str:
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
    stamp: dict[str, Any] = {"wall_time": record.time, "rank": record.rank}
    step, axis = record.step or 0, record.axis or "step"
    if record.kind == "Text":
        text = msgspec.msgpack.decode(record.fields, type=TextFields)
        return Text(text.name, text.data, step, axis=axis, markdown=text.markdown, **stamp)
    if record.kind == "Log":
        return Log(**msgspec.structs.asdict(msgspec.msgpack.decode(record.fields, type=LogFields)), **stamp)
    if record.kind == "HParams":
        hparams = msgspec.msgpack.decode(record.fields, type=HParamsFields)
        return HParams(hparams.values, name=hparams.name, metrics=hparams.metrics, **stamp)
    if record.kind == "Video":
        video = msgspec.msgpack.decode(record.fields, type=VideoFields)
        path = media / PurePath(record.file or "").name  # A stranger's journal can't point elsewhere.
        return Video(video.name, path, step, axis=axis, fps=video.fps, **stamp)
    return _users_event(record)


def to_event(record: Record | Rewound, media: Path) -> Event | None:
    """None stands for a record that can't be read."""
    if type(record) is Scalars:
        return Metrics(
            record.values,
            record.step,
            axis=record.axis,
            span=record.span,
            partial=record.partial,
            wall_time=record.time,
            rank=record.rank,
        )
    if isinstance(record, Rewound):
        return Rewind(record.step, axis=record.axis, after=record.after, wall_time=record.time)
    assert isinstance(record, Data)
    try:
        return _data_event(record, media)
    except UNREADABLE:
        return None


def is_whole(event: Event) -> bool:
    """A video's file is missing if it could not be encoded, or if the job was killed first."""
    return not isinstance(event, Video) or bool(event.data.is_file())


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
