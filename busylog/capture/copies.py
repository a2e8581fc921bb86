"""Tracks the device copies and time stamps that a record waits for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from busylog.devices.finding import device_for

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from busylog.devices.slots import Awaited, Device, Slot

Values = dict[str, Any]
DEVICE_VALUE_BYTES = 1000  # An estimate, for the budget, of what Python and torch spend on one.


class Source(Protocol):
    """An array, or frames, that have passed their checks. `snapshot` copies them and lets go of them."""

    size: int

    def snapshot(self, copies: Copies) -> None: ...


class _Scalars(Struct):
    """Scalars that are copied in one launch, and land in one dict."""

    into: Values
    keys: list[str] = []
    tensors: list[torch.Tensor] = []
    slot: Slot | None = None


class Copies(Struct, gc=False):
    """Collects what a record needs copied. The queue starts the copies, once it has room for them."""

    optional: bool = False
    """Whether the record is still logged, without these values, if the device never answers."""
    size: int = 0
    awaited: Sequence[Awaited] = ()
    _scalars: dict[tuple[torch.device, torch.dtype, int], _Scalars] = {}
    _sources: Sequence[Source] = ()

    def add_scalar(self, tensor: torch.Tensor, into: Values, key: str) -> None:
        """`into[key]` is set when the value lands, and removed if it never does."""
        group = self._scalars.setdefault((tensor.device, tensor.dtype, id(into)), _Scalars(into))
        group.keys.append(key)
        group.tensors.append(tensor)
        self.size += DEVICE_VALUE_BYTES

    def add(self, source: Source) -> None:
        self._sources = (*self._sources, source)
        self.size += source.size + 1  # Never 0, which stands for nothing to copy.

    def start(self) -> None:
        for (place, dtype, _), group in self._scalars.items():
            device, count = device_for(place), len(group.tensors)
            assert device is not None
            group.slot = device.snapshot(
                device.pool_for(dtype, count), count, device.copy_scalars, group.tensors
            )
            group.tensors, self.awaited = [], (*self.awaited, group.slot)
        for source in self._sources:
            source.snapshot(self)

    def start_array(self, device: Device, tensor: torch.Tensor) -> NDArray[Any]:
        """Starts a source's copy. Returns a flat array that holds the values from landing until release."""
        self.awaited = (*self.awaited, slot := device.snapshot_array(tensor))
        return slot.read()

    def land(self) -> bool:
        """On the bus's thread, puts each scalar in its place. Returns whether the record can be logged."""
        for group in self._scalars.values():
            assert group.slot is not None
            for key, value in zip(group.keys, group.slot.scalars(), strict=True):
                if value is None:
                    group.into.pop(key, None)
                else:
                    group.into[key] = value
        return self.optional or not any(each.is_lost for each in self.awaited)
