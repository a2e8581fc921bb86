"""The one process's hold on a journal: lock it, cut a torn tail, append."""

import errno
import fcntl
import itertools
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from busylog import files
from busylog.errors import RunExistsError, RunLockedError
from busylog.journal import cursors, format
from busylog.journal.format import Frame
from busylog.journal.reader import Outline, damage_message
from busylog.warner import Warner


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems are mounted without locks.
        pass
    return True


def is_being_written(path: Path) -> bool:
    with path.open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)


class JournalWriter:
    def __init__(self, folder: Path, warn: Warner) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / format.FILE_NAME
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._lock()
            self.outline = Outline.of(
                self.path, lambda start, stop: warn(damage_message(self.path, start, stop))
            )
            if os.fstat(self._descriptor).st_size > self.outline.size:
                os.ftruncate(self._descriptor, self.outline.size)
            if not self.outline.size:  # Any cursors are of a journal that was deleted.
                cursors.remove_all(folder)
            for unfinished in (folder / format.MEDIA_FOLDER).glob(".*.part"):
                unfinished.unlink()
        except BaseException:
            self.close()
            raise

    def _lock(self) -> None:
        for _ in range(25):  # A reader holds the lock for a moment to learn if the run is live.
            if try_lock(self._descriptor):
                return
            time.sleep(0.01)
        raise RunLockedError(
            f"another process is logging to {self.path.parent}. Give each job a folder of its own, "
            'or pass if_exists="new". If these are ranks of one job, build the bus after init_process_group'
        )

    def append(self, frames: Sequence[Frame]) -> None:
        """Writes all of the frames, or none."""
        outline = self.outline
        header = b"" if outline.size else format.file_header()
        chunks = [format.frame_bytes(frame) for frame in frames]
        files.write_at(self._descriptor, outline.size, b"".join([header, *chunks]))
        outline.size += len(header)
        for frame, chunk in zip(frames, chunks, strict=True):
            outline.extend(outline.size, outline.size + len(chunk), frame)

    def sync(self) -> None:
        if not os.fstat(self._descriptor).st_nlink:
            raise OSError(errno.ENOENT, "the journal was deleted")
        os.fsync(self._descriptor)
        files.sync_folder(self.path.parent)

    def close(self) -> None:
        """Also drops the lock, once every forked copy of this process has done the same."""
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)


def claim_new(folder: Path, *, numbered: bool) -> Path:
    """The folder if it holds no run. Otherwise, if `numbered`, the first such folder beside it."""
    for number in itertools.count(1):
        candidate = folder if number == 1 else folder.with_name(f"{folder.name}-{number}")
        candidate.mkdir(parents=True, exist_ok=True)
        try:
            (candidate / format.FILE_NAME).touch(exist_ok=False)  # Of jobs that start together, one gets it.
        except FileExistsError:
            if not numbered:
                raise RunExistsError(
                    f'{folder} already holds a run: choose another, or pass if_exists="resume" or "new"'
                ) from None
        else:
            break
    return candidate
