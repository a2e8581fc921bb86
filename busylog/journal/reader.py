"""Reads frames from a journal that may be growing, torn or damaged."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from google_crc32c import value as crc32c

from busylog.errors import JournalError
from busylog.journal import format
from busylog.journal.format import (
    DECLARATION,
    EVENTS,
    FILE_HEADER_SIZE,
    FRAME_HEADER_SIZE,
    FRAME_MAGIC,
    SEALED,
    STRETCH,
    Frame,
)
from busylog.journal.layouts import Layout, declared

OnDamage = Callable[[int, int], None]
"""Is called with the byte offsets between which nothing could be read."""

_READ_BYTES = 1 << 18
_FEWEST_TO_JOIN, _MOST_JOINED_BYTES, _LONGEST_TO_JOIN = 50, 1 << 16, 1 << 10
_OTHER_THAN_EVENTS = re.compile(re.escape(FRAME_MAGIC) + b"[^%c]" % EVENTS)


def ignore(start: int, stop: int) -> None:
    pass


def damage_message(path: Path, start: int, stop: int) -> str:
    return f"{path} is damaged between bytes {start:,} and {stop:,}; that part was skipped"


class Scanner:
    """Reads a journal from the stretch at `offset`. Each call of `frames` resumes where the last ended."""

    def __init__(self, path: Path, offset: int, on_damage: OnDamage) -> None:
        self._path, self._offset, self._on_damage = path, offset, on_damage
        self._known: dict[int, Layout] = {}
        """The layouts of this stretch and of the previous one, in case a declaration is damaged."""
        self._of_this_stretch: dict[int, Layout] = {}
        self._tried_up_to = 0

    def frames(self, *, joined: bool = False) -> Iterator[tuple[int, int, Frame]]:
        """Yields (start offset, end offset, frame) for each whole frame, and stops quietly at a torn tail.

        With `joined`, small frames of events that follow each other come as one.
        """
        with self._path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            size = os.fstat(descriptor).st_size
            if self._offset == 0 and size >= FILE_HEADER_SIZE:
                check_version(self._path, descriptor, self._on_damage)
                self._offset = FILE_HEADER_SIZE
            unpack, data, base, at = format.FRAME_FIELDS.unpack_from, b"", self._offset, 0
            while (offset := base + at) + FRAME_HEADER_SIZE <= size:
                start = stop = at + FRAME_HEADER_SIZE
                if is_sound := start <= len(data) and crc32c(data[at:start]) == SEALED:
                    _, kind, first, count, length, checksum = unpack(data, at)
                    stop += length
                if len(data) < stop <= size - base:
                    data = os.pread(
                        descriptor, wanted := min(max(stop - at, _READ_BYTES), size - offset), offset
                    )
                    base, at = offset, 0
                    # A short read means that a new owner has cut off a torn tail.
                    size = size if len(data) == wanted else base + len(data)
                elif is_sound and stop <= len(data) and crc32c(payload := data[start:stop]) == checksum:
                    if kind >= DECLARATION:
                        self._declare(kind, payload, offset, base + stop)
                    frame = Frame(kind, first, first + count, payload, self._known)
                    if (
                        joined
                        and kind == EVENTS
                        and length <= _LONGEST_TO_JOIN
                        and offset >= self._tried_up_to
                    ):
                        frame, stop = self._joined(data, base, at) or (frame, stop)
                    self._offset, at = base + stop, stop
                    yield offset, base + stop, frame
                else:
                    # Bytes may be missing from the middle of a frame, so its length is no guide to the next.
                    following = _next_frame(descriptor, offset + 1, size)
                    if base + stop > size == following:
                        return
                    self._on_damage(offset, following)
                    self._offset, data, base, at = following, b"", following, 0

    def _joined(self, data: bytes, base: int, at: int) -> tuple[Frame, int] | None:
        stop = min(at + _MOST_JOINED_BYTES, len(data))
        if other := _OTHER_THAN_EVENTS.search(data, at, stop):
            stop = other.start()
        self._tried_up_to = base + stop
        if data.count(FRAME_MAGIC, at, stop) < _FEWEST_TO_JOIN:
            return None
        from busylog.journal.joining import joined

        if (found := joined(data[at:stop])) is None:
            return None
        found[0].layouts = self._known
        return found[0], at + found[1]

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
        while 0 <= (found := window.find(FRAME_MAGIC, found + 1)) <= len(window) - FRAME_HEADER_SIZE:
            if crc32c(window[found : found + FRAME_HEADER_SIZE]) == SEALED:
                return start + found
    return size
