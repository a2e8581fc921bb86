"""Snapshots of device tensors, in pooled pinned memory, each followed by a fence.

The copy is queued on the current stream, so stream order makes it the value at `emit`. The bus thread
reads the slot once its fence has passed. A kind of accelerator supplies the five abstract methods.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray

from busylog.errors import EventError

_BLOCK_BYTES = 1 << 20  # Pinning takes about a millisecond a megabyte, so small slots share a block.


def _widened(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.float64 if dtype.is_floating_point else torch.uint64 if dtype is torch.uint64 else torch.int64
    )


class Fence(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class Pinned(NamedTuple):
    """Three views of the same bytes. `mapped` is the device's own, where it can have one."""

    array: NDArray[Any]
    tensor: torch.Tensor
    mapped: torch.Tensor | None

    def part(self, start: int, size: int, dtype: torch.dtype) -> Pinned:
        where = slice(start, start + size)
        tensor = self.tensor[where].view(dtype)
        mapped = None if self.mapped is None else self.mapped[where].view(dtype)
        return Pinned(self.array[where].view(tensor.numpy().dtype), tensor, mapped)


@dataclass(slots=True, eq=False)
class Slot:
    device: Device
    pool: list[Slot]
    fence: Fence
    memory: Pinned | None = None
    cells: list[torch.Tensor] = field(default_factory=list)

    def passed(self) -> bool:
        self.device.prepare_reader()
        return self.fence.query()

    def read(self, count: int) -> NDArray[Any]:
        assert self.memory is not None
        return self.memory.array[:count]

    def release(self) -> None:
        self.pool.append(self)


class Device(ABC):
    def __init__(self) -> None:
        self._pools: defaultdict[tuple[torch.dtype | None, int], list[Slot]] = defaultdict(list)
        self._growing = threading.RLock()  # Reentrant, as a signal handler may emit.
        self._block: Pinned | None = None
        self._block_used = 0
        self._unbatched: set[torch.dtype] = set()

    @abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's current device."""

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def pin(self, size: int) -> Pinned: ...

    @abstractmethod
    def new_fence(self, timing: bool) -> Fence: ...

    @abstractmethod
    def prepare_reader(self) -> None:
        """Makes it safe for the calling thread to query this device's fences."""

    def snapshot_scalars(self, tensors: list[torch.Tensor]) -> Slot:
        """The tensors have no dimensions and share a dtype. They are widened, so that NumPy can read any."""
        wide = _widened(tensors[0].dtype)
        with self.selected():
            slot = self._take(wide, len(tensors))
            assert slot.memory is not None
            if not slot.cells and slot.memory.mapped is not None:
                with torch.inference_mode(False):
                    slot.cells = list(slot.memory.mapped.unbind())
            if not (slot.cells and self._copy_in_one_launch(slot, tensors)):
                slot.memory.tensor[: len(tensors)].copy_(torch.stack(tensors).to(wide), non_blocking=True)
            slot.fence.record()
        return slot

    def _copy_in_one_launch(self, slot: Slot, tensors: list[torch.Tensor]) -> bool:
        if tensors[0].dtype in self._unbatched:
            return False
        try:
            torch._foreach_copy_(slot.cells[: len(tensors)], tensors)
        except (AttributeError, RuntimeError):  # It is private to torch, and lacks some dtypes.
            self._unbatched.add(tensors[0].dtype)
            return False
        return True

    def snapshot_array(self, tensor: torch.Tensor) -> Slot:
        """Flattened, and widened unless it is bytes."""
        dtype = torch.uint8 if tensor.dtype is torch.uint8 else _widened(tensor.dtype)
        with self.selected():
            slot = self._take(dtype, tensor.numel())
            assert slot.memory is not None
            slot.memory.tensor[: tensor.numel()].copy_(tensor.reshape(-1).to(dtype), non_blocking=True)
            slot.fence.record()
        return slot

    def stamp(self) -> Slot:
        """A fence that also notes when the device reached it."""
        with self.selected():
            slot = self._take(None, 1)
            slot.fence.record()
        return slot

    def refuse_if_capturing(self) -> None:
        if self.is_capturing():
            raise EventError(
                "a device value or timer can't be logged during CUDA graph capture, as the graph's replays "
                "would not log it: emit the graph's outputs after replay"
            )

    def _take(self, dtype: torch.dtype | None, count: int) -> Slot:
        self.refuse_if_capturing()
        capacity = 1 << (count - 1).bit_length()
        pool = self._pools[dtype, capacity]
        try:
            return pool.pop()
        except IndexError:
            slot = Slot(self, pool, self.new_fence(timing=dtype is None))
        if dtype is not None:
            # A tensor made in inference mode can't be written to outside it.
            with self._growing, torch.inference_mode(False):
                slot.memory = self._carve(capacity * dtype.itemsize, dtype)
        return slot

    def _carve(self, size: int, dtype: torch.dtype) -> Pinned:
        if size >= _BLOCK_BYTES:
            return self.pin(size).part(0, size, dtype)
        if self._block is None or self._block_used + size > _BLOCK_BYTES:
            self._block, self._block_used = self.pin(_BLOCK_BYTES), 0
        start = self._block_used
        self._block_used += max(size, 8)  # Keeps the next slot aligned.
        return self._block.part(start, size, dtype)
