"""File writes that happen whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems can't sync a folder.
        sync_path(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # TensorBoard would load a scratch file with "tfevents" in its name.
    scratch = path.with_name(f".{path.name.replace('tfevents', 'new')}.part")
    try:
        scratch.unlink(missing_ok=True)
        yield scratch
        sync_path(scratch)
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_at(descriptor: int, size: int, data: bytes) -> int:
    """Extends a file of `size` bytes with all of `data`, or with none of it. Returns the new size."""
    written = 0
    try:
        while written < len(data):
            written += os.pwrite(descriptor, data[written:], size + written)
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise
    return size + written


def append(path: Path, size: int, data: bytes) -> int:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        return write_at(descriptor, size, data)
    finally:
        os.close(descriptor)


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None
