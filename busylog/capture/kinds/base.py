"""What a kind of event is made of."""

import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar, NamedTuple

import msgspec

from busylog._base import files, masking
from busylog._base.text import utf8
from busylog.capture.checks import checked_name, checked_prefix, checked_step
from busylog.capture.copies import Copies
from busylog.capture.entries import Destination, Item, LateItem, Line, Media
from busylog.capture.file_snapshot import FileSnapshot
from busylog.capture.names import EVENT_BYTES
from busylog.capture.producer import Producer
from busylog.errors import EventError
from busylog.journal.records import TRAITS, Data, Traits

MAX_LINE_LENGTH = 100_000


class Event(msgspec.Struct, kw_only=True):
    """The base of all events. Subclass it, with fields of plain data, to log events of your own.

    Every event has the three fields below. Each class's "Read back" lists the others, as a subscriber or
    `RunReader.events` gives them.

    Args:
        wall_time: Seconds since the epoch. By default the time of `emit`.

    Read back:
        wall_time: The time, filled in.
        rank: The rank that it came from.
        guest: The name of the guest that emitted it, or None for the owner.
    """

    wall_time: Any = None
    rank: int = 0
    guest: str | None = None


# msgspec makes all of a class's own fields keyword-only or none, so options have classes of their own.
class OnAxis(Event, kw_only=True):
    axis: str = "step"
    prefix: str | None = None
    script_row: int | None = None
    """The number of the W&B row that it belongs to, where the drop-in logs by a `step_metric`."""


class Named(OnAxis):
    """The base of each kind that is one thing, under a name, at a step."""

    name: str
    data: Any
    step: int | None = None


class Fields(msgspec.Struct):
    """What the journal stores of an event, besides its time, axis, step and rank."""

    has_files: ClassVar[bool] = False

    def restored(self, file: Path) -> dict[str, Any]:
        """The arguments of the event that subscribers get. `file` is the one that the record names."""
        return msgspec.structs.asdict(self) | ({"data": file} if self.has_files else {})

    def read_back(self, file: Path) -> dict[str, Any]:
        """The same for `RunReader.events`."""
        return self.restored(file)


def _nothing_yet(stand_in: object) -> None:
    if not callable(stand_in):
        raise TypeError(f"a stored field must be plain data or a call that gives it, not {type(stand_in)}")


encode_early = msgspec.msgpack.Encoder(enc_hook=_nothing_yet).encode
_encode_landed = msgspec.msgpack.Encoder(enc_hook=lambda stand_in: stand_in()).encode


def _filled(record: Data, fields: Fields, encode: Callable[[Fields], bytes] = _encode_landed) -> Data:
    record.fields = msgspec.Raw(encode(fields))
    return record


def _as_line(record: Data, fields: Fields) -> Line:
    return Line(_filled(record, fields))


def _file_stem(record: Data, name: str) -> str:
    """For a person, as in `val-samples_step000700_3fa9c2d1e0b4`. Nothing reads more of it than its token."""
    # It is ASCII, as a job may run in a locale that has no other file names.
    name, axis = (re.sub(r"[^A-Za-z0-9]+", "-", each).strip("-") for each in (name, record.axis or ""))
    return f"{name[:80] or record.kind.lower()}_{axis[:16]}{record.step or 0:06}_{token_hex(6)}"


def _described(record: Data, fields: Any) -> str:
    name = getattr(fields, "name", None) if record.axis else None
    return f"the {record.kind.lower()}" + (f" {name!r}" if name else "")


class Capture(msgspec.Struct, gc=False):
    """One call of `emit`. A kind adds whatever needs copying to `copies`, and then calls one of the puts."""

    producer: Producer
    event: Any
    time: float
    copies: Copies

    @property
    def name(self) -> str:
        return checked_prefix(self.event.prefix) + checked_name(self.event.name)

    def file(self, data: object) -> FileSnapshot | None:
        """Takes a snapshot if `data` is a path."""
        if not isinstance(data, str | os.PathLike):
            return None
        if not os.path.isfile(path := files.located(data)):
            raise EventError(f"{self.name!r} names {path}, which is not a file")
        room = self.producer.queue.media_limit // 2 - self.copies.size
        self.copies.add(snapshot := FileSnapshot(self.name, path, room))
        return snapshot

    def put(self, fields: Fields, size: int = 0, step: int | None = None, axis: str = "step") -> bool:
        """Queues the event, and returns whether it was taken.

        `fields` may hold calls that give a value once `copies` have landed. `size` is any memory beyond
        theirs. `step` puts a kind that has no axis of its own on `axis`, so that a rewind drops it.
        """
        record = self._record(fields)
        if step is not None:
            record.axis, record.step = axis, step
        item = partial(_filled, record, fields) if self.copies.size else record
        return self._put(item, record, size, _described(record, fields))

    def put_line(self, fields: Fields) -> None:
        (record := self._record(fields)).rank = self.producer.ranks.rank
        self.producer.put(Line(record), EVENT_BYTES + len(record.fields))

    def send(self, parts: Sequence[Fields]) -> None:
        """Queues an event in parts, for the rank that writes. Unlike a line, it waits for its `copies`."""
        producer, copies = self.producer, self.copies if self.copies.size else None
        for fields in parts:
            (record := self._record(fields)).rank = producer.ranks.rank
            size = producer.queue.size_of_record(len(record.fields), what := _described(record, fields))
            producer.put(partial(_as_line, record, fields), size, copies, what)
            copies = None
            if record.axis is not None and self.event.step is not None:
                producer.move_to(record.step or 0, record.axis)

    def put_media(self, fields: Fields, suffix: str, store: Callable[[Path, Destination], None]) -> None:
        """`store` writes the file, on the media thread, once `copies` have landed."""
        record = self._record(fields)
        record.file = file = _file_stem(record, self.name) + suffix
        media = Media(record, _described(record, fields), lambda to: store(to.folder / file, to))
        self._put(media, record, 0, media.what)

    def _record(self, fields: Fields) -> Data:
        record = Data(self.time, None, None, kind_of(type(event := self.event)).event.__name__, msgspec.Raw())
        if isinstance(self.event, Named):
            record.axis, record.step = event.axis, self.producer.step_for(event.step, event.axis)
            record.script_row = None if event.script_row is None else checked_step(event.script_row)
        return _filled(record, fields, encode_early)

    def _put(self, item: Item | LateItem, record: Data, size: int, what: str) -> bool:
        producer = self.producer
        size += producer.queue.size_of_record(len(record.fields), what)
        producer.queue.check_size(size + self.copies.size, what)  # Even on a rank that doesn't write.
        is_queued = producer.ranks.writes and producer.put(item, size, self.copies, what)
        if record.axis is not None and self.event.step is not None:
            producer.move_to(record.step or 0, record.axis)
        return is_queued


Take = Callable[[Any, Capture], None]


class Kind(NamedTuple):
    event: type[Event]
    fields: type[Fields] | None
    take: Take


KINDS: dict[str, Kind] = {}
"""By the name of the event's class, which is also its name in the journal."""


def declare(event: type[Event], fields: type[Fields] | None = None, **traits: bool) -> Callable[[Take], None]:
    """Marks the function that checks such an event and queues it. `traits` are the fields of `Traits`."""
    TRAITS[event.__name__] = Traits(**traits)
    return lambda take: KINDS.update({event.__name__: Kind(event, fields, take)})


def _kind_of(event: type) -> Kind:
    if not issubclass(event, Event):
        raise EventError(
            f"emit takes an event, such as Metrics({{'loss': loss}}, step), not {event.__name__}"
        )
    return next(kind for base in event.__mro__ for kind in KINDS.values() if kind.event is base)


kind_of: Callable[[type], Kind] = lru_cache(1024)(_kind_of)


def line_text(text: str) -> str:
    shown = masking.masked_text(text[: 2 * MAX_LINE_LENGTH])  # The cut could hide that a part is secret.
    return utf8(shown[:MAX_LINE_LENGTH]) + "..." * (len(text) > MAX_LINE_LENGTH)
