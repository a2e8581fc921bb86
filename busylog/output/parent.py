"""Tells `busylog run` which runs its command opens, through a file that all its processes append to."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from busylog.reduce.ranks.identity import find
from busylog.runtime.barrier import Barrier
from busylog.runtime.feature import Feature
from busylog.runtime.session import Session

VARIABLE = "BUSYLOG_PARENT"


class Notice(msgspec.Struct):
    folder: bytes
    session: str
    pid: int
    world: int
    is_closed_by_the_exit: bool = False
    """A run that the script has closed itself keeps its status, however the script then ends."""


class _Announcer(Feature):
    def __init__(self, path: str, notice: Notice) -> None:
        self._path, self._notice = path, notice

    def tell(self) -> None:
        with suppress(OSError):  # A job on another machine may have inherited the variable.
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "wb") as file:
                file.write(msgspec.json.encode(self._notice) + b"\n")

    def gate(self, barrier: Barrier | None) -> Callable[[], bool] | None:
        if barrier and barrier.status and not threading.main_thread().is_alive():
            self._notice.is_closed_by_the_exit = True
            self.tell()
        return None


def announce(session: Session) -> None:
    if (path := os.environ.get(VARIABLE)) and session.run_dir:
        notice = Notice(
            os.fsencode(session.run_dir), session.loop.session, os.getpid(), find(None, 0, 30).world
        )
        session.loop.add_feature(announcer := _Announcer(path, notice))
        announcer.tell()
