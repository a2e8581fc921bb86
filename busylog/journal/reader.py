"""Reads frames from a journal that may be growing, torn or damaged."""

import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from google_crc32c import value as crc32c

from busylog.errors import JournalError
from busylog.journal import format
from busylog.journal.format import DECLARATION, FILE_HEADER_SIZE, FRAME_HEADER_SIZE, SEALED, STRETCH, Frame
from busylog.journal.layouts import Layout, declared

OnDamage = Callable[[int, int], None]
"""Told the byte offsets between which nothing could be read."""

_READ_BYTES = 1 << 18


def ignore(start: int, stop: int) -> None:
    pass


def damage_message(path: Path, start: int, stop: int) -> str:
    return f"{path} is damaged between bytes {start:,} and {stop:,}; that part was skipped"


class Scanner:
    """Goes through a journal from `offset`, where a stretch starts. Each `frames` goes on from the last."""

    def __init__(self, path: Path, offset: int = 0, on_damage: OnDamage = ignore) -> None:
        self._path, self._offset, self._on_damage = path, offset, on_damage
        self._known: dict[int, Layout] = {}
        """The last stretch's too, in case this one's declarations are damaged."""
        self._of_this_stretch: dict[int, Layout] = {}

    def frames(self) -> Iterator[tuple[int, int, Frame]]:
        """Each whole frame, with the offsets of its start and end. A torn tail ends them quietly."""
        with self._path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            size = os.fstat(descriptor).st_size
            if self._offset == 0 and size >= FILE_HEADER_SIZE:
                check_version(self._path, descriptor, self._on_damage)
                self._offset = FILE_HEADER_SIZE
            wanted = _READ_BYTES
            while (base := self._offset) + FRAME_HEADER_SIZE <= size:
                data = os.pread(descriptor, asked := min(wanted, size - base), base)
                size = size if len(data) == asked else base + len(data)  # A writer has cut a torn tail.
                wanted = yield from self._frames_in(data, base)
                if self._offset > base or len(data) < wanted <= size - base:
                    wanted = max(wanted, _READ_BYTES)
                    continue
                # Bytes may be missing from the middle of a frame, so its length is no guide to the next.
                following = _next_frame(descriptor, base + 1, size)
                if wanted > size - base and following == size:
                    return
                self._on_damage(base, following)
                self._offset, wanted = following, _READ_BYTES

    def _frames_in(self, data: bytes, base: int) -> Generator[tuple[int, int, Frame], None, int]:
        """Stops at a frame that is bad, or not all in `data`. Returns how many bytes the latter has."""
        at, size, unpack = 0, len(data), format.FRAME_FIELDS.unpack_from
        while (start := at + FRAME_HEADER_SIZE) <= size and crc32c(data[at:start]) == SEALED:
            magic, kind, first, count, length, checksum = unpack(data, at)
            if (stop := start + length) > size:
                return int(stop - at)
            if magic != format.FRAME_MAGIC or crc32c(payload := data[start:stop]) != checksum:
                break
            if kind >= DECLARATION:
                self._declare(kind, payload, base + at, base + stop)
            self._offset = base + stop
            yield base + at, base + stop, Frame(kind, first, first + count, payload, self._known)
            at = stop
        return 0

    def _declare(self, kind: int, payload: bytes, start: int, stop: int) -> None:
        if kind == STRETCH:
            self._known, self._of_this_stretch = self._of_this_stretch, {}
            return
        try:
            layout = declared(payload)
        except format.UNREADABLE:
            self._on_damage(start, stop)
        else:
            self._known[layout.id] = self._of_this_stretch[layout.id] = layout


def scan(path: Path, offset: int = 0, on_damage: OnDamage = ignore) -> Iterator[tuple[int, int, Frame]]:
    return Scanner(path, offset, on_damage).frames()


def check_version(path: Path, descriptor: int, on_damage: OnDamage) -> None:
    header, size = os.pread(descriptor, FILE_HEADER_SIZE, 0), os.fstat(descriptor).st_size
    version = format.parse_version(header)
    if version is None:
        # Zeros are what a power cut leaves of a new file.
        if any(header) and format.FILE_MAGIC not in header and _next_frame(descriptor, 0, size) == size:
            raise JournalError(f"{path} is not a busylog journal")
        on_damage(0, FILE_HEADER_SIZE)
    elif version > format.VERSION:
        raise JournalError(
            f"{path} is in journal format {version}, and this busylog reads up to format "
            f"{format.VERSION}: upgrade busylog to open it"
        )


def _next_frame(descriptor: int, offset: int, size: int) -> int:
    for start in range(offset, size, _READ_BYTES):
        window = os.pread(descriptor, min(_READ_BYTES + FRAME_HEADER_SIZE, size - start), start)
        found = -1
        while 0 <= (found := window.find(format.FRAME_MAGIC, found + 1)) <= len(window) - FRAME_HEADER_SIZE:
            if crc32c(window[found : found + FRAME_HEADER_SIZE]) == SEALED:
                return start + found
    return size
