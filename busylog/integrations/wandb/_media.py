"""W&B's media classes. As in the SDK, each keeps its data as it was when it was built."""

from __future__ import annotations

import io
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import PIL.ImageOps

import busylog
from busylog import Event, EventError
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._files import SMALL_BYTES
from busylog.integrations.wandb._uncovered import not_covered, refuse_any
from busylog.subscribers import WandBCall

if TYPE_CHECKING:
    import torch


class Media:
    def _events(self, name: str, step: int) -> list[Event]:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        raise not_covered(name, f"{type(self).__name__}.")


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
        **others: Boxes, masks and classes raise `NotCoveredError`.
    """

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
        refuse_any(others, "an Image's ")
        data, self._caption, self._layout = data_or_path, copied(caption), None
        if data is sys.modules.get("matplotlib.pyplot") or hasattr(data, "get_figure"):
            (data.figure.figure if hasattr(data, "get_figure") else data).savefig(drawn := io.BytesIO())
            data = drawn
        if isinstance(data, str | os.PathLike | io.BytesIO):
            with PIL.Image.open(data) as picture:
                self._data: Any = PIL.ImageOps.exif_transpose(picture)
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
            raise EventError("each wandb.Image in a list must be one picture, and not a batch")
        is_last = self._layout == "HWC" or (self._layout is None and self._data.shape[-1] in (1, 3, 4))
        return self._data[None] if self._data.ndim == 2 else self._data.movedim(-1 if is_last else 0, 0)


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
    """

    def __init__(
        self,
        data_or_path: Any,
        caption: str | None = None,
        fps: float | None = None,
        format: str | None = None,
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


class Audio(Media):
    """A sound.

    Args:
        data_or_path: Samples from -1 to 1, as a tensor, an array or a list; or a WAV file.
        sample_rate: Samples a second. A file keeps its own.
        caption: Shown under it in W&B.
    """

    def __init__(self, data_or_path: Any, sample_rate: int | None = None, caption: str | None = None) -> None:
        is_a_file = isinstance(data_or_path, str | os.PathLike)
        self._data: Any = _contents(data_or_path) if is_a_file else _copy_of(data_or_path)
        self._suffix = Path(data_or_path).suffix if is_a_file else None
        self._sample_rate, self._caption = sample_rate, caption

    def _events(self, name: str, step: int) -> list[Event]:
        data = self._data if self._suffix is None else _as_file(self._data, self._suffix, self)
        event = busylog.Audio(name, data, step, sample_rate=self._sample_rate)
        return [*_options(name, step, caption=self._caption), event]


class Histogram(Media):
    """A distribution.

    Args:
        sequence: A tensor on any device, an array or a list.
        np_histogram: Counts and edges, as `numpy.histogram` gives them, in place of `sequence`.
        num_bins: How many equal bins to make of `sequence`, up to 512.
    """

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


class Html(Media):
    """A page. W&B draws it, and the other backends show its source.

    Args:
        data: The source, the path of a `.html` file, or an open file.
        inject: Whether W&B adds its stylesheet.
        data_is_not_path: Takes `data` as source even if a file has that name.
    """

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        if hasattr(data, "read"):
            data.seek(0)
            data = data.read()
        elif not data_is_not_path and str(data).endswith(".html") and os.path.isfile(data):
            data = Path(data).read_text("utf-8")
        self.html, self._inject = data, inject

    def _events(self, name: str, step: int) -> list[Event]:
        return [*_options(name, step, inject=self._inject), busylog.Text(name, self.html, step)]


class Table(Media):
    """Rows of text, numbers and pictures. Each `log` of it logs all the rows that it has by then.

    Outside W&B, its pictures are logged beside it, as `NAME/pictures`.

    Args:
        columns: Their names, by default W&B's "Input", "Output" and "Expected".
        data: A list of rows, an array or a data frame.
        rows: The same as `data`.
        dataframe: The same as `data`. As in W&B, its index is left out.
        **others: W&B's options for types and modes, which have no effect.

    Attributes:
        columns: The columns' names.
        data: The rows.
    """

    def __init__(
        self, columns: Any = None, data: Any = None, rows: Any = None, dataframe: Any = None, **others: Any
    ) -> None:
        given: Any = next((each for each in (data, rows, dataframe) if each is not None), [])
        if hasattr(given, "itertuples"):
            columns, given = given.columns, given.itertuples(index=False)
        self.columns: list[Any] = list(["Input", "Output", "Expected"] if columns is None else columns)
        self.data: list[list[Any]] = []
        for row in given:
            self.add_data(*row)

    def add_data(self, *data: Any) -> None:
        """Adds a row.

        Args:
            *data: A cell for each column.
        """
        if len(data) != len(self.columns):
            raise EventError(f"the table has {len(self.columns)} columns, but the row has {len(data)} cells")
        self.data.append(list(map(_cell, data)))

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        """Adds a column.

        Args:
            name: Its name.
            data: A cell for each row.
            optional: Has no effect.
        """
        cells = list(map(_cell, data))
        if self.columns and len(cells) != len(self.data):
            raise EventError(f"the table has {len(self.data)} rows, but {name!r} has {len(cells)} cells")
        self.data = [[*row, cell] for row, cell in zip(self.data or [[]] * len(cells), cells, strict=True)]
        self.columns.append(name)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        """Gives each row with its number."""
        return enumerate(self.data)

    def _events(self, name: str, step: int) -> list[Event]:
        rows, album = [list(row) for row in self.data], f"{name}/pictures"
        cells = [
            (y, x) for y, row in enumerate(rows) for x, cell in enumerate(row) if isinstance(cell, Image)
        ]
        table = busylog.Table(name, rows, step, columns=self.columns)
        if not cells:
            return [table]
        pictures = gallery(album, [rows[y][x] for y, x in cells], step)[-1]
        for number, (y, x) in enumerate(cells):
            rows[y][x] = f"{album}/{number}"
        return [WandBCall("options", {album: {"table": name}, name: {"cells": cells}}, step), pictures, table]


def _cell(value: Any) -> Any:
    inside = value if isinstance(value, list | tuple) else [] if isinstance(value, Image) else [value]
    if any(isinstance(each, Media) for each in inside):
        raise not_covered("this media in a table")
    return copied(value)
