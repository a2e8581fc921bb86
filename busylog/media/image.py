"""Pictures to PNG files."""

import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from busylog import files

Pixels = NDArray[np.uint8]

_GAP = 2
Image.preinit()


def pixels_of(picture: Image.Image) -> Pixels:
    """As H, W, C."""
    if picture.mode.startswith("I;16"):
        return np.array(np.asarray(picture)[..., None] >> 8, np.uint8)
    return np.asarray(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))


def _pictures(source: Path | bytes | Pixels) -> Iterator[Image.Image]:
    if isinstance(source, Path | bytes):
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as opened:
            source = pixels_of(ImageOps.exif_transpose(opened))[None]
    for pixels in source:
        yield Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def store(sources: Sequence[Path | bytes | Pixels], targets: Sequence[Path]) -> None:
    """Many pictures for one target become a grid."""
    pictures = [picture for source in sources for picture in _pictures(source)]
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
