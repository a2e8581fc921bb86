"""A `flush` or a `close`. It travels through the queue behind the events that it waits for."""

import math
import threading
import time
from contextlib import suppress

from busylog.journal.records import Status

_SHORTEST_CLOSE_SECONDS = 0.25  # Even `close(timeout=0)` gives the journal its last write.


class Barrier:
    def __init__(
        self, timeout: float | None, status: Status | None = None, to_subscribers: bool = True
    ) -> None:
        """A barrier with a `status` is a close, and one without is a flush."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds from 0 up, or None, not {timeout!r}")
        self.status, self.timeout = status, math.inf if timeout is None else float(timeout)
        began, seconds = time.monotonic(), max(self.timeout, _SHORTEST_CLOSE_SECONDS if status else 0)
        self.abandon_devices_at = began + 0.75 * seconds
        self.stop_writing_at = began + 0.85 * seconds
        self.deadline = began + seconds
        self.halfway = began + seconds / 2
        self.error: tuple[str, str | None] | tuple[()] = ()
        """The error that ended the run and its traceback, or () if there was none."""
        self.to_subscribers = to_subscribers
        self.is_sent = self.has_left_queue = self.is_done = False
        self.unfinished: set[str] = set()
        # Not an Event, which could deadlock if a signal handler interrupted one wait with another.
        self._gate = threading.Lock()
        self._gate.acquire()

    def finish(self) -> None:
        self.is_done = True
        with suppress(RuntimeError):
            self._gate.release()

    def wait(self, until: float) -> bool:
        while not self.is_done and (left := until - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 0.1)):
                self.finish()
        return self.is_done
