"""What outputs and parameters both need to know of a tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
uncompiled: Callable[[F], F] = torch.compiler.disable


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def own_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's part of the tensor, cut off from autograd."""
    tensor = tensor.detach()
    part: torch.Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def has_plain_numbers(tensor: Any) -> bool:
    """Whether the tensor holds floats of 16 bits or more that are not waiting to be summed over ranks."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2 or tensor.is_meta or tensor.is_nested:
        return False
    return not (is_distributed(tensor) and any(each.is_partial() for each in tensor.placements))


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type to sum in, as half precision would overflow."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def table(shape: tuple[int, ...], value: float, place: torch.device) -> torch.Tensor:
    dtype = torch.float32 if place.type == "mps" else torch.float64
    with torch.inference_mode(False):  # Else it couldn't be written to outside that mode.
        return torch.full(shape, value, dtype=dtype, device=place)


class Switch:
    """Whether the present step is measured. Compiled code has a graph for each answer.

    A CUDA graph measures even when this is off, as its replays run no Python.
    """

    def __init__(self, place: torch.device) -> None:
        self.is_on = True
        self.move_to(place)

    def move_to(self, place: torch.device) -> None:
        self.place = place
        self.may_capture = place.type == "cuda"

    def is_capturing(self) -> bool:
        return self.may_capture and torch.cuda.is_current_stream_capturing()
