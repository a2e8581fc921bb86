"""File writes that happen whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from google_crc32c import extend
from msgspec import Struct

_CHUNK_BYTES = 1 << 20


class Extent(Struct, frozen=True, array_like=True):
    """The size and checksum of the first bytes of a growing file."""

    size: int = 0
    checksum: int = 0

    def plus(self, data: bytes) -> "Extent":
        return Extent(self.size + len(data), extend(self.checksum, data))


class Changed(Exception):
    """A file no longer begins as it did."""


def located(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> Path:
    """Makes a user's path absolute. Unlike `Path.expanduser`, this accepts a name such as "~draft.txt"."""
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()


def walk(root: Path, seen: set[tuple[int, int]]) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, but through links. It skips the folders in `seen`, and adds those that it gives."""
    for folder, inside, names in os.walk(root, followlinks=True):
        identity = None
        with suppress(OSError):
            identity = (status := os.stat(folder)).st_dev, status.st_ino
        if identity is None or identity in seen:
            inside.clear()
        else:
            seen.add(identity)
            yield Path(folder), inside, names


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


def overwrite(descriptor: int, offset: int, data: bytes) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        offset, data = offset + written, data[written:]


def write_at(descriptor: int, size: int, chunks: Iterable[bytes]) -> int:
    """Extends a file of `size` bytes with all of the chunks, or with none. Returns the new size."""
    end = size
    try:
        for chunk in chunks:
            overwrite(descriptor, end, chunk)
            end += len(chunk)
    except Exception:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise
    return end


def append(path: Path, size: int, chunks: Iterable[bytes]) -> int:
    """Like `write_at`, by path. The chunks may overwrite bytes after `size` if they cover them all."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        return write_at(descriptor, size, chunks)
    finally:
        os.close(descriptor)


def chunks_of(path: Path, start: int = 0, stop: int = 2**62) -> Iterator[bytes]:
    """Yields the file's bytes from `start` to `stop`, or nothing if the file is missing."""
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        while start < stop and (chunk := os.pread(file.fileno(), min(stop - start, _CHUNK_BYTES), start)):
            start += len(chunk)
            yield chunk


def copy_checked(chunks: Iterable[bytes], output: BinaryIO, wanted: Extent) -> None:
    """Copies as many bytes as `wanted` has, and raises `Changed` unless they are the same ones."""
    copied = Extent()
    for chunk in chunks:
        output.write(chunk := chunk[: wanted.size - copied.size])
        if (copied := copied.plus(chunk)).size == wanted.size:
            break
    if copied != wanted:
        raise Changed


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
