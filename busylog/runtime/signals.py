"""Stands in for the default action of the signals that end a job, so that the logs are drained first.

It works while the main thread is stuck in a collective, and so runs no Python handler. Python writes each
signal's number to a pipe, which a thread reads. Each change of a handler goes into the same pipe, so the
order there says whose signal it was, even if the script has put the default back since.

The script sees the default in place of our handler, as Lightning won't requeue on a signal that has one.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from busylog.runtime.barrier import CLOSE_SECONDS

FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_MAIN_THREAD_GRACE_SECONDS = 0.2
_THEIRS, _OURS = 128, 192
"""Added to a signal's number, these give the bytes for the pipe that say whose handler it has."""

_exit = os._exit
native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class SignalWatcher:
    def __init__(self, on_signal: Callable[[int], None], on_fatal: Callable[[int], None]) -> None:
        """`on_signal` hears of every signal that Python handles, and `on_fatal` of the one that kills."""
        self._on_signal, self._on_fatal = on_signal, on_fatal
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._forward_to, self._pid = -1, os.getpid()
        self._is_installed = False
        self._dying_of = 0
        self._pythons_own: int | None = None
        self._set_unnoted, self._get_unhidden = _signal.signal, _signal.getsignal
        threading.Thread(target=self._watch, name="busylog signals", daemon=True).start()

    def install(self) -> None:
        previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if previous != self._writer:
            self._forward_to = previous  # It is an event loop's descriptor, which still needs its signals.
        if not self._is_installed:
            # The functions in `signal` call these, however they were imported.
            _signal.signal, _signal.getsignal = self._set_handler, self._get_handler
        self._is_installed = True
        for number in FATAL:
            if native_handler(number) is None:  # Python doesn't know of handlers such as faulthandler's.
                self._set_handler(number, _signal.SIG_DFL)

    def uninstall(self) -> None:
        if self._dying_of or not self._is_installed:
            return
        for number in filter(self._is_ours, FATAL):
            self._note(_THEIRS + number)
            if native_handler(number) == self._pythons_own:  # Else one such as faulthandler's came since.
                self._set_unnoted(number, _signal.SIG_DFL)
        self._is_installed = False
        if _signal.signal == self._set_handler:
            _signal.signal, _signal.getsignal = self._set_unnoted, self._get_unhidden
        current = signal.set_wakeup_fd(-1)
        with suppress(OSError, ValueError):
            signal.set_wakeup_fd(self._forward_to if current == self._writer else current)
        self._forward_to = -1

    def forget(self) -> None:
        """Lets go of the pipe in a forked child, so that the child's signals don't reach the parent."""
        self._dying_of = 0
        self.uninstall()
        os.close(self._reader)
        os.close(self._writer)

    def _get_handler(self, number: int, /) -> object:
        return self._as_shown(self._get_unhidden(number))

    def _set_handler(self, number: int, handler: object, /) -> object:
        is_main = threading.current_thread() is threading.main_thread()
        if not (number in FATAL and is_main and self._is_installed):
            return self._set_unnoted(number, handler)
        # Between the two notes this thread is running, so Python itself calls the right handler.
        self._note(_THEIRS + number)
        try:
            previous = self._set_unnoted(number, self._handle if handler == _signal.SIG_DFL else handler)
            if handler == _signal.SIG_DFL:
                self._pythons_own = native_handler(number)
        finally:
            if self._is_ours(number):
                self._note(_OURS + number)
        return self._as_shown(previous)

    def _as_shown(self, handler: object) -> object:
        return _signal.SIG_DFL if handler == self._handle else handler

    def _is_ours(self, number: int) -> bool:
        return bool(self._get_unhidden(number) == self._handle)

    def _note(self, byte: int) -> None:
        if self._pid == os.getpid():
            with suppress(OSError):
                os.write(self._writer, bytes([byte]))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._pid != os.getpid() or not self._is_installed:
            _die(number)
        self._dying_of = self._dying_of or number
        self._note(_OURS + number)  # Only to wake the thread.
        while True:  # The signal would have stopped the script here, so it goes no further.
            try:
                time.sleep(1)
            except KeyboardInterrupt:
                _die(number)
            except BaseException:  # Such as torch's complaint that the signal killed a loader's worker.
                continue

    def _watch(self) -> None:
        ours: set[int] = set()
        while not self._dying_of:
            [byte] = os.read(self._reader, 1)
            if byte >= _OURS:
                ours.add(byte - _OURS)
            elif byte >= _THEIRS:
                ours.discard(byte - _THEIRS)
            else:
                self._pass_on(byte)
                if byte in ours:
                    time.sleep(_MAIN_THREAD_GRACE_SECONDS)
                    self._dying_of = self._dying_of or byte
        try:
            with suppress(RuntimeError):  # Whatever may be stuck, the process ends.
                threading.Timer(CLOSE_SECONDS + 2, _die, [self._dying_of]).start()
            self._on_fatal(self._dying_of)
        finally:
            _die(self._dying_of)

    def _pass_on(self, number: int) -> None:
        if self._forward_to >= 0:
            with suppress(OSError):
                os.write(self._forward_to, bytes([number]))
        self._on_signal(number)


def _die(number: int) -> NoReturn:
    """Ends the process as the signal does. `signal.signal` works only on the main thread."""
    _set_native_handler(number, None)
    os.kill(os.getpid(), number)
    time.sleep(1)
    _exit(128 + number)  # A container's first process is immune to its own signals.
