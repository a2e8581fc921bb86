"""Pictures to PNG files."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from busylog._base import files

Pixels = NDArray[np.uint8]

_GAP = 2
Image.preinit()


def is_wide(picture: Image.Image) -> bool:
    """Whether it has floats or integers of over 8 bits, which Pillow's conversions would clip."""
    return picture.mode.startswith(("F", "I"))


def opened(data: bytes) -> Image.Image:
    with Image.open(io.BytesIO(data)) as picture:
        return ImageOps.exif_transpose(picture)


def pixels_of(picture: Image.Image) -> Pixels:
    """Returns the RGB or RGBA pixels, shaped (H, W, C)."""
    return np.asarray(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))


def store(batches: Sequence[Pixels], targets: Sequence[Path]) -> None:
    """Writes one picture to each target, or a grid of them all if there is a single target."""
    pictures = [
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        for batch in batches
        for pixels in batch
    ]
    for picture, target in zip(
        pictures if len(pictures) == len(targets) else [_grid(pictures)], targets, strict=True
    ):
        with files.replacing(target) as scratch:
            picture.save(scratch, "PNG", compress_level=3)


def _grid(pictures: list[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = (max(picture.size[side] for picture in pictures) + _GAP for side in (0, 1))
    mode = "RGBA" if any(picture.mode == "RGBA" for picture in pictures) else "RGB"
    grid = Image.new(
        mode, (columns * width - _GAP, math.ceil(len(pictures) / columns) * height - _GAP), "grey"
    )
    for index, picture in enumerate(pictures):
        grid.paste(picture.convert(mode), (index % columns * width, index // columns * height))
    return grid


def size_of(path: Path) -> tuple[int, int]:
    with Image.open(path) as picture:
        return picture.size
