"""Checks whole arrays, and snapshots each in one copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from busylog.capture.copies import Copies
from busylog.devices.finding import device_for, is_tensor, readable
from busylog.errors import EventError

if TYPE_CHECKING:
    import torch


def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


@cache
def _letter_for(dtype: Any) -> str:
    if "float" in _name_of(dtype):
        return "f" if dtype.itemsize <= 4 else "d"
    return "Q" if _name_of(dtype) == "uint64" else "q"


def dense(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor as `readable` does, and converts one that is sparse or quantized."""
    tensor = readable(name, tensor)
    if tensor.is_nested:
        raise EventError(f"{name!r} is a nested tensor: log its .values(), or pad it")
    if tensor.layout is not sys.modules["torch"].strided:
        return tensor.to_dense()
    return tensor.dequantize() if tensor.is_quantized else tensor


def _with_masks(data: Any) -> Any:
    """Makes a masked array of a list that has any inside, as `np.asarray` would lose their masks."""
    if data is np.ma.masked:
        return np.ma.masked_array(False, True)  # It is a float, and would make floats of integers beside it.
    if isinstance(data, list | tuple) and _has_any(data, list, tuple, np.ma.MaskedArray):
        parts = list(map(_with_masks, data))
        return np.ma.stack(parts) if _has_any(parts, np.ma.MaskedArray) else data
    return data


def _has_any(items: Iterable[Any], *kinds: type) -> bool:
    return any(issubclass(kind, kinds) for kind in set(map(type, items)))


class Array:
    """A tensor, array or list of real numbers. Nothing is copied until `snapshot`."""

    mask: NDArray[np.bool_] | None = None
    """Which values are masked, if any are, as a flat array. Those read as 0."""

    def __init__(self, name: str, data: Any) -> None:
        self._device = None
        if is_tensor(data):
            self._data: Any = dense(name, data)
            self._device = device_for(self._data.device)
        elif isinstance(data, list | tuple) and data and is_tensor(data[0]):
            raise EventError(f"{name!r} is a list of tensors: torch.stack them")
        else:
            try:
                if type(data) is not np.ndarray and "numpy.ma" in sys.modules:
                    self._data = self._unmasked(_with_masks(data))
                else:
                    self._data = np.asarray(data)
            except (TypeError, ValueError, RuntimeError):
                self._data = np.asarray(None)
            if self._data.dtype.kind not in "buif":
                raise EventError(f"{name!r} must hold real numbers, and {data!r:.60} doesn't")
        self.is_on_host = self._device is None
        self.shape: tuple[int, ...] = tuple(self._data.shape)
        self.length = math.prod(self.shape)
        self.size, self._dtype = 8 * self.length, self._data.dtype
        self.letter = _letter_for(self._dtype)
        """The `struct` letter of the narrowest layout type that holds these values."""

    def _unmasked(self, data: Any) -> NDArray[Any]:
        if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
            self.mask, data = np.ma.getmaskarray(data).flatten(), data.filled(0)
        return np.asarray(data)

    @property
    def has_negatives_on_the_host(self) -> bool:
        return self.is_on_host and bool((self._data < 0).any())

    @property
    def full_scale(self) -> float:
        """The value of the loudest possible sample, if the array is audio."""
        return {"int16": 2.0**15, "int32": 2.0**31}.get(_name_of(self._dtype), 1.0)

    def as_tensor(self) -> torch.Tensor:
        """The values, less any that are masked."""
        import torch

        if self.mask is not None:
            return torch.from_numpy(self._data.ravel()[~self.mask].astype(np.float64))
        if self._device is not None:
            self._device.refuse_if_capturing()
            return self._data  # type: ignore[no-any-return]
        return self._data.cpu() if is_tensor(self._data) else torch.from_numpy(self._data.astype(np.float64))

    def snapshot(self, copies: Copies) -> None:
        data = self._data
        if self._device is not None and self.length:
            self._data = copies.start_array(self._device, data)
            return
        if not self.length:
            data = []
        elif is_tensor(data):
            data = data if data.is_cpu else data.cpu()
            if self.letter == "f" and self._dtype.itemsize < 4:  # NumPy lacks most of torch's narrow floats.
                data = data.float()
            data = data.numpy(force=True)
        array = np.asarray(data)
        self._data = np.frombuffer(array.tobytes(), array.dtype)  # Unlike NumPy's copies, this keeps the GIL.

    def flat(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """The values, once the snapshot has landed. `copy` is there for NumPy's `__array__` protocol."""
        return np.asarray(self._data, dtype)

    __array__ = flat
