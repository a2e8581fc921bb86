"""Checks named scalars and snapshots them: host values at once, device values through a pinned slot."""

from __future__ import annotations

import numbers
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from math import inf, prod
from typing import TYPE_CHECKING, Any

from busylog.capture.checks import checked_prefix
from busylog.capture.copies import Copies, Values
from busylog.capture.names import KnownNames, Names, full_name, given_twice
from busylog.devices.finding import device_for, is_tensor, readable
from busylog.errors import EventError
from busylog.journal.layouts import Layout, layout_of
from busylog.journal.records import Row, Span, row_of
from busylog.text import utf8

if TYPE_CHECKING:
    import torch

MAX_DEPTH = 32
SMALLEST_INT, LARGEST_INT = -(2**63), 2**64 - 1

_LETTERS: dict[type, str] = {float: "d", int: "q", bool: "q"}
"""The `struct` letter for each immutable type of number. NumPy's types are added as they are met."""
_NUMPY_LETTERS = {"float16": "f", "float32": "f", "float64": "d", "uint64": "Q"} | dict.fromkeys(
    ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), "q"
)
_tensor_types: set[type] = set()


def snapshot(
    known: KnownNames, source: Any, prefix: object, axis: str, takes_vectors: bool = False
) -> tuple[Names, Sequence[Any], Layout | None, Copies | None]:
    """Returns the names, the current values, the layout if their types are as last time, and any copies.

    A value on a device is None until the copies land. A value that was given as None stays None.
    """
    if type(source) is not dict:
        _check_mapping(source)
        source = dict(source.items())
    values = None
    for first in source:  # The quickest way to the first key.
        try:
            names = known.by_first[first]
            if len(source) == names.count and axis == names.axis and prefix == names.prefix:
                values = names.values_of(source)
        except KeyError:
            pass
        break
    if values is None:
        names = known.find([*source], prefix, axis)
        values = names.values_of(source)
    types, layout = names.usual
    if not names.had_tensors and [*map(type, values)] == types:
        return names, values, layout, None
    # Unlike .item(), .tolist() keeps the GIL.
    row = [v.tolist() if type(v) in _tensor_types and v.is_cpu and not v.ndim else v for v in values]
    if [*map(type, row)] == types:
        return names, row, layout, None
    copies = Copies()
    for index, value in enumerate(row):
        if (kind := type(value)) in _LETTERS or value is None:
            continue
        name = names.full[index]
        if kind is dict or (kind not in _tensor_types and isinstance(value, Mapping)):
            return snapshot(known, flattened(source, checked_prefix(prefix), {}), None, axis, takes_vectors)
        if takes_vectors and (kind in (list, tuple) or prod(getattr(value, "shape", ())) != 1):
            from busylog.capture.arrays import Array

            row[index] = Array(name, value)
            copies.add(row[index])
        else:
            row[index] = _number(name, value, row, index, copies)
    names.had_tensors = not _tensor_types.isdisjoint(map(type, values))
    if copies.size:
        return names, row, None, copies
    _note_types(names, row)
    return names, row, None, None


def _note_types(names: Names, values: Sequence[Any]) -> Layout | None:
    if (types := [*map(type, values)]) != (usual := names.usual)[0]:
        letters = "".join([_LETTERS.get(kind, "") for kind in types])
        is_whole = len(letters) == names.count > 0
        names.usual = usual = (types, layout_of(names.axis, names.full, letters) if is_whole else None)
    return usual[1]


def packed(
    names: Names, values: Sequence[Any], time: float, step: int, span: Span | None = None
) -> Row | None:
    """Makes a row of the values that `snapshot` gave, once they have landed. None if there is no value."""
    if layout := _note_types(names, values):
        with suppress(struct.error):  # An integer has 64 bits or more.
            return Row(time, layout, step, layout.pack(*values), span)
    pairs = zip(names.full, values, strict=True)
    kept = {name: host_number(name, value) for name, value in pairs if value is not None}
    return row_of(time, names.axis, step, kept, span) if kept else None


def gather(source: object, values: Values, copies: Copies, takes_text: bool = False) -> None:
    """Snapshots a few named scalars into `values`, for events such as `HParams` and `Progress`."""
    for name, value in flattened(source, "", {}).items():
        if takes_text and isinstance(value, str):
            values[name] = utf8(value)
        else:
            values[name] = _number(name, value, values, name, copies)


def flattened(source: Any, prefix: str, flat: Values, depth: int = 0) -> Values:
    """Adds the values to `flat` by their checked, full names, and skips any that is None."""
    if depth > MAX_DEPTH:
        raise EventError(f"{prefix[:80]!r} is nested over {MAX_DEPTH} deep, or holds itself")
    if type(source) is not dict:
        _check_mapping(source)
    for key, value in source.items():
        name = prefix + key if type(key) is str and key and key.isascii() else full_name(prefix, key)
        if type(value) is not float and (type(value) is dict or isinstance(value, Mapping)):
            flattened(value, name + "/", flat, depth + 1)
        elif name in flat and value is not None:
            raise given_twice(name)
        elif value is not None:
            flat[name] = value
    return flat


def _check_mapping(source: object) -> None:
    if not isinstance(source, Mapping):
        raise EventError(f"metrics must be a mapping from names to scalars, not {type(source).__name__}")


def _number(name: str, value: Any, into: Any, key: str | int, copies: Copies) -> int | float | None:
    if type(value) is float:
        return value
    if type(value) in _tensor_types or is_tensor(value):
        return tensor_value(name, value, into, key, copies)
    if type(value).__module__ == "numpy" and (letter := _NUMPY_LETTERS.get(type(value).__name__)):
        _LETTERS[type(value)] = letter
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
