"""Copies hparams, tables and options as plain data."""

import argparse
import dataclasses
import enum
import math
import os
from collections.abc import Mapping, Sequence, Set
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec

from busylog.capture.copies import Copies, Values
from busylog.capture.scalars import LARGEST_INT, MAX_DEPTH, SMALLEST_INT, tensor_value
from busylog.config.tree import resolved
from busylog.devices.finding import is_tensor
from busylog.errors import EventError
from busylog.text import utf8

MAX_HPARAMS = 100_000
_MAX_LISTED_ELEMENTS = 1000


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


class PlainCopier:
    """Keeps every key: a value that is not plain data becomes a description of itself.

    A device scalar becomes a call that gives its value once `copies` have landed, if they are given.
    """

    def __init__(self, copies: Copies | None = None, limit: int = MAX_HPARAMS) -> None:
        self._copies, self._limit = copies, limit
        self._landed: Values = {}
        self._count = 0

    def mapping(self, values: object) -> dict[str, Any]:
        if _as_mapping(values) is None:
            raise EventError(
                "hparams must be a mapping, Namespace, dataclass or msgspec struct, "
                f"not {type(values).__name__}"
            )
        copied: dict[str, Any] = self._plain(values, ())
        return copied

    def _plain(self, value: Any, path: tuple[str, ...]) -> Any:
        self._count += 1
        if len(path) > MAX_DEPTH:
            raise EventError(f"{path[0]!r} is nested over {MAX_DEPTH} deep, or holds itself")
        if self._count > self._limit:
            raise EventError(f"an event may hold {self._limit:,} values, and {path[0]!r} takes it past that")
        value = resolved(value)
        if isinstance(value, enum.Enum):
            return utf8(value.value if isinstance(value.value, str) else value.name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return utf8(value)
        if isinstance(value, int):
            return int(value) if SMALLEST_INT <= value <= LARGEST_INT else str(value)
        if isinstance(value, float):
            return float(value)
        if (mapping := _as_mapping(value)) is not None:
            copied: dict[str, Any] = {}
            for key, item in mapping.items():
                name = utf8(key) if type(key) is str else str(self._plain(key, (*path, "a key")))
                while name in copied:  # 1 beside "1"
                    name += "_"
                copied[name] = self._plain(item, (*path, name))
            return copied
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray | range):
            items = sorted(value, key=str) if isinstance(value, Set) else value
            return [self._plain(item, (*path, str(index))) for index, item in enumerate(items)]
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            return self._array(value, path)
        return utf8(os.fsdecode(value) if isinstance(value, os.PathLike) else str(value))

    def _array(self, value: Any, path: tuple[str, ...]) -> Any:
        count = math.prod(value.shape)
        if is_tensor(value) and not value.is_cpu:
            if self._copies is not None and count == 1 and not value.is_meta and not value.is_complex():
                key = f"{path[0]} {self._count}"
                number = tensor_value(key, value, self._landed, key, self._copies)
                return partial(self._landed.get, key) if number is None else number
        elif count <= _MAX_LISTED_ELEMENTS:
            listed = value.tolist()  # NumPy's long double has no Python type, and stays as it is.
            return str(value) if type(listed) is type(value) else self._plain(listed, path)
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
