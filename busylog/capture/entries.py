"""All that crosses the queue to the bus's thread. It has passed its checks, and is plain data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from busylog.capture.copies import Copies
from busylog.capture.readings import Lap, Reading
from busylog.journal.records import Data, Record
from busylog.reduce.parts import Part
from busylog.reduce.windows import Update, WindowEnd

if TYPE_CHECKING:
    from busylog.devices.slots import Awaited


class Destination(NamedTuple):
    folder: Path
    """The run's media folder."""
    with_gif: bool
    sent_away: tuple[type, ...]
    """The classes of the events that go to a subscriber which reads their files."""
    on_progress: Callable[[], None]


@dataclass(slots=True, eq=False)
class Media:
    """A record, and `store`, which holds the snapshot and writes its files on the media thread."""

    record: Data | None
    what: str
    store: Callable[[Destination], None] | None
    size: int = 0
    awaited: Sequence[Awaited] = ()
    """The slots that hold the snapshot, until the files are written."""


class Line(NamedTuple):
    """A log line or an alert. It goes to the writer from any rank, and may pass a device that has hung."""

    record: Data


Item = Record | Update | WindowEnd | Part | Media | Line
LateItem = Callable[[], Item | None]
"""Makes an item on the bus's thread, once the entry's copies have landed."""


class Pending(Struct, gc=False):
    """Any event but scalars, with what it waits for."""

    size: int
    source: str
    """The producer's name."""
    item: Item | LateItem | None
    copies: Copies | None
    awaited: Sequence[Awaited] = ()

    def made(self) -> Item | None:
        if self.copies and not self.copies.land():
            return None
        return self.item() if callable(self.item) else self.item


class Order(Struct):
    """A call for the bus's thread to make in its turn, such as a rewind or a flush. It is never shed."""

    call: Callable[[], bool | None]
    """While this returns True, the order stays at the head of the queue and is called again."""


Logged = Reading | Lap | Pending
"""Each has a `size` and a `source`, and its item is `made` once all that is `awaited` has landed."""
Entry = Logged | Order
