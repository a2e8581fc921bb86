"""The owner's hold on a journal: it takes the lock, cuts off a torn tail, and appends."""

import errno
import itertools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from busylog import files
from busylog.errors import RunExistsError
from busylog.journal import cursors, format
from busylog.journal.format import Declarer, Frame
from busylog.journal.index import Index
from busylog.journal.lock import Claim, Lease, lock, marks_of_tidying
from busylog.journal.outline import Outline
from busylog.journal.reader import damage_message
from busylog.warner import Warner


class JournalWriter:
    _descriptor: int
    _journal: Claim
    _lease: Lease | None

    def __init__(self, folder: Path, warn: Warner, *, is_tidying: bool = False) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._open(folder / format.FILE_NAME)
        try:
            self._lease = lock(self._descriptor, folder, is_patient=not is_tidying)
            self.claim = self._lease.claim if self._lease else self._journal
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

    def folder_now(self) -> Path | None:
        """Returns the run's folder, even if it was moved, or None if it was deleted or taken over."""
        if self._lease and self._lease.is_lost:
            return None
        with suppress(OSError):
            path = self.path if self._journal.holds() else self._by_descriptor.readlink()
            return path.parent if self._journal._replace(path=path).holds() else None
        return None

    def readable_path(self) -> Path:
        return self.path if self._journal.holds() else self._by_descriptor

    def displacement(self) -> str | None:
        """Returns a warning if the folder was moved, deleted or taken over, and otherwise None."""
        if self.claim.holds() and self._journal.holds():
            return None
        if folder := self.folder_now():
            return (
                f"{self.path.parent} is now {folder}. The journal and media go on there, but subscribers "
                f"that use the folder have stopped. Afterwards, run: busylog sync {shlex.quote(str(folder))}"
            )
        if self._lease and self._lease.is_lost and self._journal.holds():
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
            files.write_at(self._descriptor, outline.size, [b"".join([chunk for _, chunk in placed])])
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
            files.write_at(self._descriptor, 0, [header])
        self._is_older, self.outline.size = False, max(self.outline.size, len(header))

    def sync(self) -> None:
        os.fsync(self._descriptor)
        files.sync_folder(self.path.parent)

    def close(self) -> None:
        """Also drops the lock, once every forked copy of this process has done the same."""
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)
        if self._lease:
            self._lease.release()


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
