"""The process's open sessions, and what happens to them at exit, on a signal and across a fork."""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from busylog._base.warner import logger, terminating
from busylog.events import Status
from busylog.runtime import exit_error
from busylog.runtime.signals import FATAL, SignalWatcher


class Closable(Protocol):
    run_dir: Path | None

    def start_flushing(self) -> None: ...
    def expect_a_kill(self) -> None: ...
    def begin_closing(self, status: Status) -> None: ...
    def finish_closing(self) -> object: ...
    def disown(self) -> None: ...


sessions: dict[Closable, Any] = {}
"""Maps each session to its bus, oldest first. A session stays here until it has finished closing."""

requests_to_stop = 0
"""How often Ctrl-C, SIGTERM or SIGHUP has come, whoever handled it."""

last_signal = ("", 0.0)
"""The name and the time of the last signal that may end a job, whoever handled it."""
_fatal_signal = ""
_watcher: SignalWatcher | None = None
_blocked = threading.local()
_exit = os._exit
_inherited: list[object] = []
"""The parent's sessions, kept alive in a forked child: collecting their loops could disturb the parent."""


def add(session: Closable, bus: object, *, on_signals: bool = True, on_os_exit: bool = False) -> None:
    global _watcher
    sessions[session] = bus
    exit_error.start_watching()
    close_first_at_exit()
    if on_os_exit:  # Child processes often end with `os._exit`, which runs no exit handler.
        close_at_os_exit()
    elif "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        # A process forked by multiprocessing ends without `atexit`.
        sys.modules["multiprocessing.util"].Finalize(None, _close_at_exit, exitpriority=100)
    if on_signals and threading.current_thread() is threading.main_thread():
        _watcher = _watcher or SignalWatcher(_on_signal, _on_fatal_signal)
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


def close_at_os_exit() -> None:
    os._exit = _close_and_exit  # type: ignore[assignment]


def _close_and_exit(status: int) -> None:
    try:
        _close_all("failed" if status else "finished")
    finally:
        _exit(status)


def status_after(error: BaseException | None) -> Status:
    status = exit_error.status_after(error)
    # A handler that exits with a code, such as 143, only passes on its signal.
    is_bare_exit = error is not None and isinstance(exit_error.behind(error), SystemExit)
    return "interrupted" if status == "failed" and is_bare_exit and requests_to_stop else status


def _close_all(status: Status) -> None:
    closing = list(sessions)
    for session in closing:  # All at once, so that they share one deadline.
        session.begin_closing(status)
    for session in closing:
        session.finish_closing()


def _close_at_exit() -> None:
    with suppress(KeyboardInterrupt):
        _close_all(status_after(exit_error.current() or exit_error.of_forked_child()))


def cause() -> tuple[str, str | None] | tuple[()]:
    """The error or signal that is ending the process or the caller's block, with its traceback."""
    if _fatal_signal:
        return _fatal_signal, None
    return exit_error.described(error) if (error := exit_error.current()) else ()


def _on_signal(number: int) -> None:
    global requests_to_stop, last_signal
    requests_to_stop += number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    if number not in FATAL:
        return
    last_signal = signal.Signals(number).name, time.time()
    for session in list(sessions):
        if number == signal.SIGTERM:
            session.expect_a_kill()
        session.start_flushing()


def _on_fatal_signal(number: int) -> None:
    global _fatal_signal, last_signal
    _fatal_signal = signal.Signals(number).name
    last_signal = _fatal_signal, time.time()
    terminating.set()
    for session in list(sessions):
        session.expect_a_kill()
    _close_all("interrupted")


def _before_fork() -> None:
    # They are blocked until the child has reset its handlers, as a pool may end a worker at once.
    _blocked.mask = signal.pthread_sigmask(signal.SIG_BLOCK, FATAL)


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
