"""A rank's own file, and the two ways in which a stack reaches it when no Python can run.

faulthandler writes the stack at a native fault. It does so too at a signal, which a timer of the kernel's
sends if native code keeps the GIL. That timer counts the looking thread's CPU time, as a thread that waits
for the GIL uses a little, and a process that is stopped uses none. A timer on the wall clock, such as
faulthandler's own, would go off as a suspended job resumes, and reading a stack that is changing can crash
the process.
"""

import ctypes
import faulthandler
import os
import signal
import struct
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from busylog.health.files import DUMPS_AT
from busylog.runtime.signals import native_handler

_SIGNAL = signal.SIGURG  # Its default is to be ignored, so one that comes late is harmless.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_TO_ONE_THREAD = 4  # SIGEV_THREAD_ID
_open: "weakref.WeakSet[OwnFile]" = weakref.WeakSet()


class _Loan:
    """Lends faulthandler a descriptor. It keeps this object until someone gives it another file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def flush(self) -> None:
        pass


class OwnFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        os.lseek(self._descriptor, DUMPS_AT, os.SEEK_SET)
        self._for_faults: weakref.ref[_Loan] | None = None
        self._for_freezes: weakref.ref[_Loan] | None = None
        self._handlers: list[object] = []
        _open.add(self)

    @property
    def sees_faults(self) -> bool:
        return bool(self._for_faults and self._for_faults())

    @property
    def sees_freezes(self) -> bool:
        return bool(self._for_freezes and self._for_freezes())

    def set_traps(self) -> None:
        """Takes only those that are free, as the process has one of each."""
        # A runtime such as Julia's handles faults of its own, and lives on.
        is_free = not (faulthandler.is_enabled() or any(map(native_handler, _FAULTS)))
        if is_free and self._for_faults is None:  # The script may have turned it off since.
            faulthandler.enable(loan := _Loan(self._descriptor))
            self._for_faults, self._handlers = weakref.ref(loan), list(map(native_handler, _FAULTS))
        if native_handler(_SIGNAL) is None:
            faulthandler.register(_SIGNAL, loan := _Loan(self._descriptor))
            self._for_freezes = weakref.ref(loan)

    def write(self, signs: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, signs[: DUMPS_AT - 1] + b"\n", 0)
            os.close(os.dup(self._descriptor))  # Closing any descriptor sends the file's bytes on NFS.

    def forget_freeze(self) -> None:
        with suppress(OSError):
            if os.lseek(self._descriptor, 0, os.SEEK_CUR) > DUMPS_AT:
                os.ftruncate(self._descriptor, DUMPS_AT)
                os.lseek(self._descriptor, DUMPS_AT, os.SEEK_SET)

    def close(self) -> None:
        _open.discard(self)
        if self.sees_freezes:
            faulthandler.unregister(_SIGNAL)
        if self.sees_faults and self._handlers == list(map(native_handler, _FAULTS)):
            faulthandler.disable()
        with suppress(OSError):
            if self.sees_faults:  # To turn it off would remove a later handler, so it keeps a descriptor.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._descriptor, inheritable=False)
            else:
                os.close(self._descriptor)


def _let_go_in_child() -> None:
    """Else a worker's fault would pass for its parent's."""
    for file in list(_open):
        file.close()


os.register_at_fork(after_in_child=_let_go_in_child)


class FreezeTimer:
    """Signals the thread that builds it, once that has used a given CPU time. Only Linux has such timers."""

    def __init__(self) -> None:
        self._id: ctypes.c_void_p | None = None
        if sys.platform == "linux":
            with suppress(OSError):
                self._library = ctypes.PyDLL("librt.so.1")  # Its calls keep the GIL.
                event = struct.pack("Piii44x", 0, _SIGNAL, _TO_ONE_THREAD, threading.get_native_id())
                id = ctypes.c_void_p()
                if self._library.timer_create(time.CLOCK_THREAD_CPUTIME_ID, event, ctypes.byref(id)) == 0:
                    self._id = id

    def set(self, seconds: float) -> None:
        """0 stops it."""
        if self._id is not None:
            whole, nanoseconds = divmod(int(seconds * 1e9), 10**9)
            self._library.timer_settime(self._id, 0, struct.pack("4l", 0, 0, whole, nanoseconds), None)

    def close(self) -> None:
        if self._id is not None:
            self._library.timer_delete(self._id)
