"""The process's open sessions, and what happens to them at exit, on SIGTERM and across a fork."""

import _signal  # type: ignore[import-not-found]
import atexit
import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from busylog.events import Status
from busylog.masking import masked_errors
from busylog.runtime.barrier import CLOSE_SECONDS
from busylog.text import utf8
from busylog.warner import logger, terminating

_MAIN_THREAD_GRACE_SECONDS = 0.2
_NOT_OURS, _OURS = 0, 255
"""Bytes for the signals' pipe that are no signal's number. They say whose handler SIGTERM has."""
_LONGEST_TRACEBACK, _MOST_FRAMES, _LONGEST_FRAME = 20_000, 100, 2000


class Closable(Protocol):
    run_dir: Path | None

    def flush(self, *, wait: bool) -> object: ...
    def expect_a_kill(self) -> None: ...
    def begin_closing(self, status: Status) -> None: ...
    def finish_closing(self) -> object: ...
    def disown(self) -> None: ...


sessions: dict[Closable, Any] = {}
"""Maps each session to its bus, oldest first. A session stays here until it has finished closing."""

requests_to_stop = 0
"""How often Ctrl-C or SIGTERM has come, whoever handled it."""

_error_before: object = None
_watcher: "_Watcher | None" = None
_blocked = threading.local()
_exit = os._exit
_inherited: list[object] = []
"""The parent's sessions, kept alive in a forked child: collecting their loops could disturb the parent."""


def add(session: Closable, bus: object, *, on_sigterm: bool = True, on_os_exit: bool = False) -> None:
    global _error_before, _watcher
    sessions[session] = bus
    _error_before = getattr(sys, "last_value", None)
    close_first_at_exit()
    if on_os_exit:  # Child processes often end with `os._exit`, which runs no exit handler.
        os._exit = _close_and_exit  # type: ignore[assignment]
    elif "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        # A process forked by multiprocessing ends without `atexit`.
        sys.modules["multiprocessing.util"].Finalize(None, _close_at_exit, exitpriority=100)
    if on_sigterm and threading.current_thread() is threading.main_thread():
        _watcher = _watcher or _Watcher()
        _watcher.install()


def remove(session: Closable) -> bool:
    """Forgets the session. If several threads close it at once, at most one of them gets True."""
    was_open = sessions.pop(session, None) is not None
    if not sessions and _watcher is not None and threading.current_thread() is threading.main_thread():
        _watcher.uninstall()
    return was_open


def close_any_on(folder: Path) -> None:
    for session in list(sessions):
        if session.run_dir and session.run_dir.resolve() == folder.resolve():
            logger.warning("busylog: closing the bus that was still open on %s", folder)
            session.begin_closing("finished")
            session.finish_closing()


def close_first_at_exit() -> None:
    """Exit handlers run newest first, and the last drain has to come before an SDK's own handler."""
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)


def _close_and_exit(status: int) -> None:
    try:
        _close_all("failed" if status else "finished")
    finally:
        _exit(status)


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        return "finished"
    cancelled = isinstance(error, KeyboardInterrupt) or type(error).__name__ in (
        "CancelledError",
        "Cancelled",
    )
    return "interrupted" if cancelled else "failed"


def _close_all(status: Status) -> None:
    closing = list(sessions)
    for session in closing:  # All at once, so that they share one deadline.
        session.begin_closing(status)
    for session in closing:
        session.finish_closing()


def _uncaught_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    return error if error is not _error_before and not hasattr(sys, "ps1") else None


def _close_at_exit() -> None:
    with suppress(KeyboardInterrupt):
        _close_all(status_after(_uncaught_error()))


def cause() -> tuple[str, str | None] | tuple[()]:
    """The error or signal that is ending the process or the caller's block, with its traceback."""
    if terminating.is_set():
        return "SIGTERM", None
    if (error := sys.exception() or _uncaught_error()) is None:
        return ()
    # A syntax error begins with indented lines of its source.
    headline = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
    parts = [headline.strip(), *traceback.format_exception(error)[-_MOST_FRAMES:]]
    headline, *parts = masked_errors([utf8(each[:_LONGEST_FRAME]) for each in parts])
    return headline, "".join(parts)[-_LONGEST_TRACEBACK:]


class _Watcher:
    """Drains on SIGTERM, even while the main thread is stuck in a collective and runs no Python handler.

    Python writes each signal's number to a pipe. Each change of SIGTERM's handler goes into the same pipe, so
    the order there says whose signal it was, even if a script has put busylog's handler back since.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._forward_to, self._pid = -1, os.getpid()
        self._is_installed = self._is_terminating = False
        self._set_handler_unnoted = _signal.signal
        threading.Thread(target=self._watch, name="busylog signals", daemon=True).start()

    def install(self) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)
        if not self._is_installed:
            _signal.signal = self._set_handler  # `signal.signal` calls this, however it was imported.
        previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if previous != self._writer:
            self._forward_to = previous  # It is an event loop's descriptor, which still needs its signals.
        self._is_installed = True
        self._note(is_ours=self._is_ours())

    def uninstall(self) -> None:
        if self._is_terminating or not self._is_installed:
            return
        self._note(is_ours=False)
        self._is_installed = False
        if _signal.signal == self._set_handler:
            _signal.signal = self._set_handler_unnoted
        if self._is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        current = signal.set_wakeup_fd(-1)
        with suppress(OSError, ValueError):
            signal.set_wakeup_fd(self._forward_to if current == self._writer else current)
        self._forward_to = -1

    def forget(self) -> None:
        """Lets go of the pipe in a forked child, so that the child's signals don't reach the parent."""
        self._is_terminating = False
        self.uninstall()
        os.close(self._reader)
        os.close(self._writer)

    def _set_handler(self, number: int, handler: object, /) -> object:
        if number != signal.SIGTERM or threading.current_thread() is not threading.main_thread():
            return self._set_handler_unnoted(number, handler)
        # Between the two notes this thread is running, so Python itself calls the right handler.
        self._note(is_ours=False)
        try:
            return self._set_handler_unnoted(number, handler)
        finally:
            self._note(is_ours=self._is_ours())

    def _note(self, *, is_ours: bool) -> None:
        if self._is_installed and self._pid == os.getpid():
            with suppress(OSError):
                os.write(self._writer, bytes([_OURS if is_ours else _NOT_OURS]))

    def _is_ours(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._is_ours():
            return  # The user's own handler is passing the signal on, and decides what happens.
        if self is not _watcher:
            _die()
        self._is_terminating = True
        with suppress(OSError):
            os.write(self._writer, bytes([_OURS]))
        while True:  # SIGTERM would have stopped the script here, so it goes no further.
            try:
                time.sleep(1)
            except KeyboardInterrupt:
                _die()
            except BaseException:  # Such as torch's complaint that the signal killed a loader's worker.
                continue

    def _watch(self) -> None:
        global requests_to_stop
        is_ours = False
        while not self._is_terminating:
            [number] = os.read(self._reader, 1)
            if number in (_OURS, _NOT_OURS):
                is_ours = number == _OURS
                continue
            requests_to_stop += number in (signal.SIGINT, signal.SIGTERM)
            if self._forward_to >= 0:
                with suppress(OSError):
                    os.write(self._forward_to, bytes([number]))
            if number == signal.SIGTERM and not self._is_terminating:
                for session in list(sessions):
                    session.expect_a_kill()
                    session.flush(wait=False)
                if is_ours:
                    time.sleep(_MAIN_THREAD_GRACE_SECONDS)
                    self._is_terminating = True
        try:
            terminating.set()
            with suppress(RuntimeError):
                threading.Timer(CLOSE_SECONDS + 2, _die).start()  # Whatever may be stuck, the process ends.
            for session in list(sessions):
                session.expect_a_kill()
            _close_all("interrupted")
        finally:
            _die()


def _die() -> None:
    """Ends the process as SIGTERM does. `signal.signal` works only on the main thread."""
    libc_signal = ctypes.CDLL(None).signal
    libc_signal.argtypes = (ctypes.c_int, ctypes.c_void_p)
    libc_signal(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)
    _exit(128 + signal.SIGTERM)  # A container's first process is immune to its own SIGTERM.


def _before_fork() -> None:
    # SIGTERM is blocked until the child has reset its handler, as a pool may end a worker at once.
    _blocked.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _blocked.mask)


def _after_fork_in_child() -> None:
    global _watcher
    try:
        for session in sessions:
            session.disown()
        _inherited.extend(sessions.items())
        sessions.clear()
        if _watcher is not None:
            _watcher.forget()
            _watcher = None
    finally:
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
