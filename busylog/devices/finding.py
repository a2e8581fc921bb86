"""Finds the `Device` for a tensor or a timer, without importing torch into a script that hasn't."""

from __future__ import annotations

import sys
import time
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

from busylog._base.warner import Warner
from busylog.devices.torch_internals import gpu_use_test, is_in_transform
from busylog.errors import EventError

if TYPE_CHECKING:
    import torch

    from busylog.devices.slots import Device

# Pools belong to the process, so a second bus needs no second warm-up.
known: dict[torch.device, Device | None] = {}
_warn = Warner()


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def device_for(place: torch.device) -> Device | None:
    """Returns None for the CPU, and for any device without fences, whose tensors must be waited for."""
    try:
        return known[place]
    except KeyError:
        pass
    device = None
    if place.type == "cuda":
        from busylog.devices.cuda import CudaDevice

        device = CudaDevice(place.index)
    elif place.type != "cpu":
        _warn(f"values on {place.type} devices are read by waiting for the device, and timed on the host")
    return known.setdefault(place, device)


def device_to_time(wanted: str | int | torch.device | None) -> Device | None:
    """By default, the GPU that the script uses. GPU 0 is every thread's default, so it may not be that."""
    if wanted is not None:
        return None if wanted == "cpu" else device_for(_place_of(wanted))
    try:
        if not (cuda := sys.modules["torch.cuda"]).is_initialized():
            return None
    except (KeyError, AttributeError):  # The script has no torch, or is still importing it.
        return None
    index = cuda.current_device()
    if index == 0 and (count := cuda.device_count()) > 1:
        used = tuple(filter(gpu_use_test(), range(count))) or (0,)
        index = used[0] if len(used) == 1 else _fullest(used, int(time.monotonic()))
    return known.get(place := _gpu(index)) or device_for(place)


def _place_of(wanted: str | int | torch.device) -> torch.device:
    import torch

    place = torch.device(wanted)
    return _gpu(torch.cuda.current_device()) if place.type == "cuda" and place.index is None else place


@cache
def _gpu(index: int) -> torch.device:
    place: torch.device = sys.modules["torch"].device("cuda", index)
    return place


@lru_cache(1)
def _fullest(indices: tuple[int, ...], second: int) -> int:
    """Returns the GPU with most memory in use. `second` expires the cache, as torch takes 0.25 ms a GPU."""
    return max(indices, key=sys.modules["torch"].cuda.memory_allocated)


def peak_memory() -> int | None:
    device: Any = device_to_time(None)
    return None if device is None else sys.modules["torch"].cuda.max_memory_allocated(device.place)


def readable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's real values, cut off from its autograd graph."""
    if hasattr(tensor, "placements"):
        shared: Any = tensor
        if not all(placement.is_replicate() for placement in shared.placements):
            raise EventError(
                f"{name!r} is a DTensor of which this rank holds only a part: "
                "call .full_tensor() on every rank, and log that"
            )
        tensor = shared.to_local()
    if tensor.is_meta:
        raise EventError(f"{name!r} is a tensor on the meta device, which holds no values")
    if tensor.is_complex():
        raise EventError(f"{name!r} is complex: log its .real, .imag or .abs()")
    return tensor.detach() if tensor.requires_grad else tensor


def blame_transform(error: RuntimeError) -> None:
    """Raises a plainer error if reading a tensor failed inside `torch.vmap` or the like."""
    if is_in_transform():
        raise EventError(
            "a tensor can't be logged from inside torch.vmap or another torch.func transform: "
            "return it from the function, and log the result"
        ) from error
