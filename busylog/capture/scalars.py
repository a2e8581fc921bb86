"""What counts as a scalar, and how one is turned into a plain number."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from decimal import Decimal
from math import inf, prod
from typing import TYPE_CHECKING, Any

from busylog._base.text import utf8
from busylog.capture.copies import Copies, Values
from busylog.capture.names import full_name, given_twice
from busylog.devices.finding import device_for, is_tensor, readable
from busylog.errors import EventError

if TYPE_CHECKING:
    import torch

MAX_DEPTH = 32
SMALLEST_INT, LARGEST_INT = -(2**63), 2**64 - 1

LETTERS: dict[type, str] = {float: "d", int: "q", bool: "q", type(None): ""}
"""The `struct` letter for each type that can't change, and so needs no copy. NumPy's are added when met."""
_NUMPY_LETTERS = {"float16": "f", "float32": "f", "float64": "d", "uint64": "Q"} | dict.fromkeys(
    ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), "q"
)


def is_ready(name: str, value: Any) -> bool:
    """Whether a plan can take this value as it is, and so any other of the same type and sort."""
    if is_tensor(value):
        if value.ndim or hasattr(value, "placements"):
            return False
        torch = sys.modules["torch"]
        is_plain_on_host = value.is_cpu and type(value) in (torch.Tensor, torch.nn.Parameter)
        return device_for(readable(name, value).device) is not None or is_plain_on_host
    if type(value).__module__ == "numpy" and (letter := _NUMPY_LETTERS.get(type(value).__name__)):
        LETTERS[type(value)] = letter
    return type(value) in LETTERS


def is_masked(value: Any) -> bool:
    """Whether it is a single value that NumPy masks. Read as a number, it would give what the mask hides."""
    is_masked_array = isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))
    return is_masked_array and value.size == 1 and value.ravel().tolist() == [None]


def made_ready(name: str, value: Any, takes_vectors: bool = False) -> Any:
    """Returns a number, a tensor of no dimensions on a device, an `Array`, or None for a masked value.

    None and mappings stay.
    """
    if type(value) in LETTERS or isinstance(value, Mapping):
        return value
    if takes_vectors and (type(value) in (list, tuple) or prod(getattr(value, "shape", ())) != 1):
        from busylog.capture.arrays import Array

        return Array(name, value)
    if not is_tensor(value):
        return None if is_masked(value) else host_number(name, value)
    tensor = readable(name, value)
    if tensor.numel() != 1:
        raise _not_a_scalar(name, tuple(tensor.shape))
    if tensor.ndim:
        tensor = tensor.reshape(())
    return host_number(name, tensor.tolist()) if device_for(tensor.device) is None else tensor


def gather(source: object, values: Values, copies: Copies, prefix: str = "", depth: int = 0) -> None:
    """Snapshots a few named scalars and texts into `values`, for events such as `HParams` and `Progress`."""
    check_depth(prefix, depth)
    for key, value in as_dict(source).items():
        name = full_name(prefix, key)
        if isinstance(value, Mapping):
            gather(value, values, copies, name + "/", depth + 1)
        elif value is None or is_masked(value):
            continue
        elif name in values:
            raise given_twice(name)
        elif isinstance(value, str):
            values[name] = utf8(value)
        elif is_tensor(value):
            values[name] = tensor_value(name, value, values, copies)
        else:
            values[name] = host_number(name, value)


def as_dict(source: object) -> dict[Any, Any]:
    if not isinstance(source, Mapping):
        raise EventError(f"metrics must be a mapping from names to scalars, not {type(source).__name__}")
    return dict(source.items())


def check_depth(prefix: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise EventError(f"{prefix[:80]!r} is nested over {MAX_DEPTH} deep, or holds itself")


def tensor_value(name: str, tensor: torch.Tensor, into: Values, copies: Copies) -> int | float | None:
    """The value, or None if it is on a device: then it lands in `into[name]` later."""
    value: int | float | torch.Tensor = made_ready(name, tensor)
    if isinstance(value, int | float):
        return value
    copies.add_scalar(value, into, name)
    return None


def host_number(name: str, value: Any) -> int | float:
    """Returns the value as a plain float, or as an int of up to 64 bits."""
    if type(value) not in (int, float) and hasattr(value, "__array__") and hasattr(value, "shape"):
        if prod(value.shape) != 1:
            raise _not_a_scalar(name, tuple(value.shape))
        value = value.__array__().item()
    if type(value) is float:
        return value
    if type(value) is int or isinstance(value, numbers.Integral):
        if SMALLEST_INT <= (whole := int(value)) <= LARGEST_INT:
            return whole
        # A count of FLOPs soon passes 64 bits, and the nearest float serves.
        return float(whole) if abs(whole) <= sys.float_info.max else inf if whole > 0 else -inf
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    hint = ": log it with Text" if isinstance(value, str) else ""
    raise EventError(f"{name!r} must be a real number, not {type(value).__name__}{hint}")


def _not_a_scalar(name: str, shape: tuple[int, ...]) -> EventError:
    return EventError(f"{name!r} must be a scalar, but has shape {shape}: reduce it first, as with .mean()")
