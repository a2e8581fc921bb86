"""The journals of attached processes. Each writes its own, and the run's owner takes events from there."""

import fcntl
import heapq
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote
from zlib import crc32

from busylog.journal import format
from busylog.journal.format import GUESTS_FOLDER, Frame
from busylog.journal.lock import lock_own, try_lock
from busylog.journal.outline import Outline
from busylog.journal.reader import Scanner
from busylog.journal.records import Closed, Data, Encoded, Record
from busylog.journal.writer import JournalWriter

OnGuestDamage = Callable[[Path, int, int], None]

_FILE_NAME = re.compile(r"(?P<id>[0-9a-f]{16}-[0-9a-f]+)\.(?P<machine>[0-9a-f]{8})\.(?P<name>.+)\.busylog")
_TOUCH_SECONDS = 10.0


@cache
def _machine() -> str:
    """The same for all processes that are sure to see each other's locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{crc32(os.fsencode(socket.gethostname()) + (boot.read_bytes() if boot.exists() else b'')):08x}"


class GuestFile(NamedTuple):
    id: str
    """It begins with the time, so guests sort roughly by age."""
    name: str
    is_from_here: bool
    path: Path

    def is_locked(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            return try_lock(file.fileno(), fcntl.LOCK_SH) is False
        return False


def names_in(run_dir: Path) -> list[str] | None:
    """None if there is no such folder."""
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
    return GuestFile(found["id"], name, found["machine"] == _machine(), path)


def listed(run_dir: Path) -> list[GuestFile]:
    return sorted(filter(None, (guest_file(run_dir, name) for name in names_in(run_dir) or ())))


class GuestWriter(JournalWriter):
    """No other process writes its file. Its lock, and a touch now and then, only show that it lives."""

    def __init__(self, run_dir: Path, name: str, session: str) -> None:
        (run_dir / GUESTS_FOLDER).mkdir(exist_ok=True)
        file_name = f"{time.time_ns():016x}-{session}.{_machine()}.{quote(name, safe='')}.busylog"
        self._open(run_dir / GUESTS_FOLDER / file_name)
        lock_own(self._descriptor)
        self._touched_at, self._is_deleted = time.monotonic(), False

    def folder_now(self) -> Path | None:
        return folder.parent if (folder := super().folder_now()) else None

    def displacement(self) -> str | None:
        if time.monotonic() - self._touched_at > _TOUCH_SECONDS:
            self._touched_at = time.monotonic()
            with suppress(OSError):
                os.utime(self._descriptor)
        if not any(isinstance(note, Closed) for _, note in self.outline.notes[-1:]):  # Else it may be spent.
            self._is_deleted = self.folder_now() is None  # If the folder was moved, its owner follows it.
        if not self._is_deleted:
            return None
        return (
            f"{self.path} was deleted, so this guest's events no longer reach the run. It has them until it "
            f"ends. To keep them, copy {self._by_descriptor} into a new folder as {format.FILE_NAME}"
        )

    def append(self, frames: Sequence[Frame]) -> None:
        super().append(frames)
        os.close(os.dup(self._descriptor))  # NFS sends what has been written at any close.


class GuestReader:
    """Gives each of a guest's records once, with the guest's name on it."""

    def __init__(self, file: GuestFile, cursor: tuple[int, int], on_damage: OnGuestDamage) -> None:
        self.file, self.cursor = file, cursor
        """The position after what has been given, and the offset from which that can be found."""
        self.has_closed = False
        self._on_damage, self._stretch, self._encoded = on_damage, cursor[1], 0
        self._scanner = Scanner(file.path, cursor[1], lambda *span: on_damage(file.path, *span))
        self._held: deque[tuple[int, int, list[Record]]] = deque()

    @property
    def waits_for_media(self) -> bool:
        return bool(self._held)

    def batches(self, *, may_be_encoding: bool = False) -> Iterator[list[Record]]:
        """What has been written by now. If `may_be_encoding`, only up to the first file that isn't done."""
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
    """An outline, and the guests' records that it doesn't have, even while the owner is taking them."""
    files, outline = listed(run_dir), outline_now()
    found: dict[GuestFile, list[tuple[int, Record]]] = {}
    for file in files:
        reader, found[file] = GuestReader(file, outline.guests.get(file.id, (0, 0)), on_damage), []
        with suppress(FileNotFoundError):
            for records in reader.batches():
                found[file] += enumerate(records, reader.cursor[0] - len(records))
    while files:  # A file is removed only once the journal has all of it.
        outline = outline_now()
        files = [file for file in found if not file.path.exists()]
        found = {file: each for file, each in found.items() if file not in files}
    return outline, in_order_of_time(
        [record for at, record in records if at >= outline.guests.get(file.id, (0, 0))[0]]
        for file, records in found.items()
    )


def in_order_of_time(of_each_guest: Iterable[list[Record]]) -> list[Record]:
    """Each guest's own order is kept, whatever its clock has done."""
    return list(heapq.merge(*of_each_guest, key=attrgetter("time")))
