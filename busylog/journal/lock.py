"""One writer at a time: by `flock`, or by a lease where the mount has no locks.

A lease is a file that its holder rewrites twice a second. Others watch it by their own timers, so no two
clocks are compared. Each holder's file has the next number, and only one can create that.
"""

import fcntl
import itertools
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from busylog.errors import RunLockedError
from busylog.threads import BusThread

LEASE_SECONDS = 5.0
_BEAT_SECONDS = 0.5
_LEASES, _FREE = ".lease", b"free"


class Claim(NamedTuple):
    """A file that shows, for as long as it is at its path, that the folder there is still ours."""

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
    """None means that the file system has no locks."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def lock(descriptor: int, folder: Path) -> "Lease | None":
    for _ in range(25):  # A reader holds the lock for a moment to learn if the run is live.
        if (is_locked := try_lock(descriptor)) is not False:
            return None if is_locked else Lease(folder)
        time.sleep(0.01)
    raise _locked(folder)


def is_being_written(journal: Path) -> bool:
    with journal.open("rb") as file:
        is_free = try_lock(file.fileno(), fcntl.LOCK_SH)
    return _is_held(journal.parent, _newest(journal.parent)) if is_free is None else not is_free


class Lease:
    def __init__(self, folder: Path) -> None:
        (folder / _LEASES).mkdir(exist_ok=True)
        if _is_held(folder, last := _newest(folder)):
            raise _locked(folder)
        try:
            self._descriptor = os.open(
                path := folder / _LEASES / str(last + 1), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666
            )
        except FileExistsError:
            raise _locked(folder) from None
        self.claim, self._pid, self._is_released = (
            Claim.of(path, self._descriptor),
            os.getpid(),
            threading.Event(),
        )
        if _newest(folder) != last + 1:  # Others have come and gone while this job was looking.
            os.close(self._descriptor)
            raise _locked(folder)
        path.with_name(str(last)).unlink(missing_ok=True)  # If its holder was only frozen, this tells it.
        self._thread = BusThread("lease", self._beat)

    @property
    def is_lost(self) -> bool:
        with suppress(OSError):
            return not os.fstat(self._descriptor).st_nlink
        return True

    def release(self) -> None:
        if os.getpid() == self._pid:
            self._is_released.set()
            self._thread.join(_BEAT_SECONDS)

    def _beat(self) -> None:
        for count in itertools.count():
            self._write(f"{_this_machine()} {self._pid} {count}".encode())
            if self._is_released.wait(_BEAT_SECONDS):
                break
        self._write(_FREE)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def _write(self, text: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, text.ljust(200), 0)
            os.fsync(self._descriptor)


def _newest(folder: Path) -> int:
    return max((int(path.name) for path in (folder / _LEASES).glob("*") if path.name.isdecimal()), default=0)


def _is_held(folder: Path, number: int) -> bool:
    """Takes a beat to answer for a live holder, and the whole lease for a dead one on another machine."""
    path, deadline = folder / _LEASES / str(number), time.monotonic() + LEASE_SECONDS
    try:
        first = now = path.read_bytes().split()
        while now == first and now != [_FREE] and not _has_died(now) and time.monotonic() < deadline:
            time.sleep(0.05)
            now = path.read_bytes().split()
    except FileNotFoundError:
        return _newest(folder) > number
    return now not in (first, [_FREE])


def _has_died(words: list[bytes]) -> bool:
    is_here = len(words) == 3 and words[0].decode(errors="replace") == _this_machine()
    return is_here and os.path.isdir("/proc/self") and not os.path.exists(b"/proc/" + words[1])


def _this_machine() -> str:
    """Containers may share a name and not their process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _locked(folder: Path) -> RunLockedError:
    return RunLockedError(
        f"another process is logging to {folder}. Give each job a folder of its own, "
        'or pass if_exists="new". If these are ranks of one job, build the bus after init_process_group'
    )
