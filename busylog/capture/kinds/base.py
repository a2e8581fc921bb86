"""What a kind of event is made of."""

import os
import secrets
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from busylog import masking
from busylog.capture.checks import checked_name, checked_prefix
from busylog.capture.copies import Copies
from busylog.capture.entries import Destination, Line, Media
from busylog.capture.producer import Producer
from busylog.capture.scalars import EVENT_BYTES
from busylog.errors import EventError
from busylog.journal.records import Data
from busylog.text import utf8

MAX_LINE_LENGTH = 100_000


class Event(msgspec.Struct, kw_only=True):
    """The base of all events. Subclass it with fields of plain data to log events of your own."""

    wall_time: float = 0.0
    """Seconds since the epoch. Left at 0, it is the time of `emit`."""
    rank: int = 0


# msgspec makes all of a class's own fields keyword-only or none, so options sit in base classes.
class OnAxis(Event, kw_only=True):
    """The options of an event that has a `step`."""

    axis: str = "step"
    prefix: str | None = None


class Fields(msgspec.Struct):
    """What the journal stores of an event, besides its time, axis, step and rank."""

    has_files: ClassVar[bool] = False

    def restored(self, file: Path) -> dict[str, Any]:
        """The arguments of the event that subscribers get. `file` is the one that the record names."""
        return msgspec.structs.asdict(self) | ({"data": file} if self.has_files else {})


class Kind(NamedTuple):
    event: type[Event]
    fields: type[Fields] | None
    take: Callable[[Producer, Any, float], None]


KINDS: dict[str, Kind] = {}
"""By the name of the event's class, which is also its name in the journal."""
Take = TypeVar("Take", bound=Callable[[Producer, Any, float], None])


def declare(event: type[Event], fields: type[Fields] | None = None) -> Callable[[Take], Take]:
    """Marks the function that checks such an event and queues it. Its last argument is the wall time."""

    def register(take: Take) -> Take:
        KINDS[event.__name__] = Kind(event, fields, take)
        return take

    return register


def _kind_of(event: type) -> Kind:
    return next(kind for base in event.__mro__ for kind in KINDS.values() if kind.event is base)


kind_of: Callable[[type], Kind] = lru_cache(1024)(_kind_of)


def full_name(event: Any) -> str:
    return checked_prefix(event.prefix) + checked_name(event.name)


def line_text(text: str) -> str:
    return utf8(masking.masked_text(text)[:MAX_LINE_LENGTH]) + "..." * (len(text) > MAX_LINE_LENGTH)


def existing_file(name: str, data: object) -> Path | None:
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser().absolute()
    if not path.is_file():
        raise EventError(f"{name!r} names {path}, which is not a file")
    return path


_encode = msgspec.msgpack.Encoder(enc_hook=lambda stand_in: stand_in()).encode


def _filled(record: Data, fields: Fields) -> Data:
    record.fields = msgspec.Raw(_encode(fields))
    return record


def _record(producer: Producer, event: Any, now: float, fields: Fields) -> tuple[Data, str]:
    """With the words for it in a message."""
    record = Data(now, None, None, kind_of(type(event)).event.__name__, msgspec.Raw())
    if not isinstance(event, OnAxis):
        return _filled(record, fields), f"the {record.kind.lower()}"
    record.axis, record.step = event.axis, producer.step_for(event.step, event.axis)  # type: ignore[attr-defined]
    return _filled(record, fields), f"the {record.kind.lower()} {getattr(fields, 'name', '')!r}"


def put(
    producer: Producer, event: Any, now: float, fields: Fields, copies: Copies | None = None, size: int = 0
) -> bool:
    """Queues an event. Its `fields` may hold calls that stand in for what `copies` will bring.

    `size` is the memory that it holds besides its encoded fields. False means that it was shed.
    """
    record, what = _record(producer, event, now, fields)
    item = partial(_filled, record, fields) if copies and copies.size else record
    is_queued = producer.put(item, EVENT_BYTES + len(record.fields) + size, copies, what)
    if record.axis is not None:
        producer.set_step(event.step, record.axis)
    return is_queued


def put_line(producer: Producer, event: Event, now: float, fields: Fields) -> None:
    record, what = _record(producer, event, now, fields)
    record.rank = producer.ranks.rank
    producer.on_line()
    producer.put(Line(record), EVENT_BYTES + len(record.fields), None, what)


def put_media(
    producer: Producer,
    event: Any,
    now: float,
    fields: Fields,
    copies: Copies,
    suffix: str,
    store: Callable[[Path, Destination], None],
) -> None:
    """`store` writes the file, on the media thread, once `copies` have landed."""
    record, what = _record(producer, event, now, fields)
    record.file = file = f"{producer.session}-{secrets.token_hex(6)}{suffix}"
    if producer.ranks.writes:
        producer.put(Media(record, what, lambda to: store(to.folder / file, to)), EVENT_BYTES, copies, what)
    producer.set_step(event.step, event.axis)
