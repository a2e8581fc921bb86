"""Checks named scalars and snapshots them: host values at once, device values through a pinned slot."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from math import inf, prod
from types import NoneType
from typing import TYPE_CHECKING, Any

from busylog.capture.checks import checked_prefix
from busylog.capture.copies import Copies, Values
from busylog.capture.names import KnownNames, Names, full_name, given_twice, learn
from busylog.devices.finding import device_for, is_tensor, readable
from busylog.errors import EventError
from busylog.text import utf8

if TYPE_CHECKING:
    import torch

MAX_DEPTH = 32
SMALLEST_INT, LARGEST_INT = -(2**63), 2**64 - 1

LETTERS: dict[type, str] = {float: "d", int: "q", bool: "q"}
"""How each type of number that can't change is stored. NumPy's are added as they are met."""
_NUMPY_LETTERS = {"float16": "f", "float32": "f", "float64": "d", "uint64": "Q"} | dict.fromkeys(
    ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), "q"
)
_plain_types: set[type] = {*LETTERS, NoneType}
_are_plain = _plain_types.issuperset
_tensor_types: set[type] = set()


def snapshot(
    known: KnownNames, source: Any, prefix: object, takes_vectors: bool = False
) -> tuple[Names, Sequence[Any], Copies | None]:
    """The mapping's names, and its values as they are now. One on a device is None until the copies land."""
    values = (*(source if type(source) is dict else _mapping(source)).values(),)
    try:
        names = known[(prefix, *source)]
    except (KeyError, TypeError):
        names = learn(known, prefix, source)
    if _are_plain(map(type, values)):
        return names, values, None
    # Unlike .item(), .tolist() keeps the GIL.
    row = [v.tolist() if type(v) in _tensor_types and v.is_cpu and not v.ndim else v for v in values]
    if _are_plain(map(type, row)):
        return names, row, None
    copies = Copies()
    for index, (name, value) in enumerate(zip(names.full, row, strict=True)):
        if type(value) in _plain_types:
            continue
        if type(value) not in _tensor_types and isinstance(value, Mapping):
            return snapshot(known, flattened(source, checked_prefix(prefix)), None, takes_vectors)
        if takes_vectors and (type(value) in (list, tuple) or prod(getattr(value, "shape", ())) != 1):
            from busylog.capture.arrays import Array

            row[index] = Array(name, value)
            copies.add(row[index])
        else:
            row[index] = _number(name, value, row, index, copies)
    return names, row, copies


def gather(source: object, values: Values, copies: Copies, takes_text: bool = False) -> None:
    """As `snapshot`, for the few scalars that another kind of event holds by name."""
    for name, value in flattened(source, "").items():
        if takes_text and isinstance(value, str):
            values[name] = utf8(value)
        else:
            values[name] = _number(name, value, values, name, copies)


def flattened(source: object, prefix: str, depth: int = 0) -> Values:
    """By checked, full names, and without None."""
    if depth > MAX_DEPTH:
        raise EventError(f"{prefix[:80]!r} is nested over {MAX_DEPTH} deep, or holds itself")
    flat: Values = {}
    for key, value in _mapping(source).items():
        name = full_name(prefix, key)
        if type(value) is not float and isinstance(value, Mapping):
            more = flattened(value, name + "/", depth + 1)
            if not flat.keys().isdisjoint(more):
                raise given_twice(min(flat.keys() & more))
            flat |= more
        elif value is not None:
            if name in flat:
                raise given_twice(name)
            flat[name] = value
    return flat


def _mapping(source: object) -> Mapping[Any, Any]:
    if type(source) is dict or isinstance(source, Mapping):
        return source
    raise EventError(f"metrics must be a mapping from names to scalars, not {type(source).__name__}")


def _number(name: str, value: Any, into: Any, key: str | int, copies: Copies) -> int | float | None:
    if type(value) is float:
        return value
    if type(value) in _tensor_types or is_tensor(value):
        return tensor_value(name, value, into, key, copies)
    if type(value).__module__ == "numpy" and (letter := _NUMPY_LETTERS.get(type(value).__name__)):
        LETTERS[type(value)] = letter
        _plain_types.add(type(value))
    return host_number(name, value)


def tensor_value(
    name: str, tensor: torch.Tensor, into: Any, key: str | int, copies: Copies
) -> int | float | None:
    """The value, or None if it is on a device: then it lands in `into[key]` later."""
    if type(tensor) not in _tensor_types and not hasattr(tensor, "placements"):
        _tensor_types.add(type(tensor))
    tensor = readable(name, tensor)
    if tensor.numel() != 1:
        raise _not_a_scalar(name, tuple(tensor.shape))
    device = device_for(tensor.device)
    if tensor.ndim:
        tensor = tensor.reshape(())
    if device is None:
        return host_number(name, tensor.tolist())
    copies.add_scalar(device, tensor, into, key)
    return None


def host_number(name: str, value: Any) -> int | float:
    """As a float of Python's own, or an integer of up to 64 bits."""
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
