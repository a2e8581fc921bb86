"""Queue entries that are not yet records: they wait for a device, or for the encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from busylog.journal.records import Data, Record

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from busylog.capture.device import Slot

Values = dict[str, Any]
Copies = Sequence[tuple["Slot", Sequence[str]]]
"""Slots, each with the names of the values that it will hold. A timer's slots hold none."""


@dataclass(slots=True)
class Pending:
    """`build` makes the record once `values` is filled in. It gets False if the device never answered."""

    values: Values
    copies: Copies
    build: Callable[[bool], Record | None]

    def is_ready(self) -> bool:
        return all(slot.passed() for slot, _ in self.copies)

    def resolve(self) -> Record | None:
        for slot, names in self.copies:
            if names:
                self.values.update(zip(names, slot.read(len(names)).tolist(), strict=True))
        record = self.build(True)
        for slot, _ in self.copies:
            slot.release()
        return record

    def abandon(self) -> tuple[Record | None, int]:
        """Keeps the host's values and counts the rest. The slots stay out, as the device may yet write."""
        lost = [name for _, names in self.copies for name in names]
        for name in lost:
            self.values.pop(name, None)
        return self.build(False), len(lost) + any(not names for _, names in self.copies)


@dataclass(slots=True, eq=False)
class Clip:
    """A video's record, and what to encode: a file, or frames as T, H, W, C bytes."""

    record: Data
    name: str
    fps: float
    source: Path | NDArray[Any] | None
    size: int = 0
    slot: Slot | None = None

    def is_ready(self) -> bool:
        return self.slot is None or self.slot.passed()
