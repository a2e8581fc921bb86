"""Reads frames from a journal that may be growing, torn or damaged."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from google_crc32c import value as crc32c

from busylog.errors import JournalError
from busylog.journal import format
from busylog.journal.format import FILE_HEADER_SIZE, FRAME_HEADER_SIZE, Frame
from busylog.journal.records import Note

OnDamage = Callable[[int, int], None]
"""Told the byte offsets between which nothing could be read."""

N = TypeVar("N", bound=Note)

_INDEX_SPACING = 1 << 17
_SEARCH_BYTES = 1 << 16


def damage_message(path: Path, start: int, stop: int) -> str:
    return f"{path} is damaged between bytes {start:,} and {stop:,}; that part was skipped"


def scan(
    path: Path, offset: int = 0, *, on_damage: OnDamage = lambda start, stop: None, notes_only: bool = False
) -> Iterator[tuple[int, int, Frame]]:
    """Yields each whole frame with the offsets of its start and end. A torn tail ends the scan quietly.

    With `notes_only`, the payloads of events are neither read nor checked.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if offset == 0 and size >= FILE_HEADER_SIZE:
            _check_version(path, file, size, on_damage)
        offset = max(offset, FILE_HEADER_SIZE)
        while offset + FRAME_HEADER_SIZE <= size:
            file.seek(offset)
            header = format.parse_frame_header(file.read(FRAME_HEADER_SIZE))
            if header is None:
                following = _next_frame(file, offset + 1, size)
                on_damage(offset, following)
                offset = following
                continue
            stop = offset + FRAME_HEADER_SIZE + header.length
            skimming = notes_only and not header.is_note and stop <= size and _starts_frame(file, stop)
            file.seek(offset + FRAME_HEADER_SIZE)
            payload = b"" if skimming or stop > size else file.read(header.length)
            if skimming or (stop <= size and crc32c(payload) == header.checksum):
                yield offset, stop, Frame(header.is_note, header.first, header.end, payload)
            else:
                # Bytes may be missing from the middle, so the length is no guide to the next frame.
                following = _next_frame(file, offset + FRAME_HEADER_SIZE, size)
                if stop > size and following == size:
                    return
                on_damage(offset, following)
                stop = following
            offset = stop


def _check_version(path: Path, file: BinaryIO, size: int, on_damage: OnDamage) -> None:
    header = file.read(FILE_HEADER_SIZE)
    version = format.parse_version(header)
    if version is None:
        # Zeros are what a power cut leaves of a new file.
        if any(header) and format.FILE_MAGIC not in header and _next_frame(file, 0, size) == size:
            raise JournalError(f"{path} is not a busylog journal")
        on_damage(0, FILE_HEADER_SIZE)
    elif version > format.VERSION:
        raise JournalError(
            f"{path} is in journal format {version}, and this busylog reads up to format "
            f"{format.VERSION}: upgrade busylog to open it"
        )


def _starts_frame(file: BinaryIO, offset: int) -> bool:
    file.seek(offset)
    return file.read(len(format.FRAME_MAGIC)) == format.FRAME_MAGIC


def _next_frame(file: BinaryIO, offset: int, size: int) -> int:
    for start in range(offset, size, _SEARCH_BYTES):
        file.seek(start)
        window = file.read(min(_SEARCH_BYTES + FRAME_HEADER_SIZE, size - start))
        found = -1
        while (found := window.find(format.FRAME_MAGIC, found + 1)) >= 0:
            if format.parse_frame_header(window[found : found + FRAME_HEADER_SIZE]):
                return start + found
    return size


@dataclass
class Outline:
    """A journal's notes and extent, which can be had without reading its events."""

    notes: list[tuple[int, Note]] = field(default_factory=list)
    """Each with its position."""
    end: int = 0
    """The position after the last event."""
    size: int = 0
    """The offset after the last whole frame."""
    index: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    """Positions with their offsets, for seeking."""

    @classmethod
    def of(cls, path: Path, on_damage: OnDamage = lambda start, stop: None) -> "Outline":
        outline = cls()
        for start, stop, frame in scan(path, on_damage=on_damage, notes_only=True):
            outline.extend(start, stop, frame)
            if frame.is_note:
                try:
                    outline.notes.append((frame.first, format.decode_note(frame.payload)))
                except format.UNREADABLE:
                    on_damage(start, stop)
        return outline

    def extend(self, start: int, stop: int, frame: Frame) -> None:
        if start - self.index[-1][1] >= _INDEX_SPACING:
            self.index.append((frame.first, start))
        self.end, self.size = max(self.end, frame.end), stop

    def offset_before(self, position: int) -> int:
        return self.index[bisect_right(self.index, position, key=lambda entry: entry[0]) - 1][1]

    def all(self, kind: type[N]) -> list[tuple[int, N]]:
        return [(position, note) for position, note in self.notes if isinstance(note, kind)]
