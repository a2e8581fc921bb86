"""A `flush` or a `close`. It travels through the queue behind the events that it waits for."""

import math
import threading
import time
from contextlib import suppress
from typing import Any, Literal

from busylog.journal.records import Status

Timeout = float | Literal["auto"] | None
"""With "auto", the time counts from when the last value that it waits for came from a device."""
CLOSE_SECONDS = 20
_SHORTEST_CLOSE_SECONDS = 0.25  # Even `close(timeout=0)` gives the journal its last write.


class Barrier:
    def __init__(
        self,
        timeout: Timeout,
        status: Status | None = None,
        to_subscribers: bool = True,
        patience: float | None = None,
    ) -> None:
        """A barrier with a `status` is a close, and one without is a flush."""
        self._is_patient = timeout == "auto"
        limit: Any = (
            (patience or CLOSE_SECONDS) if self._is_patient else math.inf if timeout is None else timeout
        )
        if isinstance(limit, str) or not limit >= 0:
            raise ValueError(f"timeout must be a number of seconds from 0 up, or None, not {timeout!r}")
        self.status, self.timeout = status, float(limit)
        self._began = time.monotonic()
        self._seconds = max(self.timeout, _SHORTEST_CLOSE_SECONDS if status else 0)
        self.error: tuple[str, str | None] | tuple[()] = ()
        """The error that ended the run and its traceback, or () if there was none."""
        self.is_chosen = False
        """Whether the script has set the status, which then holds for the run whatever the attempt did."""
        self.to_subscribers = to_subscribers
        self.only: str | None = None
        """The name of the one subscriber to wait for, if not for all."""
        self.is_sent = self.has_left_queue = self.is_done = False
        self.unfinished: set[str] = set()
        # Not an Event, which could deadlock if a signal handler interrupted one wait with another.
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def halfway(self) -> float:
        return self._began + self._seconds / 2

    @property
    def abandon_devices_at(self) -> float:
        return self._began + 0.75 * self._seconds

    @property
    def stop_writing_at(self) -> float:
        return self._began + 0.85 * self._seconds

    @property
    def deadline(self) -> float:
        return self._began + self._seconds

    def note_device_progress(self) -> None:
        """A GPU may be many steps behind the script, so the time starts again for as long as it gets on."""
        if self._is_patient:
            self._began = time.monotonic()

    def cut_short(self) -> None:
        self._seconds = -math.inf

    def finish(self) -> None:
        self.is_done = True
        with suppress(RuntimeError):
            self._gate.release()

    def wait(self, until: float = math.inf, *, grace: float = 0) -> bool:
        """Waits no longer than `grace` seconds past the deadline, which may move meanwhile."""
        while not self.is_done and (left := min(until, self.deadline + grace) - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 0.1)):
                self.finish()
        return self.is_done
