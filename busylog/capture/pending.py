"""Queue entries that are not yet records: they wait for a device, or for the encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from busylog.journal.records import Data

if TYPE_CHECKING:
    from busylog.devices.slots import Slot, Stamp

Values = dict[str, Any]


class Copy(NamedTuple):
    """A slot, and where its contents go."""

    slot: Slot
    into: Values
    names: Sequence[str]
    length: int = 0
    """If given, the one name gets an array of this many elements."""


@dataclass(slots=True)
class Pending:
    """`build` makes the entry once the copies have landed. It gets False if the device never answered."""

    copies: Sequence[Copy]
    build: Callable[[bool], object]
    stamps: Sequence[Stamp] = ()

    def is_ready(self) -> bool:
        return all(copy.slot.passed() for copy in self.copies) and all(each.passed() for each in self.stamps)

    def resolve(self) -> object:
        for slot, into, names, length in self.copies:
            arrived = [slot.read(length).copy()] if length else slot.read(len(names)).tolist()
            into.update(zip(names, arrived, strict=True))
            slot.release()
        return self.build(True)

    def abandon(self) -> tuple[object, int]:
        """Keeps the host's values and counts the rest. The slots stay out, as the device may yet write."""
        lost = int(bool(self.stamps))
        for _, into, names, length in self.copies:
            lost += length or len(names)
            for name in names:
                into.pop(name, None)
        return self.build(False), lost


@dataclass(slots=True, eq=False)
class Message:
    """A log line. It is in two queues, and goes by the second if a device holds up the first."""

    record: Data | None


class Destination(NamedTuple):
    folder: Path
    """The run's media folder."""
    with_gif: bool
    on_progress: Callable[[], None]


@dataclass(slots=True, eq=False)
class MediaJob:
    """A record, and the call that writes its files on the encoder's thread. That call holds the snapshot."""

    record: Data | None
    what: str
    size: int
    store: Callable[[Destination], None] | None
    slots: Sequence[Slot] = ()

    def is_ready(self) -> bool:
        return all(slot.passed() for slot in self.slots)
