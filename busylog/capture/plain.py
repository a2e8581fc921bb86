"""Copies hparams, tables and options as plain data."""

import enum
import math
import numbers
import os
import re
from collections import UserString, deque
from collections.abc import Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from functools import partial
from types import ModuleType
from typing import Any

from busylog._base import masking
from busylog._base.text import counted, utf8
from busylog.capture.checks import is_sparse
from busylog.capture.copies import Copies, Values
from busylog.capture.objects import (
    attributes_of,
    fields_of,
    is_torchs,
    items_of,
    name_of,
    properties_of,
    unreadable,
)
from busylog.capture.scalars import LARGEST_INT, MAX_DEPTH, SMALLEST_INT, tensor_value
from busylog.config.tree import resolved_where_possible
from busylog.devices.finding import is_tensor
from busylog.errors import EventError

MAX_HPARAMS = 100_000
_MAX_LISTED_ELEMENTS = 1000
_MAX_DESCRIPTION = 200
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

Keys = tuple[str, ...]


class PlainCopier:
    """Keeps every key: a value that is not plain data becomes its fields, or a description of itself.

    It goes level by level, so that what the limit cuts off is the deepest or the largest.
    A device scalar becomes a call that gives its value once `copies` have landed, if they are given.
    """

    def __init__(self, copies: Copies | None = None, limit: int = MAX_HPARAMS) -> None:
        self._copies, self._room = copies, limit
        self._landed: Values = {}
        self._device_scalars = 0
        self._waiting: deque[tuple[Any, Any, Keys, tuple[Any, ...]]] = deque()
        """The containers still to fill, each with its contents, its path and the objects that enclose it."""
        self.past_limits: list[Keys] = []
        self.shortened: list[Keys] = []
        """The paths of values that were replaced by an incomplete description."""

    def mapping(self, values: object) -> dict[str, Any]:
        copied = self.copy(attributes_of(values) if isinstance(values, ModuleType) else values)
        if not isinstance(copied, dict):
            raise EventError(
                f"hparams must be a mapping or an object with up to {MAX_HPARAMS:,} settings in it, "
                f"not {type(values).__name__}. To log its description, give it a key"
            )
        return copied

    def copy(self, value: object) -> Any:
        result = self._started(value, (), ())
        while self._waiting:
            copied, source, path, within = self._waiting.popleft()
            if isinstance(copied, list):
                copied += [self._started(item, (*path, str(at)), within) for at, item in enumerate(source)]
                continue
            for key, item in source:
                name = utf8(key) if type(key) is str else _as_key(key)
                while name in copied:  # Keys such as 1 and "1" would collide.
                    name += "_"
                copied[name] = self._started(item, (*path, name), within)
        return result

    def _started(self, value: Any, path: Keys, within: tuple[Any, ...]) -> Any:
        """Returns the value's copy. A mapping or a list comes back empty, and `copy` fills it later."""
        try:
            return self._plain(value, path, within)
        except Exception as error:
            self.shortened.append(path)
            return unreadable(error)

    def _plain(self, value: Any, path: Keys, within: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is str:
            return utf8(value)
        if isinstance(value, enum.Enum):
            return utf8(value.value if isinstance(value.value, str) else value.name or str(value))
        if hasattr(kind, "get_secret_value"):
            return masking.MASK
        if isinstance(value, str | os.PathLike):
            return utf8(os.fsdecode(value))
        if isinstance(value, int):
            return int(value) if SMALLEST_INT <= value <= LARGEST_INT else str(value)
        if hasattr(kind, "tolist") and hasattr(kind, "shape"):
            return self._array(value, path, within)
        if isinstance(value, numbers.Real | Decimal):
            return float(value)
        if kind.__name__ in ("NAType", "NaTType"):  # pandas's missing values.
            return None
        if any(value is outer for outer in within):
            return f"the {kind.__name__} that holds this"
        if kind is list:
            return self._opened(value, value, path, within)
        inside = resolved_where_possible(value)
        if (fields := fields_of(inside)) is not None:
            if properties := properties_of(inside):
                fields = dict(items_of(fields))
                fields |= {name: item for name, item in properties.items() if name not in fields}
            return self._opened(value, fields, path, within)
        is_text_or_data = isinstance(inside, bytes | bytearray | range | UserString) or is_torchs(kind)
        if isinstance(inside, Sequence | Set | ValuesView) and not is_text_or_data:
            return self._opened(value, inside, path, within)
        return self._description(value, path)

    def _opened(self, value: Any, contents: Any, path: Keys, within: tuple[Any, ...]) -> Any:
        if len(contents) > self._room or len(path) >= MAX_DEPTH:
            self.past_limits.append(path)
            return f"{type(value).__name__} of {counted(len(contents), 'value')}"
        self._room -= len(contents)
        is_mapping = isinstance(contents, Mapping)
        ordered = sorted(contents, key=str) if isinstance(contents, Set) else contents
        source = list(items_of(contents) if is_mapping else ordered)
        copied: Any = {} if is_mapping else []
        self._waiting.append((copied, source, path, (*within, value)))
        return copied

    def _description(self, value: Any, path: Keys) -> str:
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            return name_of(value)
        if hasattr(type(value), "shape") and hasattr(type(value), "columns"):
            return self._shape(value, path)
        whole = masking.masked(str(value))  # Before it is cut, which could hide that a part is secret.
        text = " ".join(_ADDRESS.sub("", whole).split())  # An address would differ between equal runs.
        text = text if len(text) <= _MAX_DESCRIPTION else text[: _MAX_DESCRIPTION - 3] + "..."
        if text != whole:
            self.shortened.append(path)
        return utf8(text)

    def _array(self, value: Any, path: Keys, within: tuple[Any, ...]) -> Any:
        count = math.prod(value.shape)
        if is_tensor(value) and (not value.is_cpu or is_sparse(value)):
            is_scalar = count == 1 and not (value.is_meta or value.is_complex() or is_sparse(value))
            if self._copies is not None and is_scalar:
                self._device_scalars += 1
                key = f"{path[0]} {self._device_scalars}"
                number = tensor_value(key, value, self._landed, self._copies)
                return partial(self._landed.get, key) if number is None else number
        elif count <= _MAX_LISTED_ELEMENTS:
            is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
            listed = (value.astype(str) if is_time else value).tolist()  # Else nanoseconds are a bare count.
            if type(listed) is type(value):  # NumPy's long double has no Python type.
                return float(value) if isinstance(value, numbers.Real) else str(value)
            return self._plain(listed, path, within)
        return self._shape(value, path)

    def _shape(self, value: Any, path: Keys) -> str:
        self.shortened.append(path)
        return f"{type(value).__name__} of shape {tuple(value.shape)}"


def _as_key(key: Any) -> str:
    if isinstance(key, tuple | frozenset | enum.Enum | type) or hasattr(key, "tolist"):
        key = PlainCopier().copy(key)
    return utf8(str(key))
