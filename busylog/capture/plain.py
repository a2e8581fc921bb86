"""Copies hparams and users' own events as plain data."""

import argparse
import dataclasses
import enum
import math
import os
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import msgspec

from busylog.capture.scalars import LARGEST_INT, MAX_DEPTH, SMALLEST_INT, OnDevices, tensor_value
from busylog.config.tree import resolved
from busylog.devices.finding import device_for, is_tensor
from busylog.errors import EventError
from busylog.events import Event
from busylog.journal.restore import decode_as
from busylog.text import utf8

MAX_HPARAMS = 100_000
_MAX_LISTED_ELEMENTS = 1000


@dataclasses.dataclass
class DeviceValue:
    """Stands in for a device scalar, which arrives later under `key`."""

    key: str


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
    """Keeps every key: a value that is not plain data becomes a description of itself."""

    def __init__(self, on_devices: OnDevices, limit: int = MAX_HPARAMS) -> None:
        self._on_devices, self._limit = on_devices, limit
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
            if count == 1 and not value.is_meta and not value.is_complex():
                key = f"\0{self._count}"
                number = tensor_value(key, value, self._on_devices)
                return DeviceValue(key) if number is None else number
        elif count <= _MAX_LISTED_ELEMENTS:
            listed = value.tolist()  # NumPy's long double has no Python type, and stays as it is.
            return str(value) if type(listed) is type(value) else self._plain(listed, path)
        return f"{type(value).__name__} of shape {tuple(value.shape)}"


def with_device_values(value: Any, arrived: dict[str, Any]) -> Any:
    """Takes each stand-in's value out of `arrived`."""
    if isinstance(value, DeviceValue):
        return arrived.pop(value.key, None)
    if isinstance(value, dict):
        return {key: with_device_values(item, arrived) for key, item in value.items()}
    if isinstance(value, list):
        return [with_device_values(item, arrived) for item in value]
    return value


def _encode_other(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return utf8(os.fsdecode(value))
    if is_tensor(value) and device_for(value.device) is not None:
        raise TypeError("reading a device tensor would wait for the device, so log it with Metrics")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not plain data")


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError)


def encode_users_event(event: Event) -> bytes:
    """Also reads it back, so that a field of the wrong type raises here and not in a subscriber."""
    try:
        encoded = _encode(event)
        decode_as(type(event), encoded)
    except (*_UNENCODABLE, NameError, msgspec.DecodeError) as error:
        raise EventError(f"{type(event).__name__}{_field_at_fault(event)} can't be logged: {error}") from None
    return encoded


def _field_at_fault(event: Event) -> str:
    for name, value in msgspec.structs.asdict(event).items():
        try:
            _encode(value)
        except _UNENCODABLE:
            return f".{name}"
    return ""
