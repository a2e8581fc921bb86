"""Snapshots of device tensors, in pooled pinned memory, each followed by a fence.

The copy is queued on the current stream, so stream order makes it the value at `emit`. The bus thread
reads the slot once its fence has passed. A kind of accelerator supplies the five abstract methods.
"""

from __future__ import annotations

import ctypes
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from numpy.typing import NDArray

from busylog.errors import EventError

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20  # Pinning takes about a millisecond a megabyte, so small slots share a block.


def widened(dtype: torch.dtype) -> torch.dtype:
    """A dtype that NumPy has too, and that holds every value of the given one."""
    if dtype.is_floating_point:
        return torch.float64
    return torch.uint64 if dtype is torch.uint64 else torch.int64


class Fence(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class Pinned(NamedTuple):
    """Three views of the same bytes. `mapped` is the device's view, or None if it can't have one."""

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
    """The device's view of each element, for a copy in one launch."""

    def passed(self) -> bool:
        self.device.prepare_reader()
        return self.fence.query()

    def read(self, count: int) -> NDArray[Any]:
        assert self.memory is not None
        return self.memory.array[:count]

    def release(self) -> None:
        """Call this only once the fence has passed, as the device may write to the slot until then."""
        self.pool.append(self)


class Stamp:
    """When a device reached a point in its stream. Its fence goes back to the pool when it is dropped."""

    __slots__ = ("_slot", "device")

    def __init__(self, slot: Slot) -> None:
        self._slot, self.device = slot, slot.device

    def passed(self) -> bool:
        return self._slot.passed()

    def seconds_until(self, end: Stamp) -> float:
        """Both stamps must have passed."""
        return self._slot.fence.elapsed_time(end._slot.fence) / 1000

    def __del__(self) -> None:
        self._slot.release()  # The slot has no memory, so its fence need not have passed.


class Device(ABC):
    def __init__(self) -> None:
        self._pools: defaultdict[tuple[torch.dtype | None, int], list[Slot]] = defaultdict(list)
        self._growing = threading.RLock()  # Reentrant, as a signal handler may emit.
        self._block: Pinned | None = None
        self._block_used = 0
        # No slot is ever freed, even at exit. After a sticky error, freeing pinned memory aborts the
        # process, and destroying a fence can make a context on another GPU.
        self.slots: list[Slot] = []
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.slots))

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
        """The tensors must be 0-dimensional and share a dtype."""
        return self.snapshot(widened(tensors[0].dtype), len(tensors), self.copy_scalars, tensors)

    def snapshot_array(self, tensor: torch.Tensor) -> Slot:
        """Copies the tensor flattened, and in a `widened` dtype unless it is uint8."""
        dtype = torch.uint8 if tensor.dtype is torch.uint8 else widened(tensor.dtype)
        return self.snapshot(dtype, tensor.numel(), _copy_array, tensor)

    def stamp(self) -> Stamp:
        with self.selected():
            stamp = Stamp(slot := self._take(None, 1))
            slot.fence.record()
        return stamp

    def snapshot(self, dtype: torch.dtype, count: int, copy: Callable[[Slot, T], None], source: T) -> Slot:
        with self.selected():
            slot = self._take(dtype, count)
            try:
                copy(slot, source)
            except Exception:  # torch refuses a copy before it queues one.
                slot.release()
                raise
            slot.fence.record()
        return slot

    def copy_scalars(self, slot: Slot, tensors: list[torch.Tensor]) -> None:
        copy_stacked(slot, tensors)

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
            return self._grow(pool, dtype, capacity)

    def _grow(self, pool: list[Slot], dtype: torch.dtype | None, capacity: int) -> Slot:
        self.slots.append(slot := Slot(self, pool, self.new_fence(timing=dtype is None)))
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


def copy_stacked(slot: Slot, tensors: list[torch.Tensor]) -> None:
    """Copies scalars with only torch's public calls, which takes three launches."""
    _copy_array(slot, torch.stack(tensors))


def _copy_array(slot: Slot, tensor: torch.Tensor) -> None:
    assert slot.memory is not None
    target = slot.memory.tensor[: tensor.numel()]
    target.copy_(tensor.reshape(-1).to(target.dtype), non_blocking=True)
