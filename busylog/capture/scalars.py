"""Checks named scalars and snapshots them: host values at once, device values through a pinned slot."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from decimal import Decimal
from math import inf, prod
from typing import TYPE_CHECKING, Any

from busylog.capture.checks import checked_name
from busylog.capture.copies import Copies, Values
from busylog.devices.finding import device_for, is_tensor, readable
from busylog.errors import EventError
from busylog.text import utf8

if TYPE_CHECKING:
    import torch

MAX_DEPTH = 32
SMALLEST_INT, LARGEST_INT = -(2**63), 2**64 - 1

EVENT_BYTES, VALUE_BYTES = 300, 100  # Estimates, for the budget, of what Python spends on each.

_tensor_types: set[type] = set()


def gather(
    source: object,
    prefix: str,
    values: Values,
    copies: Copies,
    vectors: Values | None = None,
    takes_text: bool = False,
    depth: int = 0,
) -> bool:
    """Adds the mapping's host values to `values`, with None in the place of each device value.

    Vectors are an error, unless `vectors` is there to take them. Returns whether all were Python numbers.
    """
    is_plain = True
    if type(source) is not dict and not isinstance(source, Mapping):
        raise EventError(f"metrics must be a mapping from names to scalars, not {type(source).__name__}")
    if depth > MAX_DEPTH:
        raise EventError(f"{prefix[:80]!r} is nested over {MAX_DEPTH} deep, or holds itself")
    for name, value in source.items():
        if type(name) is not str or not name or not name.isascii():
            # Integers are common below the top, as in accuracy by class.
            name = str(name) if (depth or prefix) and type(name) is int else checked_name(name)
        if prefix:
            name = prefix + name
        if (kind := type(value)) is float:
            pass
        elif kind is int:
            value = _integer(value)
        else:
            is_plain = False
            if kind in _tensor_types and value.is_cpu and not value.ndim:
                value = value.tolist()  # Unlike .item(), this keeps the GIL.
                if type(value) is not float:
                    value = _host_number(name, value)
            elif value is None:
                continue
            elif takes_text and isinstance(value, str):
                value = utf8(value)
            elif vectors is not None and (kind in (list, tuple) or prod(getattr(value, "shape", ())) != 1):
                vectors[name], value = value, None
            elif kind in _tensor_types or is_tensor(value):
                value = tensor_value(name, value, values, copies)
            elif isinstance(value, Mapping):
                gather(value, name + "/", values, copies, vectors, takes_text, depth + 1)
                continue
            else:
                value = _host_number(name, value)
        if name in values:
            raise EventError(f"{name!r} is given twice in one event")
        values[name] = value
    return is_plain


def as_stored(values: Values) -> Values:
    """Converts, off the caller's thread, the booleans and huge integers of `emit`'s quickest path."""
    for value in values.values():
        if type(value) is not float and not (type(value) is int and SMALLEST_INT <= value <= LARGEST_INT):
            return {name: _host_number(name, value) for name, value in values.items()}
    return values


def tensor_value(name: str, tensor: torch.Tensor, into: Values, copies: Copies) -> int | float | None:
    """The value, or None if it is on a device: then it lands in `into` later."""
    if not hasattr(tensor, "placements"):
        _tensor_types.add(type(tensor))
    tensor = readable(name, tensor)
    if tensor.numel() != 1:
        raise _not_a_scalar(name, tuple(tensor.shape))
    device = device_for(tensor.device)
    if tensor.ndim:
        tensor = tensor.reshape(())
    if device is None:
        return _host_number(name, tensor.tolist())
    copies.add_scalar(device, tensor, into, name)
    return None


def _integer(value: int) -> int | float:
    if SMALLEST_INT <= value <= LARGEST_INT:
        return value
    # A count of FLOPs soon passes 64 bits, and the nearest float serves.
    return float(value) if abs(value) <= sys.float_info.max else inf if value > 0 else -inf


def _host_number(name: str, value: Any) -> int | float:
    if hasattr(value, "__array__") and hasattr(value, "shape") and not isinstance(value, str | bytes):
        if prod(value.shape) != 1:
            raise _not_a_scalar(name, tuple(value.shape))
        value = value.__array__().item()
    if isinstance(value, numbers.Integral):
        return _integer(int(value))
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    hint = ": log it with Text" if isinstance(value, str) else ""
    raise EventError(f"{name!r} must be a real number, not {type(value).__name__}{hint}")


def _not_a_scalar(name: str, shape: tuple[int, ...]) -> EventError:
    return EventError(f"{name!r} must be a scalar, but has shape {shape}: reduce it first, as with .mean()")


def size_of(values: Values) -> int:
    return EVENT_BYTES + VALUE_BYTES * len(values) + len("".join(values))
