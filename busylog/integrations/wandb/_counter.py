"""W&B's count of a script's rows. As in the SDK, a run's children on this machine share it."""

import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

ROWS = "wandb.log"
"""The axis of the script's rows. It is shown as "step", but is apart from the bus's steps."""

OPEN, COMMITTED, IS_SHARED = range(3)
"""The cells: the row that `log` adds to, one more than the newest complete row, and whether a child logs."""
_BYTES = 24


class RowCounter:
    """As a context manager, it keeps other processes from counting."""

    def __init__(self, path: str | None = None, open_row: int = 0) -> None:
        is_joining = path is not None and os.path.exists(path)
        if path and is_joining:
            self._descriptor, self._path = os.open(path, os.O_RDWR), path
        else:
            self._descriptor, self._path = tempfile.mkstemp(prefix="busylog-rows-")
            os.write(self._descriptor, bytes(_BYTES))
        finalizer = weakref.finalize(self, os.close, self._descriptor)
        finalizer.atexit = False
        self.cells = memoryview(mmap.mmap(self._descriptor, _BYTES)).cast("q")
        if not is_joining:
            self.cells[OPEN] = open_row
            weakref.finalize(self, _remove, self._path, os.getpid())

    def __reduce__(self) -> Any:
        return RowCounter, (self._path, self.cells[OPEN])

    def __enter__(self) -> None:
        this_process.lock.acquire()
        self.cells[IS_SHARED] = 1
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *error: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        this_process.lock.release()


def _remove(path: str, pid: int) -> None:
    if pid == os.getpid():
        with suppress(OSError):
            os.unlink(path)


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        """Keeps the rows of several threads in order."""


this_process = _Process()
os.register_at_fork(after_in_child=lambda: vars(this_process).update(vars(_Process())))
