"""The media classes that may be given a device's tensor, and so must not read it as the SDK's do."""

from __future__ import annotations

import io
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import PIL.ImageOps

import busylog
from busylog import Event, EventError
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._files import SMALL_BYTES
from busylog.integrations.wandb._passing import PassesForTheSdks
from busylog.subscribers import WandBCall

if TYPE_CHECKING:
    import torch


class Media(PassesForTheSdks):
    """Each keeps its data as it was when it was built. Any other member is that of the SDK's own object."""

    def _events(self, name: str, step: int) -> list[Event]:
        raise NotImplementedError

    def _for(self, sdk: Any) -> Any:
        raise NotImplementedError

    @cached_property
    def _sdks(self) -> Any:
        return self._for(import_module("wandb"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_sdks" or "_data" not in vars(self):
            raise AttributeError(name)
        return getattr(self._sdks, name)


def _options(name: str, step: int, **options: Any) -> list[Event]:
    """What only W&B shows of the media that follows."""
    given = {option: value for option, value in options.items() if value is not None}
    return [WandBCall("options", {name: given}, step)] if given else []


def _copy_of(data: Any) -> torch.Tensor:
    import torch

    try:
        return data.detach().clone() if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(data))
    except (TypeError, ValueError):
        raise EventError(f"expected a tensor or an array of numbers, not {type(data).__name__}") from None


def _in_bytes(data: Any, normalize: bool = True) -> torch.Tensor:
    """Scales on the data's own device, so nothing waits. 16 bits are left for `busylog.Image` to scale."""
    import torch

    values = _copy_of(data)
    if str(values.dtype).endswith(("uint8", "uint16")):
        return values
    is_fraction = values.is_floating_point() or values.dtype is torch.bool
    values = values.float()
    if normalize and values.numel():
        low, high = values.nan_to_num_(0, 0, 0).aminmax()
        as_given = torch.where(high <= 1, values * 255, values) if is_fraction else values
        values = torch.where(low < 0, (values - low) * (255 / (high - low).clamp_min(1e-12)), as_given)
    return values.nan_to_num_(0).clamp_(0, 255).add_(0.5).to(torch.uint8)


def _contents(path: str | os.PathLike[str]) -> bytes | Path:
    """A large file is left for `emit`, which keeps it without stalling the loop."""
    found = Path(path).expanduser().absolute()
    return found.read_bytes() if found.stat().st_size <= SMALL_BYTES else found


def _as_file(data: bytes | Path, suffix: str, owner: Media) -> Path:
    """`emit` reads or opens a file at once, so it need last no longer than its owner."""
    if isinstance(data, Path):
        return data
    with tempfile.NamedTemporaryFile(prefix="busylog-", suffix=suffix, delete=False) as file:
        weakref.finalize(owner, Path(file.name).unlink, missing_ok=True)
        file.write(data)
    return Path(file.name)


class Image(Media):
    """A picture.

    Args:
        data_or_path: A tensor (C, H, W, or a batch) on any device, an array (H, W, C), a PIL image, a
            Matplotlib figure or `pyplot` itself, or a file. Floats up to 1 are fractions of white, other
            values go from 0 to 255, and a picture with negative values is stretched over its own range.
        mode: Has no effect. The channels decide.
        caption: Shown under it.
        file_type: Has no effect. It is stored as PNG.
        normalize: If False, values always go from 0 to 255.
        **others: Boxes, masks and the like. With any of those, the SDK's own `Image` is made.
    """

    _sdks_class = "Image"
    _boxes = _masks = _classes = None  # A table asks for these.

    def __new__(cls, data_or_path: Any = None, mode: Any = None, caption: Any = None, **others: Any) -> Any:
        is_rich = any(others[name] is not None for name in others.keys() - {"file_type", "normalize"})
        is_elsewhere = isinstance(data_or_path, str) and "://" in data_or_path
        is_the_sdks = hasattr(type(data_or_path), "bind_to_run")
        if not (is_rich or is_elsewhere or is_the_sdks):
            return super().__new__(cls)
        if not (is_elsewhere or is_the_sdks):
            data_or_path = cls(data_or_path, normalize=others.get("normalize", True))._pil()
        others.pop("normalize", None)
        return import_module("wandb").Image(data_or_path, mode, caption, **others)

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: Any = None,
        *,
        file_type: str | None = None,
        normalize: bool = True,
        **others: Any,
    ) -> None:
        data, self._caption = data_or_path, copied(caption)
        self._layout: str | None = None
        if data is sys.modules.get("matplotlib.pyplot") or hasattr(type(data), "get_figure"):
            (data.figure.figure if hasattr(data, "get_figure") else data).savefig(drawn := io.BytesIO())
            data = drawn
        if isinstance(data, Image):
            self._data: Any = data._data
            self._layout = data._layout
            self._caption = data._caption if caption is None else self._caption
        elif isinstance(data, str | os.PathLike | io.BytesIO):
            with PIL.Image.open(data) as picture:
                self._data = PIL.ImageOps.exif_transpose(picture)
        elif isinstance(data, PIL.Image.Image):
            self._data = data.copy()
        else:
            self._data = _in_bytes(data, normalize)
            shape, is_a_tensor = self._data.shape, hasattr(data, "detach")
            if len(shape) in (3, 4) and shape[-3 if is_a_tensor else -1] in (1, 3, 4):
                self._layout = ("NCHW" if is_a_tensor else "NHWC")[-len(shape) :]

    def _events(self, name: str, step: int) -> list[Event]:
        is_as_given = self._caption is None or hasattr(self._caption, "shape")
        caption = self._caption if is_as_given else str(self._caption)
        return [busylog.Image(name, self._data, step, caption=caption, layout=self._layout)]

    def _picture(self) -> Any:
        """In the one layout that all the pictures of a list share."""
        if isinstance(self._data, PIL.Image.Image):
            return self._data
        if self._data.ndim == 4:
            from busylog.integrations._grids import in_rows_of_eight

            return in_rows_of_eight(self._data.movedim(-1, 1) if self._layout == "NHWC" else self._data)
        is_last = self._layout == "HWC" or (self._layout is None and self._data.shape[-1] in (1, 3, 4))
        return self._data[None] if self._data.ndim == 2 else self._data.movedim(-1 if is_last else 0, 0)

    def _pil(self) -> PIL.Image.Image:
        if isinstance(picture := self._picture(), PIL.Image.Image):
            return picture
        return PIL.Image.fromarray(picture.movedim(0, -1).squeeze(-1).cpu().numpy())

    def _for(self, sdk: Any) -> Any:
        return sdk.Image(self._pil(), caption=None if self._caption is None else str(self._caption))


def gallery(name: str, images: Sequence[Image], step: int) -> list[Event]:
    """A caption for each keeps them apart."""
    pictures = [image._picture() for image in images]
    captions = ["" if image._caption is None else image._caption for image in images]
    event = busylog.Image(name, pictures, step, caption=captions, layout="CHW")
    return [*_options(name, step, list=len(images) == 1 or None), event]


class Video(Media):
    """A clip.

    Args:
        data_or_path: Frames as T, C, H, W or a batch of such clips, scaled as for `Image`; a file; or a
            `BytesIO`.
        caption: Shown under it in W&B.
        fps: Frames a second, by default 4. A file keeps its own.
        format: The format of a `BytesIO`. Frames are stored as MP4 with the `video` extra, and else as GIF.
        **others: With any of the SDK's other options, its own `Video` is made.
    """

    _sdks_class = "Video"

    def __new__(
        cls, data_or_path: Any = None, caption: Any = None, fps: Any = None, format: Any = None, **others: Any
    ) -> Any:
        if others:
            return import_module("wandb").Video(data_or_path, caption, fps, format, **others)
        return super().__new__(cls)

    def __init__(
        self,
        data_or_path: Any,
        caption: str | None = None,
        fps: float | None = None,
        format: str | None = None,
        **others: Any,
    ) -> None:
        from busylog.integrations._grids import side_by_side

        self._caption, self._fps, self._suffix = caption, fps or 4, f".{format or 'gif'}"
        if isinstance(data_or_path, str | os.PathLike):
            self._data: Any = _contents(data_or_path)
            self._suffix = Path(data_or_path).suffix
        elif isinstance(data_or_path, io.BytesIO):
            self._data = data_or_path.getvalue()
        else:
            frames = _in_bytes(data_or_path)
            self._data = side_by_side(frames) if frames.ndim == 5 else frames

    def _events(self, name: str, step: int) -> list[Event]:
        if isinstance(self._data, bytes | Path):
            event = busylog.Video(name, _as_file(self._data, self._suffix, self), step)
        else:
            layout = "TCHW" if self._data.ndim == 4 and self._data.shape[1] in (1, 3, 4) else None
            event = busylog.Video(name, self._data, step, fps=self._fps, layout=layout)
        return [*_options(name, step, caption=self._caption), event]

    def _for(self, sdk: Any) -> Any:
        is_a_file = isinstance(self._data, bytes | Path)
        data = str(_as_file(self._data, self._suffix, self)) if is_a_file else self._data.cpu().numpy()
        return sdk.Video(data, self._caption, None if is_a_file else self._fps, self._suffix[1:])


class Audio(Media):
    """A sound.

    Args:
        data_or_path: Samples from -1 to 1, as a tensor, an array or a list; or a WAV file.
        sample_rate: Samples a second. A file keeps its own.
        caption: Shown under it in W&B.
    """

    _sdks_class = "Audio"

    def __init__(self, data_or_path: Any, sample_rate: int | None = None, caption: str | None = None) -> None:
        is_a_file = isinstance(data_or_path, str | os.PathLike)
        self._data: Any = _contents(data_or_path) if is_a_file else _copy_of(data_or_path)
        self._suffix = Path(data_or_path).suffix if is_a_file else None
        self._sample_rate, self._caption = sample_rate, caption

    def _events(self, name: str, step: int) -> list[Event]:
        data = self._data if self._suffix is None else _as_file(self._data, self._suffix, self)
        event = busylog.Audio(name, data, step, sample_rate=self._sample_rate)
        return [*_options(name, step, caption=self._caption), event]

    def _for(self, sdk: Any) -> Any:
        data = (
            self._data.cpu().numpy()
            if self._suffix is None
            else str(_as_file(self._data, self._suffix, self))
        )
        return sdk.Audio(data, self._sample_rate, self._caption)


class Histogram(Media):
    """A distribution.

    Args:
        sequence: A tensor on any device, an array or a list.
        np_histogram: Counts and edges, as `numpy.histogram` gives them, in place of `sequence`.
        num_bins: How many equal bins to make of `sequence`, up to 512.
    """

    _sdks_class = "Histogram"

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        self._bins = num_bins
        if np_histogram is None:
            self._data: Any = _copy_of(sequence)
            return
        counts, edges = (_copy_of(each).cpu().double().numpy() for each in np_histogram)
        if len(edges) != len(counts) + 1:
            raise EventError("np_histogram must be counts and edges, with one edge more than counts")
        middles = (edges[1:] + edges[:-1]) / 2
        listed = [int(count) if count.is_integer() else count for count in counts.tolist()]
        self._data = busylog.Bins(
            edges.tolist(), listed, float(counts @ middles), float(counts @ middles**2), 0, 0
        )

    def _events(self, name: str, step: int) -> list[Event]:
        return [busylog.Histogram(name, self._data, step, bins=self._bins)]

    def _for(self, sdk: Any) -> Any:
        if isinstance(self._data, busylog.Bins):
            return sdk.Histogram(np_histogram=(self._data.counts, self._data.edges))
        return sdk.Histogram(self._data.double().cpu().numpy(), num_bins=self._bins)
