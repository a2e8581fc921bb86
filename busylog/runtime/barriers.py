"""`flush` and `close`, as entries that travel through the queue behind the data."""

import math
import threading
import time

from busylog.events import Status

_SHORTEST_CLOSE_SECONDS = 0.25  # Even `close(timeout=0)` gives the journal its last write.


class Barrier:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds from 0 up, or None, not {timeout!r}")
        self.timeout = math.inf if timeout is None else float(timeout)
        self.began = time.monotonic()
        self.deadline = self.began + self.timeout
        self.position: int | None = None
        """The end of the journal when it left the queue."""
        self.unfinished: set[str] = set()
        self.is_done = False
        # A bare lock, as a signal handler may interrupt one wait with another.
        self._gate = threading.Lock()
        self._gate.acquire()

    def finish(self) -> None:
        if not self.is_done:
            self.is_done = True
            self._gate.release()

    def wait(self, grace: float = 0.0) -> bool:
        while not self.is_done and (left := self.deadline + grace - time.monotonic()) > 0:
            self.wait_briefly(min(left, 0.1))
        return self.is_done

    def wait_briefly(self, seconds: float = 0.1) -> bool:
        if self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.is_done


class Closing(Barrier):
    def __init__(self, timeout: float | None, status: Status) -> None:
        super().__init__(timeout)
        self.status = status
        seconds = max(self.timeout, _SHORTEST_CLOSE_SECONDS)
        self.deadline = self.began + seconds
        self.abandon_fences_at = self.began + 0.75 * seconds
        self.stop_writing_at = self.began + 0.85 * seconds
