"""Finds the `Device` for a tensor or a timer, without importing torch into a script that hasn't."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from busylog.errors import EventError
from busylog.warner import Warner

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


def _gpu_in_use() -> torch.device | None:
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    from busylog.devices.cuda import device_in_use

    return device_in_use()


def device_to_time(wanted: str | int | torch.device | None) -> Device | None:
    if wanted == "cpu":
        return None
    if wanted is None:
        return None if (place := _gpu_in_use()) is None else device_for(place)
    import torch

    place = torch.device(wanted)
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", torch.cuda.current_device())
    return device_for(place)


def peak_memory() -> int | None:
    return None if (place := _gpu_in_use()) is None else sys.modules["torch"].cuda.max_memory_allocated(place)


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
    if getattr(sys.modules.get("torch._C"), "_are_functorch_transforms_active", bool)():
        raise EventError(
            "a tensor can't be logged from inside torch.vmap or another torch.func transform: "
            "return it from the function, and log the result"
        ) from error
