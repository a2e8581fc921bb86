"""What outputs and parameters both need to know of a tensor."""

from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch

from busylog.model.torch_internals import count_compiled_graphs

F = TypeVar("F", bound=Callable[..., Any])
uncompiled: Callable[[F], F] = torch.compiler.disable
PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def own_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's part of the tensor, cut off from autograd."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    part: torch.Tensor = tensor if type(tensor) in PLAIN or not is_distributed(tensor) else tensor.to_local()
    return part


def has_plain_numbers(tensor: Any) -> bool:
    """Whether the tensor holds floats of 16 bits or more that are not waiting to be summed over ranks."""
    if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.is_nested:
        return False
    is_spread = type(tensor) not in PLAIN and is_distributed(tensor)
    return not (is_spread and any(each.is_partial() for each in tensor.placements))


def is_measurable(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and has_plain_numbers(value) and value.layout is torch.strided


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type to sum in, as half precision would overflow."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def table(shape: tuple[int, ...], value: float, place: torch.device) -> torch.Tensor:
    dtype = torch.float32 if place.type == "mps" else torch.float64
    with torch.inference_mode(False):  # Else it couldn't be written to outside that mode.
        return torch.full(shape, value, dtype=dtype, device=place)


class Switch:
    """How the present step is measured: not at all, by norms alone, or in full.

    Compiled code has a graph for each answer. A CUDA graph always measures in full, as replays run no Python.
    """

    def __init__(self, place: torch.device) -> None:
        self.is_on = self.is_full = True
        self.trusts_versions = True
        """Whether a tensor whose version is the same has the same values. A custom kernel can break that."""
        self._graphs: int | None = count_compiled_graphs()
        self.move_to(place)

    def move_to(self, place: torch.device) -> None:
        self.place = place
        self.may_capture = place.type == "cuda"

    def is_capturing(self) -> bool:
        return self.may_capture and torch.cuda.is_current_stream_capturing()

    def note_folds(self) -> None:
        self._graphs = None

    @property
    def may_have_folds(self) -> bool:
        """False for as long as all is eager, so that the tape alone has the measurements."""
        return self._graphs != count_compiled_graphs()
