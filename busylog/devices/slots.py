"""Snapshots of device tensors, in pooled pinned memory, each followed by a fence.

The copy is queued on the current stream, so stream order makes it the value at `emit`. The bus thread
reads the slot once its fence has passed. A kind of accelerator supplies the five abstract methods.
"""

from __future__ import annotations

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from msgspec import Struct
from numpy.typing import NDArray

from busylog.errors import EventError

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20  # Pinning takes about a millisecond a megabyte, so small slots share a block.
_UNWRITTEN = 0x7FF9_6275_7379_6C67
"""Fills each word of a free slot. As a float it is a NaN that no arithmetic gives."""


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


class Awaited(Protocol):
    """Something on its way from a device. Only the bus's threads make these calls."""

    is_lost: bool

    def passed(self) -> bool: ...

    def give_up(self) -> int:
        """Stops waiting for a device that has failed or hung. Returns how many values are lost."""

    def release(self) -> None: ...


@dataclass(slots=True, eq=False)
class Pool:
    """The free slots of one dtype and capacity. Those with no dtype have only a fence, for timing."""

    device: Device
    dtype: torch.dtype | None
    slot_bytes: int
    free: list[Slot] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Slot:
    pool: Pool
    fence: Fence
    memory: Pinned | None = None
    cells: list[torch.Tensor] = field(default_factory=list)
    """The device's view of each element, for a copy in one launch."""
    count: int = 0
    """How many values it holds now."""
    is_lost: bool = False

    def passed(self) -> bool:
        self.pool.device.prepare_reader()
        return self.fence.query()

    def read(self) -> NDArray[Any]:
        assert self.memory is not None
        return self.memory.array[: self.count]

    def scalars(self) -> list[Any]:
        return [None] * self.count if self.is_lost else self.read().tolist()

    def give_up(self) -> int:
        """After an error no fence answers, but the memory still shows whether the copy was made."""
        self.is_lost = bool((self._words() == _UNWRITTEN).any())
        return self.count if self.is_lost else 0

    def release(self) -> None:
        if not self.is_lost:  # Else the device may yet write to it.
            self._words().fill(_UNWRITTEN)
            self.pool.free.append(self)

    def _words(self) -> NDArray[Any]:
        assert self.memory is not None
        array = self.memory.array
        return array.view("i8")[: (self.count * array.itemsize + 7) // 8]


class Stamp(Struct):
    """When a device reached a point in its stream. Its fence goes back to the pool when it is dropped."""

    device: Device
    slot: Slot
    since: Stamp | None = None
    seconds: float | None = None
    """The time from `since` to this, once both have passed."""
    is_lost: bool = False

    def passed(self) -> bool:
        if (since := self.since) is not None and self.slot.passed() and since.slot.passed():
            self.seconds, self.since = since.slot.fence.elapsed_time(self.slot.fence) / 1000, None
        return self.since is None

    def give_up(self) -> int:
        self.is_lost = self.seconds is None
        return int(self.is_lost)

    def release(self) -> None:
        pass

    def __del__(self) -> None:
        self.slot.pool.free.append(self.slot)  # It has no memory, so its fence need not have passed.


class Device(ABC):
    def __init__(self) -> None:
        self._pools: dict[tuple[torch.dtype, int], Pool] = {}
        self._timing = Pool(self, None, 0)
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

    def is_current(self) -> bool:
        """Whether `selected` would change nothing. A kind that has several devices must answer this."""
        return True

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def pin(self, size: int) -> Pinned: ...

    @abstractmethod
    def new_fence(self, timing: bool) -> Fence: ...

    @abstractmethod
    def prepare_reader(self) -> None:
        """Makes it safe for the calling thread to query this device's fences."""

    def pool_for(self, dtype: torch.dtype, count: int, *, widens: bool = True) -> Pool:
        dtype = widened(dtype) if widens else dtype
        size = max(dtype.itemsize << (count - 1).bit_length(), 8)  # Whole words keep slots aligned.
        return self._pools.get((dtype, size)) or self._pools.setdefault(
            (dtype, size), Pool(self, dtype, size)
        )

    def snapshot_array(self, tensor: torch.Tensor) -> Slot:
        """Copies the tensor flattened, and in a `widened` dtype unless it is uint8."""
        pool = self.pool_for(tensor.dtype, tensor.numel(), widens=tensor.dtype is not torch.uint8)
        return self.snapshot(pool, tensor.numel(), _copy_array, tensor)

    def stamp(self, since: Stamp | None = None) -> Stamp:
        if not self.is_current():
            with self.selected():
                return self.stamp(since)
        if self.is_capturing():
            raise _refusal()
        try:
            slot = self._timing.free.pop()
        except IndexError:
            slot = self._grow(self._timing)
        stamp = Stamp(self, slot, since)
        slot.fence.record()
        return stamp

    def snapshot(self, pool: Pool, count: int, copy: Callable[[Slot, T], None], source: T) -> Slot:
        if not self.is_current():
            with self.selected():
                return self.snapshot(pool, count, copy, source)
        if self.is_capturing():
            raise _refusal()
        try:
            slot = pool.free.pop()
        except IndexError:
            slot = self._grow(pool)
        slot.count = count
        try:
            copy(slot, source)
        except Exception:  # torch refuses a copy before it queues one.
            slot.release()
            raise
        slot.fence.record()
        return slot

    def copy_scalars(self, slot: Slot, tensors: list[torch.Tensor]) -> None:
        """The tensors must have no dimensions, and share a dtype."""
        copy_stacked(slot, tensors)

    def refuse_if_capturing(self) -> None:
        with self.selected():
            if self.is_capturing():
                raise _refusal()

    def _grow(self, pool: Pool) -> Slot:
        self.slots.append(slot := Slot(pool, self.new_fence(timing=pool.dtype is None)))
        if pool.dtype is not None:
            # A tensor made in inference mode can't be written to outside it.
            with self._growing, torch.inference_mode(False):
                slot.memory = self._carve(pool.slot_bytes, pool.dtype)
            slot.memory.array.view("i8").fill(_UNWRITTEN)
        return slot

    def _carve(self, size: int, dtype: torch.dtype) -> Pinned:
        if size >= _BLOCK_BYTES:
            return self.pin(size).part(0, size, dtype)
        if self._block is None or self._block_used + size > _BLOCK_BYTES:
            self._block, self._block_used = self.pin(_BLOCK_BYTES), 0
        start = self._block_used
        self._block_used += size
        return self._block.part(start, size, dtype)


def _refusal() -> EventError:
    return EventError(
        "a device value or timer can't be logged during CUDA graph capture, as the graph's replays "
        "would not log it: emit the graph's outputs after replay"
    )


def copy_stacked(slot: Slot, tensors: list[torch.Tensor]) -> None:
    """Copies scalars with only torch's public calls, which takes three launches."""
    _copy_array(slot, torch.stack(tensors))


def _copy_array(slot: Slot, tensor: torch.Tensor) -> None:
    assert slot.memory is not None
    target = slot.memory.tensor[: tensor.numel()]
    target.copy_(tensor.reshape(-1).to(target.dtype), non_blocking=True)
