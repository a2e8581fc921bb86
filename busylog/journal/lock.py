"""Gives a run one owner at a time, whether the mount's `flock` is sound, missing, local or mandatory.

Each process that wants the run makes a lease, which is a file of its own, and then looks for others. Of two
that come together, at least one sees the other. A lease is alive while it is locked, or while its holder goes
on touching it. Others watch that by their own timers. Nothing is ever read from a locked file, which SMB
forbids.
"""

import errno
import fcntl
import os
import random
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from secrets import token_hex
from typing import Literal, NamedTuple
from zlib import crc32

from busylog.errors import DISK_FULL, ConfigError, RunLockedError
from busylog.journal.format import GUESTS_FOLDER

LEASE_SECONDS = 5.0
_LEASE, _TIDYING = ".lease-", ".tidying-"
_TIDYING_SECONDS = 60.0
_LONG_DEAD_SECONDS = 300.0
_TRIES = 4
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


@cache
def machine() -> str:
    """Returns an id of this host and boot. Processes that share the id can see each other's locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{crc32(os.fsencode(socket.gethostname()) + (boot.read_bytes() if boot.exists() else b'')):08x}"


def this_process() -> str:
    return f"{machine()}-{os.getpid()}"


class Claim(NamedTuple):
    """The identity of a journal that we hold open. While its path leads to it, the folder is still ours."""

    path: Path
    identity: tuple[int, int]
    lease: str = ""
    """The name of a file beside it, which another job removes to take over."""

    @classmethod
    def of(cls, path: Path, descriptor: int) -> "Claim":
        return cls(path, ((found := os.fstat(descriptor)).st_dev, found.st_ino))

    def holds(self) -> bool:
        try:
            found = self.path.stat()
        except OSError:
            return False
        has_lease = not self.lease or os.path.exists(self.path.with_name(self.lease))
        return (found.st_dev, found.st_ino) == self.identity and has_lease


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool | None:
    """Returns whether the lock was taken, or None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def is_locked(path: Path) -> bool | None:
    """Returns None if the file system has no locks."""
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        is_free = try_lock(file.fileno(), fcntl.LOCK_SH)
        return None if is_free is None else not is_free
    return False


class Lease:
    def __init__(self, folder: Path) -> None:
        self._pid = os.getpid()
        self.path = folder / f"{_LEASE}{this_process()}-{folder.stat().st_ino}-{token_hex(4)}"
        self._descriptor = _locked_file(self.path)

    def renew(self) -> None:
        with suppress(OSError):
            os.utime(self._descriptor)

    @property
    def is_lost(self) -> bool:
        """Whether the lease's file is gone, as when another job has taken over from a frozen holder."""
        with suppress(OSError):
            return not os.fstat(self._descriptor).st_nlink
        return True

    def release(self, folder: Path | None) -> None:
        """`folder` is where the lease is now. A forked child only lets go of its copy of the lock."""
        descriptor, self._descriptor = self._descriptor, -1
        with suppress(OSError):
            os.close(descriptor)
            if folder and os.getpid() == self._pid:
                (folder / self.path.name).unlink()


def _locked_file(path: Path) -> int:
    """Makes the file by appending and renaming, which a run needs and some mounts of object stores lack."""
    scratch, descriptor = path.with_name(f".new{path.name}"), -1
    scratch.touch()
    try:
        _append_a_byte(scratch)
        _append_a_byte(scratch)
        descriptor = os.open(scratch, os.O_RDWR)
        try_lock(descriptor)
        scratch.rename(path)
    except OSError as error:
        with suppress(OSError):
            os.close(descriptor)
        with suppress(OSError):
            scratch.unlink()
        if error.errno not in _UNSUPPORTED:
            raise
        raise ConfigError(
            f"{path.parent} is on a mount that can't append to files or rename them ({error.strerror}), "
            'as a run needs. Pass a folder on a disk, and subscribers=[TensorBoard("s3://bucket/run")]'
        ) from None
    return descriptor


def _append_a_byte(path: Path) -> None:
    try:
        with path.open("ab", buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        if error.errno not in (*DISK_FULL, errno.EFBIG):  # A full disk is no reason to stop a job.
            raise


def acquire(folder: Path, *, is_patient: bool) -> Lease:
    """`is_patient` waits out a tidying process."""
    deadline, tries = time.monotonic() + _TIDYING_SECONDS, 0
    while True:
        was_being_tidied = is_being_tidied(folder)
        if lease := _try_to_acquire(folder):
            return lease
        is_brief = is_patient and (was_being_tidied or is_being_tidied(folder))
        tries += not is_brief
        if tries == _TRIES or time.monotonic() > deadline:
            raise locked_error(folder)
        time.sleep(random.SystemRandom().uniform(0.01, 0.15))  # Two that came together have both let go.


def _try_to_acquire(folder: Path) -> Lease | None:
    earlier = leases_in(folder)
    if _any_is_alive(earlier):
        return None
    for path in earlier:
        path.unlink(missing_ok=True)
    lease = Lease(folder)
    if leases_in(folder) == [lease.path]:
        return lease
    lease.release(folder)
    return None


def leases_in(folder: Path, process: str = "") -> list[Path]:
    return list(folder.glob(f"{_LEASE}{process}*"))


def _any_is_alive(leases: list[Path]) -> bool:
    if any(map(is_locked, leases)):
        return True
    doubtful = {path: _touched_at(path) for path in leases if not _has_died_here(path)}
    deadline = time.monotonic() + LEASE_SECONDS
    while doubtful and time.monotonic() < deadline:
        time.sleep(0.05)
        for path, before in list(doubtful.items()):
            if (touched := _touched_at(path)) is None:
                del doubtful[path]
            elif touched != before:
                return True
    return False


def _has_died_here(lease: Path) -> bool:
    """Also True for a lease that was copied along with its folder."""
    try:
        host, pid, folder, _ = lease.name.removeprefix(_LEASE).split("-")
        if host != machine():
            return False
        os.kill(int(pid), 0)
        return int(folder) != lease.parent.stat().st_ino
    except PermissionError:  # It is another user's process.
        return False
    except (OSError, ValueError, OverflowError):
        return True


def _touched_at(path: Path) -> float | None:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_mtime  # NFS asks its server at an open, and not at a stat.
    return None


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
    """For readers, who can't watch each old lease. A wrong clock can mislead them, but never a writer."""
    leases, long_ago = leases_in(journal.parent), time.time() - _LONG_DEAD_SECONDS
    recent = [path for path in leases if (_touched_at(path) or 0) > long_ago]
    return any(map(is_locked, leases)) or _any_is_alive(recent)


def holder(journal: Path) -> Literal["owner", "tidier"] | None:
    """Returns who holds the lock. A tidier may come or go, so its mark is checked before and after."""
    was_being_tidied = is_being_tidied(journal.parent)
    if not is_being_written(journal):
        return None
    return "tidier" if was_being_tidied or is_being_tidied(journal.parent) else "owner"


def locked_error(folder: Path) -> RunLockedError:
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
