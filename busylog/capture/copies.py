"""Tracks the device copies and time stamps that a record waits for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from busylog.devices.slots import Device, Slot, Stamp

Values = dict[str, Any]
DEVICE_VALUE_BYTES = 1000  # An estimate, for the budget, of what Python and torch spend on one.


class Source(Protocol):
    """An array, or frames, that have passed their checks. `snapshot` copies them and lets go of them."""

    size: int

    def snapshot(self, copies: Copies) -> None: ...


class Copies(Struct, gc=False):
    """Collects what a record needs copied. The queue starts the copies, once it has room for them."""

    optional: bool = False
    """Whether the record is still logged, without these values, if the device never answers."""
    size: int = 0
    _stamps: Sequence[Stamp] = ()
    seconds: float | None = None
    """The time between the stamps by the device's clock, once they have landed."""
    _scalars: dict[tuple[Device, torch.dtype, int], tuple[Any, list[Any], list[torch.Tensor]]] = {}
    _sources: Sequence[Source] = ()
    _slots: Sequence[Slot] = ()
    _array_length: int = 0

    @classmethod
    def since(cls, start: Stamp | None, *, optional: bool = False) -> Copies:
        """Times the device from `start` until now."""
        return cls(optional, DEVICE_VALUE_BYTES, [start, start.device.stamp()]) if start else cls(optional)

    def add_scalar(self, device: Device, tensor: torch.Tensor, into: Any, key: str | int) -> None:
        """`into[key]` is set when the value lands. Scalars of one dtype are copied in one launch."""
        _, keys, tensors = self._scalars.setdefault((device, tensor.dtype, id(into)), (into, [], []))
        keys.append(key)
        tensors.append(tensor)
        self.size += DEVICE_VALUE_BYTES

    def add(self, source: Source) -> None:
        self._sources = (*self._sources, source)
        self.size += source.size + 1  # Never 0, which stands for nothing to copy.

    def beside(self, other: Copies) -> Copies:
        """Takes on the other's scalars and sources."""
        self._scalars |= other._scalars
        self._sources, self.size = (*self._sources, *other._sources), self.size + other.size
        return self

    def start(self) -> bool:
        """Returns whether there is anything to wait for."""
        for (device, _, _), (_, _, tensors) in self._scalars.items():
            self._slots = (*self._slots, device.snapshot_scalars(tensors))
            tensors.clear()
        for source in self._sources:
            source.snapshot(self)
        return bool(self._slots or self._stamps)

    def start_array(self, device: Device, tensor: torch.Tensor) -> NDArray[Any]:
        """Starts a source's copy. Returns a flat array that holds the values from landing until `release`."""
        self._slots = (*self._slots, slot := device.snapshot_array(tensor))
        self._array_length += tensor.numel()
        return slot.read(tensor.numel())

    # On the bus's thread.

    def land(self) -> bool:
        """Returns whether all copies and stamps have arrived, and if so puts each scalar in its place."""
        if not (all(slot.passed() for slot in self._slots) and all(each.passed() for each in self._stamps)):
            return False
        for slot, (into, keys, _) in zip(self._slots, self._scalars.values(), strict=False):
            for key, value in zip(keys, slot.read(len(keys)).tolist(), strict=True):
                into[key] = value
        if self._stamps:
            self.seconds = self._stamps[0].seconds_until(self._stamps[1])
        return True

    def release(self) -> None:
        for slot in self._slots:
            slot.release()
        self._slots = self._stamps = ()

    def abandon(self) -> int:
        """Returns how many values are lost. Their slots are never used again, as the device may yet write."""
        lost = self._array_length + bool(self._stamps)
        for into, keys, _ in self._scalars.values():
            lost += len(keys)
            for key in keys if isinstance(into, dict) else ():  # In a row, None stands for no value.
                into.pop(key, None)
        self._slots = ()
        return lost
