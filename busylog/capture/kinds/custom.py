"""Users' own subclasses of `Event`."""

import numbers
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any, get_type_hints

import msgspec

from busylog._base.text import utf8
from busylog.capture.checks import whole
from busylog.capture.kinds.base import Capture, Event, declare
from busylog.devices.finding import device_for, is_tensor
from busylog.errors import EventError
from busylog.journal.records import Data

_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError)

# A notebook can define a class twice, so the one that was last emitted wins.
_emitted_classes: dict[str, type[Event]] = {}


class GenericEvent(Event):
    """Stands for an event of your own whose class isn't loaded, or no longer fits what was stored.

    Read back:
        kind: The class, as "module:Class".
        fields: The event's fields, as a dict.
    """

    kind: str
    fields: Any


@declare(Event)
def take(event: Any, capture: Capture) -> None:
    if isinstance(event, GenericEvent):
        raise EventError("a GenericEvent can't be emitted: emit an event of its own class")
    producer, record = capture.producer, Data(capture.time, None, None, _name_of(type(event)), msgspec.Raw())
    given = event.step if "step" in event.__struct_fields__ else ""
    # With a step it lies on an axis, and so a rewind can drop it.
    if isinstance(given, numbers.Integral | None) or _is_meant_as_a_step(event, given):
        record.axis = axis if isinstance(axis := getattr(event, "axis", None), str) else "step"
        record.step = producer.step_for(given, record.axis)
        event = msgspec.structs.replace(event, step=record.step)
    try:  # It is also read back, so that a field of the wrong type raises here and not in a subscriber.
        record.fields = msgspec.Raw(_encode(event))
        _decode(type(event), record)
    except (*_UNENCODABLE, NameError, msgspec.DecodeError) as error:
        raise EventError(f"{type(event).__name__}{_field_at_fault(event)} can't be logged: {error}") from None
    size = producer.queue.size_of_record(len(record.fields), type(event).__name__)
    _emitted_classes[record.kind] = type(event)
    producer.put(record, size, None, type(event).__name__)
    if record.axis is not None:
        producer.set_step(given, record.axis)


def _is_meant_as_a_step(event: Event, given: object) -> bool:
    """Whether a value such as 1e3 or a tensor was given for a `step` field that is declared as an integer."""
    with suppress(NameError):  # An annotation that can't be resolved is reported with the fields.
        return whole(given) is not None and get_type_hints(type(event))["step"] in (int, int | None)
    return False


def restored(record: Data) -> Event:
    """Looks only among classes that are loaded already: a journal never causes an import."""
    loaded = (each for each in _subclasses(Event) if _name_of(each) == record.kind)
    event_class = _emitted_classes.get(record.kind) or next(loaded, None)
    if event_class is not None and not event_class.__module__.startswith("busylog."):
        with suppress(Exception):  # The class has changed since, and its own checks may raise anything.
            event = _decode(event_class, record)
            msgspec.structs.force_setattr(event, "wall_time", record.time)
            msgspec.structs.force_setattr(event, "rank", record.rank)
            if record.guest is not None and "guest" not in event_class.__annotations__:
                msgspec.structs.force_setattr(event, "guest", record.guest)
            return event
    fields = msgspec.msgpack.decode(record.fields)
    return GenericEvent(record.kind, fields, wall_time=record.time, rank=record.rank, guest=record.guest)


def _name_of(event_class: type[Event]) -> str:
    return f"{event_class.__module__}:{event_class.__qualname__}"


def _subclasses(base: type[Event]) -> Iterator[type[Event]]:
    for subclass in reversed(base.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def _encode_other(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return utf8(os.fsdecode(value))
    if is_tensor(value) and device_for(value.device) is not None:
        raise TypeError("reading a device tensor would wait for the device, so log it with Metrics")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not plain data")


def _decode_other(wanted: type, value: Any) -> Any:
    if issubclass(wanted, PurePath):
        return wanted(value)
    raise TypeError(f"{wanted.__name__} is not plain data")


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode


def _decode(event_class: type[Event], record: Data) -> Event:
    return msgspec.msgpack.decode(record.fields, type=event_class, dec_hook=_decode_other)


def _field_at_fault(event: Event) -> str:
    for name, value in msgspec.structs.asdict(event).items():
        try:
            _encode(value)
        except _UNENCODABLE:
            return f".{name}"
    return ""
