"""Runs a subscriber's `Host` in a child process, where its Python code doesn't take the trainer's GIL."""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from busylog._base.failures import Failure
from busylog._base.processes import JOB_SIGNALS, pickled, spawning, start
from busylog.delivery.endpoint import Endpoint
from busylog.delivery.host import Host, Outcome, Services, Setting
from busylog.errors import EventError
from busylog.events import Event
from busylog.journal import cursors
from busylog.journal.lock import try_lock
from busylog.report import Report
from busylog.subscribers.base import Subscriber

_ORPHAN_SECONDS = 5.0
_FAMILY = "BUSYLOG_CHILD"
"""An environment variable that marks a child's descendants, even those that leave its process group."""


class InChild(Endpoint):
    """The parent's end. `call` starts the process if there is none."""

    poll_seconds = 1.0

    def __init__(self, subscriber: Subscriber, services: Services) -> None:
        self._greeting = (pickled(subscriber), list(sys.argv))
        self._environment, self._folder, self._path = dict(os.environ), os.getcwd(), list(map(str, sys.path))
        self._environment[_FAMILY] = secrets.token_hex(8)
        self._emit, self._warn = services.emit, services.warn
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._is_stopped = False

    def call(self, method: Callable[..., Outcome], *arguments: Any) -> Outcome:
        try:
            pipe = self._pipe or self._start()
            pipe.send_bytes(pickled((method, arguments)))
            reply: tuple[Outcome, list[str | bytes]] = pickle.loads(self._receive(pipe))
        except (OSError, EOFError) as error:
            code = self.release()
            how = f"ended with exit code {code}" if code is not None else f"could not start: {error}"
            return Outcome(0, failure=Failure("death", f"its process {how}", is_death=True))
        outcome, notices = reply
        for notice in notices:  # Each is a warning, or a pickled event.
            try:
                self._warn(notice) if isinstance(notice, str) else self._emit(pickle.loads(notice))
            except Exception as error:
                self._warn(f"a subscriber's event was refused: {error}")
        return outcome

    def _receive(self, pipe: Connection) -> bytes:
        while not pipe.poll(1):  # The child's own children may hold the pipe open after it has died.
            if self._process is None or self._process.poll() is not None:
                raise EOFError
        return pipe.recv_bytes()

    def _start(self) -> Connection:
        with spawning, (ends := Pipe())[1] as theirs:
            self._pipe = ends[0]
            options = {"stdin": subprocess.DEVNULL, "env": self._environment, "cwd": self._folder}
            self._process = start(
                main, str(theirs.fileno()), self._path, pass_fds=[theirs.fileno()], **options
            )
        if self._is_stopped:
            raise EOFError
        self._pipe.send(self._greeting)
        return self._pipe

    def abandon(self) -> None:
        self._is_stopped = True
        self._kill()

    def _kill(self) -> None:
        if process := self._process:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            _kill_descendants(self._environment[_FAMILY], process.pid)

    def release(self) -> int | None:
        """Ends the process and its own children, giving it a moment to end by itself."""
        self._drop_pipe()
        if (process := self._process) is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        self._kill()
        self._process = None
        return process.wait()

    def _drop_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            pipe.close()

    def disown(self) -> None:
        """A forked copy of the parent must neither keep the child alive nor end it."""
        self._drop_pipe()
        if self._process is not None:
            self._process.returncode, self._process = 0, None


def main(descriptor: str) -> None:
    for number in JOB_SIGNALS:
        # Its own children inherit an ignored signal, and SIGTERM has to stay a way to end those.
        signal.signal(number, (lambda *_: None) if number == signal.SIGTERM else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    os.set_inheritable(int(descriptor), False)
    pipe = Connection(int(descriptor))
    requests: SimpleQueue[Any] = SimpleQueue()
    notices: SimpleQueue[str | bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()

    def emit(event: Event) -> None:
        if not isinstance(event, Event):
            raise EventError(f"emit takes an event, not {type(event).__name__}")
        notices.put(pickled(event))

    if (greeting := requests.get()) is None:
        return
    subscriber, arguments = greeting
    # Under an ASCII locale, the parent holds each byte of other text as a surrogate.
    sys.argv = [os.fsdecode(os.fsencode(str(argument))) for argument in arguments]
    host = Host(pickle.loads(subscriber), Services(emit, Report, notices.put))
    is_open = False
    while request := requests.get():
        method, arguments = request
        if method is Host.open and not is_open:
            _wait_for_predecessor(arguments[0])
        outcome = method(host, *arguments)
        is_open = outcome.failure is None if method is Host.open else is_open and method is not Host.close
        with suppress(OSError):
            pipe.send((outcome, [notices.get() for _ in range(notices.qsize())]))
    if is_open and host.flush(host.position).failure is None:  # The parent was killed.
        host.close("crashed", host.position)


def _listen(pipe: Connection, requests: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            requests.put(pipe.recv())
    requests.put(None)
    time.sleep(_ORPHAN_SECONDS)
    _kill_descendants(os.environ[_FAMILY], os.getpid())
    os.killpg(0, signal.SIGKILL)


def _kill_descendants(family: str, parent: int) -> None:
    """Reaches processes that left the group, such as W&B's service, which retries an upload for days."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                int(process.name) != parent
                and f"{_FAMILY}={family}".encode() in (process / "environ").read_bytes()
            ):
                os.kill(int(process.name), signal.SIGKILL)


_lock: list[int] = []


def _wait_for_predecessor(setting: Setting) -> None:
    """The child of a killed job may still be closing this subscriber, and about to store its cursor."""
    if setting.run_dir is None or _lock or setting.is_displaced:
        return
    path = cursors.path_of(setting.run_dir, setting.name).with_suffix(".lock")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        _lock.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        deadline = time.monotonic() + 2 * _ORPHAN_SECONDS
        while try_lock(_lock[0]) is False and time.monotonic() < deadline:
            time.sleep(0.02)
