"""Gives a run one owner at a time: by `flock`, or by filelock's lease where the mount has no locks.

A lease is a file that its holder touches twice a second. Others watch it by their own timers, so no two
clocks are compared.
"""

import fcntl
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Literal, NamedTuple

from busylog.errors import RunLockedError
from busylog.journal.format import GUESTS_FOLDER

LEASE_SECONDS = 5.0
_BEAT_SECONDS = 0.5
_LEASE_FILE, _TIDYING = ".lease", ".tidying-"
_TIDYING_SECONDS = 60.0


class Claim(NamedTuple):
    """The identity of a file that we hold open. While its path leads to it, the folder is still ours."""

    path: Path
    identity: tuple[int, int]

    @classmethod
    def of(cls, path: Path, descriptor: int) -> "Claim":
        return cls(path, ((found := os.fstat(descriptor)).st_dev, found.st_ino))

    def holds(self) -> bool:
        try:
            return ((found := self.path.stat()).st_dev, found.st_ino) == self.identity
        except OSError:
            return False


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool | None:
    """Returns whether the lock was taken, or None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def lock_own(descriptor: int) -> bool | None:
    for _ in range(25):  # A reader holds the lock for a moment to learn if the run is live.
        if (is_locked := try_lock(descriptor)) is not False:
            return is_locked
        time.sleep(0.01)
    return False


def lock(descriptor: int, folder: Path, *, is_patient: bool) -> "Lease | None":
    """Locks the run, and returns the lease if one was needed. `is_patient` waits out a tidying process."""
    deadline = time.monotonic() + _TIDYING_SECONDS
    while True:
        was_being_tidied = is_being_tidied(folder)
        with suppress(RunLockedError):
            if (is_locked := lock_own(descriptor)) is not False:
                return None if is_locked else Lease(folder)
        if not (is_patient and (was_being_tidied or is_being_tidied(folder))) or time.monotonic() > deadline:
            raise _locked(folder)


@contextmanager
def tidying(folder: Path) -> Iterator[Path]:
    """Leaves a mark to say that a process other than the owner is about to hold the lock briefly."""
    (mark := folder / GUESTS_FOLDER / f"{_TIDYING}{token_hex(4)}").touch()
    try:
        yield mark
    finally:
        mark.unlink(missing_ok=True)


def marks_of_tidying(folder: Path) -> list[Path]:
    return list((folder / GUESTS_FOLDER).glob(f"{_TIDYING}*"))


def is_being_tidied(folder: Path) -> bool:
    return bool(marks_of_tidying(folder))


def is_being_written(journal: Path) -> bool:
    with journal.open("rb") as file:
        is_free = try_lock(file.fileno(), fcntl.LOCK_SH)
    if is_free is None:
        return any(_renewals(journal.with_name(_LEASE_FILE), LEASE_SECONDS))
    return not is_free


def holder(journal: Path) -> Literal["owner", "tidier"] | None:
    """Returns who holds the lock. A tidier may come or go, so its mark is checked before and after."""
    was_being_tidied = is_being_tidied(journal.parent)
    if not is_being_written(journal):
        return None
    return "tidier" if was_being_tidied or is_being_tidied(journal.parent) else "owner"


class Lease:
    def __init__(self, folder: Path) -> None:
        from filelock import SoftFileLease, Timeout

        path, self._pid = folder / _LEASE_FILE, os.getpid()
        self._lease = SoftFileLease(
            path, lease_duration=LEASE_SECONDS, heartbeat_interval=_BEAT_SECONDS, thread_local=False
        )
        renewals = _renewals(path, 2 * LEASE_SECONDS)
        while not self._lease.is_locked:
            try:
                self._lease.acquire(timeout=0)
            except Timeout:
                if next(renewals, True):  # There is no need to sit out the lease of a holder that lives.
                    raise _locked(folder) from None
        self._descriptor = os.open(path, os.O_RDONLY)
        self.claim = Claim.of(path, self._descriptor)

    @property
    def is_lost(self) -> bool:
        """Whether the lease's file is gone, as when another job has taken over from a frozen holder."""
        with suppress(OSError):
            return not os.fstat(self._descriptor).st_nlink
        return True

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)
            if os.getpid() == self._pid:
                self._lease.release()


def _renewals(path: Path, seconds: float) -> Iterator[bool]:
    """Polls the lease and yields whether it has been renewed, until `seconds` pass or its file is gone."""
    first, deadline = None, time.monotonic() + seconds
    with suppress(FileNotFoundError):
        while time.monotonic() < deadline:
            with path.open("rb") as file:  # A network file system checks with its server only at an open.
                touched = os.fstat(file.fileno()).st_mtime_ns
            first = first or touched
            yield touched != first
            time.sleep(0.05)
    yield False


def _locked(folder: Path) -> RunLockedError:
    process = getattr(sys.modules.get("multiprocessing"), "current_process", object)()
    if getattr(process, "_inheriting", False):  # multiprocessing sets this while a child imports the script.
        return RunLockedError(
            f"a child process is building a second Bus on {folder}, because it imports the script. Build the "
            'bus under `if __name__ == "__main__":`, and log from children through busylog.current()'
        )
    return RunLockedError(
        f"another process is logging to {folder}. To add to its run, use Bus.attach. Otherwise give each job "
        'a folder of its own, or pass if_exists="new". If these are ranks of one job, build the bus after '
        "init_process_group"
    )
