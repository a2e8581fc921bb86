"""Guests' journals. Each guest writes its own, and the run's owner copies the events from there."""

import heapq
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from busylog.journal import format
from busylog.journal.format import GUESTS_FOLDER, Frame
from busylog.journal.lock import is_locked, machine, try_lock
from busylog.journal.outline import Outline
from busylog.journal.reader import Scanner
from busylog.journal.records import Closed, Data, Encoded, Record
from busylog.journal.writer import JournalWriter

OnGuestDamage = Callable[[Path, int, int], None]

_FILE_NAME = re.compile(r"(?P<id>[0-9a-f]{16}-[0-9a-f]+)\.(?P<machine>[0-9a-f]{8})\.(?P<name>.+)\.busylog")
_TOUCH_SECONDS = 10.0


class GuestFile(NamedTuple):
    id: str
    """The id begins with the time, so guests sort roughly by age."""
    name: str
    is_from_here: bool
    path: Path

    def is_locked(self) -> bool | None:
        """Returns None if the file system has no locks."""
        return is_locked(_lock_of(self.path))

    def remove(self) -> None:
        _lock_of(self.path).unlink(missing_ok=True)
        self.path.unlink()


def _lock_of(journal: Path) -> Path:
    """A file of its own, as SMB lets nobody read a file that is locked."""
    return journal.with_name(f".{journal.name.partition('.')[0]}.lock")


def names_in(run_dir: Path) -> list[str] | None:
    """Returns the file names in the run's guests folder, or None if that folder is missing."""
    try:
        return os.listdir(run_dir / GUESTS_FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        return None


def guest_file(run_dir: Path, file_name: str) -> GuestFile | None:
    if (found := _FILE_NAME.fullmatch(file_name)) is None or not (
        path := run_dir / GUESTS_FOLDER / file_name
    ).is_file():
        return None
    name = unquote(os.fsencode(found["name"]), errors="replace")
    return GuestFile(found["id"], name, found["machine"] == machine(), path)


def listed(run_dir: Path) -> list[GuestFile]:
    return sorted(filter(None, (guest_file(run_dir, name) for name in names_in(run_dir) or ())))


class GuestWriter(JournalWriter):
    """Writes a guest's journal. Its lock and its touches only show that the guest is alive."""

    def __init__(self, run_dir: Path, name: str, session: str) -> None:
        (run_dir / GUESTS_FOLDER).mkdir(exist_ok=True)
        file_name = f"{time.time_ns():016x}-{session}.{machine()}.{quote(name, safe='')}.busylog"
        path = run_dir / GUESTS_FOLDER / file_name
        self._lock = _lock_of(path).open("wb", buffering=0)
        try_lock(self._lock.fileno())
        self._open(path)
        self._touched_at, self._is_deleted = time.monotonic(), False

    def folder_now(self) -> Path | None:
        return folder.parent if (folder := super().folder_now()) else None

    def keep_alive(self) -> None:
        if time.monotonic() - self._touched_at > _TOUCH_SECONDS:
            self._touched_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._descriptor)

    def displacement(self) -> str | None:
        # Once the guest has closed, its journal may rightly be removed.
        if not any(isinstance(note, Closed) for _, note in self.outline.notes[-1:]):
            self._is_deleted = self.folder_now() is None  # A move is harmless, as the owner follows it.
        if not self._is_deleted:
            return None
        return (
            f"{self.path} was deleted, so this guest's events no longer reach the run. It has them until it "
            f"ends. To keep them, copy {self._by_descriptor} into a new folder as {format.FILE_NAME}"
        )

    def append(self, frames: Sequence[Frame]) -> None:
        super().append(frames)
        try:
            self._hand_over()
        except OSError:
            self._write_failures += 1

    def close(self) -> None:
        super().close()
        self._lock.close()


class GuestReader:
    """Gives each of a guest's records once, with the guest's name on it."""

    def __init__(self, file: GuestFile, cursor: tuple[int, int], on_damage: OnGuestDamage) -> None:
        self.file, self.cursor = file, cursor
        """The position after the last record given, and the offset of a stretch from which to read on."""
        self.has_closed = False
        self._on_damage, self._stretch, self._encoded = on_damage, cursor[1], 0
        self._scanner = Scanner(file.path, cursor[1], lambda *span: on_damage(file.path, *span))
        self._held: deque[tuple[int, int, list[Record]]] = deque()

    @property
    def waits_for_media(self) -> bool:
        return bool(self._held)

    def batches(self, *, may_be_encoding: bool = False) -> Iterator[list[Record]]:
        """Yields the new records. With `may_be_encoding`, stops at the first whose media isn't ready."""
        for start, stop, frame in self._scanner.frames():
            if frame.kind == format.STRETCH:
                self._stretch = start
            elif frame.kind == format.NOTE:
                self._take_note(frame, start, stop)
            elif frame.kind == format.EVENTS and frame.end > self.cursor[0]:
                if (records := format.records_of(frame)) is None:
                    self._on_damage(self.file.path, start, stop)
                    continue
                first = max(frame.first, self.cursor[0])
                self._held.append((first, self._stretch, records[first - frame.first :]))
            yield from self._released(may_be_encoding)
        yield from self._released(may_be_encoding and not self.has_closed)

    def _take_note(self, frame: Frame, start: int, stop: int) -> None:
        try:
            note = format.decode_note(frame.payload)
        except format.UNREADABLE:
            self._on_damage(self.file.path, start, stop)
        else:
            self.has_closed |= isinstance(note, Closed)
            self._encoded = note.position if isinstance(note, Encoded) else self._encoded

    def _released(self, may_be_encoding: bool) -> Iterator[list[Record]]:
        while self._held:
            first, stretch, records = self._held.popleft()
            for at, record in enumerate(records):
                record.guest = self.file.name
                if may_be_encoding and type(record) is Data and record.file and first + at >= self._encoded:
                    self._held.appendleft((first + at, stretch, records[at:]))
                    if at:
                        self.cursor = (first + at, stretch)
                        yield records[:at]
                    return
            self.cursor = (first + len(records), stretch)
            yield records


def untaken(
    run_dir: Path, outline_now: Callable[[], Outline], on_damage: OnGuestDamage
) -> tuple[Outline, list[Record]]:
    """Returns an outline and the guests' records that it lacks, even while the owner is copying them."""
    files, outline = listed(run_dir), outline_now()
    found: dict[GuestFile, list[tuple[int, Record]]] = {}
    for file in files:
        reader, found[file] = GuestReader(file, outline.guests.get(file.id, (0, 0)), on_damage), []
        with suppress(FileNotFoundError):
            for records in reader.batches():
                found[file] += enumerate(records, reader.cursor[0] - len(records))
    while files:  # A guest's file is removed only once the run's journal has all of its records.
        outline = outline_now()
        files = [file for file in found if not file.path.exists()]
        found = {file: each for file, each in found.items() if file not in files}
    return outline, in_order_of_time(
        [record for at, record in records if at >= outline.guests.get(file.id, (0, 0))[0]]
        for file, records in found.items()
    )


def in_order_of_time(of_each_guest: Iterable[list[Record]]) -> list[Record]:
    """Merges guests' records by time, but keeps each guest's own order even if its clock went back."""
    return list(heapq.merge(*of_each_guest, key=attrgetter("time")))
