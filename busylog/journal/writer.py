"""The owner's hold on a journal: it takes the lock, cuts off a torn tail, and appends."""

import errno
import itertools
import os
import shlex
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from busylog._base import files
from busylog._base.warner import Warner
from busylog.errors import RunExistsError
from busylog.journal import cursors, format
from busylog.journal.format import Declarer, Frame
from busylog.journal.index import Index
from busylog.journal.lock import Claim, Lease, acquire, is_locked, locked_error, marks_of_tidying
from busylog.journal.outline import Outline
from busylog.journal.reader import damage_message


class JournalWriter:
    """One thread appends. Another calls `sync`, which may take seconds."""

    _descriptor: int
    _journal: Claim
    _lease: Lease | None

    def __init__(self, folder: Path, warn: Warner, *, is_tidying: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lease = acquire(folder, is_patient=not is_tidying)
        try:
            self._open(folder / format.FILE_NAME)
        except BaseException:
            lease.release(folder)
            raise
        self._lease, self.claim = lease, self._journal._replace(lease=lease.path.name)
        try:
            if is_locked(self.path):  # Up to version 0.2.0, a job locked the journal itself.
                raise locked_error(folder)
            index = Index(self.path, lambda start, stop: warn(damage_message(self.path, start, stop)), warn)
            self.outline, self.indexed = index.outline(), index.stored_up_to
            header = os.pread(self._descriptor, format.FILE_HEADER_SIZE, 0)
            self._is_older = format.parse_version(header) not in (None, format.VERSION)
            if os.fstat(self._descriptor).st_size > self.outline.size:
                os.ftruncate(self._descriptor, self.outline.size)
            if not self.outline.size:  # Any cursors belong to a journal that was deleted.
                cursors.remove_all(folder)
            left_behind = [*index.unfinished(), *([] if is_tidying else marks_of_tidying(folder))]
            # A guest may still be writing its media.
            if not any((folder / format.GUESTS_FOLDER).glob("*.busylog")):
                left_behind += (folder / format.MEDIA_FOLDER).glob(".*.part")
            for path in left_behind:
                path.unlink(missing_ok=True)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path) -> None:
        self.path, self.outline, self.indexed = path, Outline(), 0
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._by_descriptor = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self.claim = self._journal = Claim.of(path, self._descriptor)
        self._lease = None
        self._is_older, self._declarer = False, Declarer()
        self._unsynced: deque[tuple[int, bytes]] = deque()
        """What was written since the last sync, with its offset. A failure may take it out of the file."""
        self._bytes_written = self._bytes_synced = self._write_failures = self._failures_mended = 0
        self._has_sync_failed = False

    def folder_now(self) -> Path | None:
        """Returns the run's folder, even if it was moved, or None if it was deleted or taken over."""
        return None if self._lease and self._lease.is_lost else self._folder_of_journal()

    def _folder_of_journal(self) -> Path | None:
        with suppress(OSError):
            path = self.path if self._journal.holds() else self._by_descriptor.readlink()
            return path.parent if self._journal._replace(path=path).holds() else None
        return None

    def readable_path(self) -> Path:
        return self.path if self._journal.holds() else self._by_descriptor

    def keep_alive(self) -> None:
        """Call this every second."""
        if self._lease:
            self._lease.renew()

    @property
    def is_taken_over(self) -> bool:
        return self._lease is not None and self._lease.is_lost and self._journal.holds()

    def displacement(self) -> str | None:
        """Returns a warning if the folder was moved, deleted or taken over, and otherwise None."""
        if self.claim.holds():
            return None
        if folder := self.folder_now():
            return (
                f"{self.path.parent} is now {folder}. The journal and media go on there, but subscribers "
                f"that use the folder have stopped. Afterwards, run: busylog sync {shlex.quote(str(folder))}"
            )
        if self.is_taken_over:
            return f"another job took over {self.path.parent} while this one was frozen, so this logs no more"
        return (
            f"the journal was deleted from {self.path.parent}, so subscribers that use that have stopped. "
            f"This job has the journal, without media, until it ends. To keep it, copy {self._by_descriptor} "
            f"into a new folder as {format.FILE_NAME}"
        )

    def append(self, frames: Sequence[Frame]) -> None:
        """Writes all of the frames, or none."""
        if self._lease and self._lease.is_lost and os.fstat(self._descriptor).st_nlink:
            raise OSError(errno.ESTALE, "another job has taken over the folder")
        outline = self.outline
        if self._is_older or not outline.size:
            self._write_header()
        placed = list(self._declarer.placed(frames, outline.size))
        try:
            self._write(outline.size, b"".join([chunk for _, chunk in placed]))
        except OSError:
            self._declarer = Declarer()  # The latest declarations never reached the file.
            raise
        for frame, chunk in placed:
            outline.extend(outline.size, outline.size + len(chunk), frame)

    def _write_header(self) -> None:
        """Also migrates an older journal, whose frames stay as they are. A kill can't split the write."""
        header = format.file_header()
        if self._is_older:
            os.pwrite(self._descriptor, header, 0)
            os.fsync(self._descriptor)  # An older busylog must never find new frames after an old header.
        else:
            self._write(0, header)
        self._is_older, self.outline.size = False, max(self.outline.size, len(header))

    def _write(self, offset: int, data: bytes) -> None:
        try:
            files.write_at(self._descriptor, offset, [data])
        except OSError:
            self._write_failures += 1  # NFS reports the loss of earlier writes at a later one.
            raise
        self._unsynced.append((offset, data))
        self._bytes_written += len(data)

    @property
    def unsynced_bytes(self) -> int:
        return self._bytes_written - self._bytes_synced

    @property
    def is_in_doubt(self) -> bool:
        """Whether bytes that were written may have been lost, until a sync has succeeded."""
        return self._has_sync_failed or self._write_failures > self._failures_mended

    def sync(self) -> None:
        """The kernel reports a loss only once, and drops the bytes. So they are written again."""
        failures, unsynced = self._write_failures, self._unsynced.copy()
        try:
            if self.is_in_doubt and not (self._lease and self._lease.is_lost):
                for offset, data in unsynced:
                    files.overwrite(self._descriptor, offset, data)
            os.fsync(self._descriptor)
            self._hand_over()
        except OSError:
            self._has_sync_failed = True
            raise
        if not self._bytes_synced:
            files.sync_folder(self.path.parent)
        self._has_sync_failed, self._failures_mended = False, failures
        if self._write_failures == failures:
            for _ in unsynced:
                self._bytes_synced += len(self._unsynced.popleft()[1])

    def _hand_over(self) -> None:
        """Closing any descriptor sends the file's bytes on NFS, and is what stores them on gcsfuse."""
        os.close(os.dup(self._descriptor))

    def close(self) -> None:
        """Also drops the lock, once every forked copy of this process has done the same."""
        folder = self._folder_of_journal() or self.path.parent
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)
        if self._lease:
            self._lease.release(folder)


def claim_new(folder: Path, *, numbered: bool) -> Path:
    """Claims the folder for a new run. If it is taken and `numbered`, claims `folder-2` or the next."""
    for number in itertools.count(1):
        candidate = folder if number == 1 else folder.with_name(f"{folder.name}-{number}")
        candidate.mkdir(parents=True, exist_ok=True)
        try:
            (candidate / format.FILE_NAME).touch(exist_ok=False)  # If jobs start together, only one succeeds.
        except FileExistsError:
            if not numbered:
                raise RunExistsError(
                    f'{folder} already holds a run: choose another, or pass if_exists="resume" or "new"'
                ) from None
        else:
            break
    return candidate
