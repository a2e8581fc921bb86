"""All that crosses the queue to the bus's thread. It has passed its checks, and is plain data."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from busylog.capture.copies import Copies
from busylog.capture.names import Names
from busylog.capture.scalars import LETTERS, host_number
from busylog.journal.records import Data, Record, Row, Span, row_of
from busylog.reduce.windows import Update, WindowEnd


class Destination(NamedTuple):
    folder: Path
    """The run's media folder."""
    with_gif: bool
    on_progress: Callable[[], None]


@dataclass(slots=True, eq=False)
class Media:
    """A record, and the call that writes its files on the media thread. That call holds the snapshot."""

    record: Data | None
    what: str
    store: Callable[[Destination], None] | None
    size: int = 0
    copies: Copies | None = None


class Line(NamedTuple):
    """A log line or an alert. It goes to the writer from any rank, and may pass a device that has hung."""

    record: Data


class Numbers(Struct, gc=False):
    """The values of a `Metrics` or a timer. It is an entry by itself, unless it has copies to wait for."""

    size: int
    source: str
    names: Names
    values: Sequence[Any]
    """Numbers that can't change, or None for a name that has no value."""
    time: float
    axis: str
    step: int
    span: Span | None = None

    def row(self) -> Row | None:
        """On the bus's thread."""
        key = (self.axis, *map(type, values := self.values))
        try:
            if (layout := self.names.layouts.get(key)) is None:
                layout = self.names.add_layout(key, self.axis, "".join([LETTERS[type(v)] for v in values]))
            return Row(self.time, layout, self.step, layout.pack(*values), self.span)
        except (KeyError, struct.error):  # There is a None, or an integer of 64 bits or more.
            pairs = zip(self.names.full, values, strict=True)
            kept = {name: host_number(name, value) for name, value in pairs if value is not None}
            return row_of(self.time, self.axis, self.step, kept, self.span) if kept else None


Item = Record | Numbers | Update | WindowEnd | Media | Line
LateItem = Callable[[], Item | None]
"""Called on the bus's thread, once its copies have landed."""


class Pending(Struct, gc=False):
    """Any event, with what it waits for."""

    size: int
    source: str
    """The producer's name."""
    item: Item | LateItem | None
    copies: Copies | None


class Order(Struct):
    """A call for the bus's thread to make in its turn, such as a rewind or a flush. It is never shed."""

    call: Callable[[], None]
    size: int = 0


Entry = Numbers | Pending | Order
