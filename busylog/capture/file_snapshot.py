"""Keeps a file as it was when it was emitted, though the script goes on to change or remove it."""

import io
import os
import shutil
import weakref
from pathlib import Path
from typing import BinaryIO

from busylog._base import files
from busylog.errors import EventError

SMALL_BYTES = 32 << 20


class FileSnapshot:
    """A small file is read at once. A large one would stall the loop, so it is only opened, and copied later.

    The open file outlasts a removal, or a new file under its name. A change in place is noticed.
    """

    def __init__(self, name: str, path: Path, room: int) -> None:
        """`room` is the most memory that it may take."""
        try:
            self._file: BinaryIO = path.open("rb")
        except OSError as error:
            raise EventError(f"{name!r} names {path}, which can't be read ({error.strerror})") from None
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # The last drain comes later than that.
        self.path, self.version = path, self._version_now()
        self.is_small = self.version[0] <= min(SMALL_BYTES, room)
        self.size = self.version[0] if self.is_small else 0

    def snapshot(self, copies: object) -> None:
        if self.is_small:
            self._file = io.BytesIO(self._file.read())
            self._close()

    def read(self) -> bytes:
        self._file.seek(0)
        data = self._file.read()
        self._check()
        return data

    def write_to(self, target: Path) -> None:
        with files.replacing(target) as scratch, scratch.open("wb") as output:
            self._file.seek(0)
            shutil.copyfileobj(self._file, output, 8 << 20)
            self._check()

    def _version_now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check(self) -> None:
        if not self.is_small and self._version_now() != self.version:
            raise EventError(
                f"{self.path} was written to while it was being copied. Save a large file under a new name "
                "each time, or call bus.flush(subscribers=False) first"
            )
