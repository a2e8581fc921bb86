"""Checks the frames of a video or a batch of images, and snapshots them as T, H, W, C bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from busylog.capture.arrays import Array, dense
from busylog.capture.copies import Copies
from busylog.devices.finding import device_for, is_tensor
from busylog.errors import EventError
from busylog.media.image import is_wide, pixels_of

if TYPE_CHECKING:
    import torch

    from busylog.devices.slots import Device

_CHANNEL_COUNTS = (1, 3, 4)
MAX_SIDE = 8192
_CHUNK_VALUES = 1 << 24


def _infer_layout(name: str, shape: tuple[int, ...], is_video: bool) -> str:
    """Guesses the order of dimensions. Three can be a grey clip, or one picture in colour."""
    if len(shape) == 4 or (len(shape) == 3 and not is_video):
        first, last = shape[-3] in _CHANNEL_COUNTS, shape[-1] in _CHANNEL_COUNTS
        if first != last:
            return ("TCHW" if first else "THWC")[-len(shape) :]
    if len(shape) == 3 and shape[0] not in _CHANNEL_COUNTS and shape[2] not in _CHANNEL_COUNTS:
        return "THW"
    if len(shape) == 2 and not is_video:
        return "HW"
    examples = '"TCHW", "THWC" or "THW"' if is_video else '"CHW", "HWC", "NCHW" or "NHW"'
    raise EventError(
        f"can't tell the layout of {name!r} from its shape {shape}, with 1, 3 or 4 channels: "
        f"pass layout= with the order of its dimensions, such as {examples}"
    )


def checked_range(name: str, value_range: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value_range)
        if -math.inf < low < high < math.inf:
            return low, high
    except (TypeError, ValueError):
        pass
    raise EventError(f"value_range of {name!r} must be (low, high), not {value_range!r}")


class Frames:
    """Frames that have passed their checks. Nothing is copied until `snapshot`, which sets `pixels`."""

    pixels: NDArray[np.uint8]

    def __init__(
        self, name: str, data: Any, layout: str | None, value_range: object, is_video: bool = True
    ) -> None:
        listed = isinstance(data, Sequence)
        self._is_pillows_float = False
        self._name = name
        self._parts = [self._array(part) for part in (data if listed else [data])]
        kinds = {(tuple(part.shape), part.dtype, getattr(part, "device", None)) for part in self._parts}
        if len(kinds) != 1:
            problem = "frames that differ in shape, dtype or device" if kinds else "no frames"
            raise EventError(f"{name!r} has {problem}")
        sample = self._parts[0]
        given = (len(self._parts), *sample.shape) if listed else tuple(sample.shape)
        layout = _infer_layout(name, given, is_video) if layout is None else str(layout).upper()
        if not is_video:
            layout = layout.replace("N", "T")
            if "T" not in layout and not listed:
                layout, given, listed = "T" + layout, (1, *given), True
        if sorted(layout) not in (sorted("THWC"), sorted("THW")) or len(layout) != len(given):
            raise EventError(f"layout={layout!r} doesn't fit {name!r}, whose shape is {given}")
        sizes = {"C": 1, **dict(zip(layout, given, strict=True))}
        if sizes["C"] not in _CHANNEL_COUNTS or 0 in given or max(sizes["H"], sizes["W"]) > MAX_SIDE:
            raise EventError(
                f"{name!r} has shape {given} as {layout}, but needs a frame or more, "
                f"1, 3 or 4 channels, and 1 to {MAX_SIDE} pixels a side"
            )
        self._given, self._layout, self._listed = given, layout, listed
        self.size, self.count = math.prod(given), sizes["T"]
        self._device = device_for(sample.device) if is_tensor(sample) else None
        dtype = str(sample.dtype)
        self._low, self._high = (
            (0.0, self._white(dtype)) if value_range is None else checked_range(name, value_range)
        )
        self._is_bytes = dtype.endswith("uint8") and (self._low, self._high) == (0, 255)
        self._is_watched = value_range is None and not self._is_bytes
        self._extremes: Any = []
        """Each part's lowest and highest level (0 is black, 255 white), kept only if the range is guessed."""

    def _white(self, dtype: str) -> float:
        """The value that means white. For uint16 and Pillow's floats, it depends on the values."""
        if dtype.endswith("uint16"):
            return 65535.0 if self._has_any_above(255) else 255.0
        return 255.0 if "int" in dtype or (self._is_pillows_float and self._has_any_above(1.5)) else 1.0

    def _has_any_above(self, limit: float) -> bool:
        return any(
            not getattr(part, "is_cpu", True) or (np.asarray(part) > limit).any() for part in self._parts
        )

    def warn_of_lost_levels(self, warn: Callable[[str, object], None]) -> None:
        """Warns, after landing, if the values fit the range badly. Resizing's small overshoot is allowed."""
        levels = np.asarray(self._extremes, np.float64)
        if not (levels := levels[~np.isnan(levels)]).size:
            return
        low, high = levels.min() / 255, levels.max() / 255
        if low < -0.5 or high > 1.5 or (self._high == 65535 and 0 < high < 1 / 16):
            warn(
                f"{self._name!r} has values from {low * self._high:.4g} to {high * self._high:.4g}, but is "
                f"drawn from 0 for black to {self._high:g} for white: pass value_range=(black, white)",
                ("value_range", self._name),
            )

    def _array(self, data: Any) -> Any:
        if is_tensor(data):
            return dense(self._name, data)
        if hasattr(data, "getbands"):  # A Pillow image. With a palette, its array would hold indices.
            self._is_pillows_float = data.mode == "F"
            data = data if is_wide(data) or data.mode in ("1", "L") else pixels_of(data)
        if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
            array = np.asarray(data)
            if array.dtype.kind in "buif":
                return array
        raise EventError(
            f"{self._name!r} must be a path, a tensor or array of real numbers, "
            f"or a list of those, not {type(data).__name__}"
        )

    def snapshot(self, copies: Copies) -> None:
        if self._device is None:
            pixels = self._copy_on_host()
        else:
            converted = self._convert_on_device(self._device, copies)
            pixels = copies.start_array(self._device, converted).reshape(self._given)
        # The copy keeps the caller's order, which is fastest. The encoder pays for reordering.
        layout = self._layout
        if "C" not in layout:
            pixels, layout = pixels[..., None], layout + "C"
        self.pixels, self._parts = pixels.transpose([layout.index(letter) for letter in "THWC"]), []

    def _copy_on_host(self) -> NDArray[np.uint8]:
        pixels = np.empty(self._given, np.uint8)
        scale = 255 / (self._high - self._low)
        parts = self._parts if self._listed else self._parts[0]
        if is_tensor(self._parts[0]) and not self._parts[0].is_cpu:
            parts = self._stacked().cpu()  # One wait for the whole clip.
        # A frame at a time stays in the cache, and needs no float copy of the whole clip.
        for target, part in zip(pixels, parts, strict=True):
            if is_tensor(part):
                part = (part if self._is_bytes else part.float()).numpy(force=True)
            if not self._is_bytes:
                with np.errstate(all="ignore"):
                    part = np.multiply(part, scale, dtype=np.float32, casting="unsafe")
                    if self._is_watched:
                        self._extremes += [np.fmin.reduce(part, None), np.fmax.reduce(part, None)]
                    part += 0.5 - self._low * scale
                    np.fmin(np.fmax(part, 0, out=part), 255, out=part)  # fmax turns NaN into black.
            target[...] = part
        return pixels

    def _stacked(self) -> torch.Tensor:
        import torch

        frames: torch.Tensor = torch.stack(self._parts) if self._listed else self._parts[0]
        return frames

    def _convert_on_device(self, device: Device, copies: Copies) -> torch.Tensor:
        import torch

        device.refuse_if_capturing()
        frames = self._stacked()
        if self._is_bytes:
            return frames
        pixels = torch.empty_like(frames, dtype=torch.uint8, memory_format=torch.contiguous_format)
        scale, count = 255 / (self._high - self._low), max(len(frames) * _CHUNK_VALUES // self.size, 1)
        for start in range(0, len(frames), count):  # A float copy of it all might not fit on the device.
            scaled = frames[start : start + count].to(torch.float32, copy=True).sub_(self._low).mul_(scale)
            scaled.nan_to_num_(0)
            if self._is_watched:
                self._extremes += [scaled.amin(), scaled.amax()]
            pixels[start : start + count] = scaled.clamp_(0, 255).add_(0.5)
        if self._is_watched:
            self._extremes = Array(self._name, torch.stack(self._extremes))
            self._extremes.snapshot(copies)
        return pixels
