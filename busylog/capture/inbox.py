"""The queue from the callers' threads to the bus thread, and its budget of bytes.

It takes no lock, so a signal handler can emit, flush or close in the middle of an `emit`. Each counter has
one side that writes it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from busylog.capture.pending import MediaJob, Message, Pending
from busylog.errors import EventError
from busylog.warner import Warner

STALL_SECONDS = 5.0
_HIGH_WATER_BYTES = 4 << 20


class BusThread(threading.Thread):
    """A thread that makes room in a queue, and so must never wait for room."""


class Inbox:
    def __init__(self, max_bytes: int, warn: Warner) -> None:
        self.entries: deque[tuple[Any, ...]] = deque()
        """Each is an entry and its size. A bare dict of values also has its time and step."""
        self.messages: deque[Message] = deque()
        self.steps: dict[str, int] = {"step": 0}
        """The last step given on each axis."""
        self.wake: Callable[[], None] = lambda: None
        self.shed = 0
        self.progress = 0
        """Goes up whenever the bus gets anywhere."""
        # The journal's tail has the last quarter. Media can't take it all, so that scalars go on without it.
        self.limit = max_bytes * 3 // 4
        self.media_limit = max_bytes * 5 // 8
        self._warn = warn
        self._high_water = min(_HIGH_WATER_BYTES, self.limit // 4)
        self.added = self._freed = self._media_added = self._media_freed = 0
        self.attention = self._high_water  # Up to here, adding needs no thought.
        self._stalled_at = -1
        self._unclaimed: dict[MediaJob, bool] = {}

    @property
    def held(self) -> int:
        return self.added - self._freed

    def put(self, entry: object, size: int) -> None:
        if self.added + size <= self.attention or self.make_room(size):
            self.added += size
            self.entries.append((entry, size))

    def put_reserved(self, entry: object, size: int = 0) -> None:
        """For an entry that `make_room` has passed, or that must never be shed."""
        self.added += size
        self.entries.append((entry, size))

    def put_media(self, job: MediaJob) -> None:
        self._unclaimed[job] = True
        self._media_added += job.size
        self.added += job.size
        self.entries.append((job, 0))  # Its bytes are freed once it is encoded.

    def put_message(self, message: Message, size: int) -> None:
        if self.make_room(size):
            self.messages.append(message)
            self.put_reserved(message, size)

    def refuse_if_too_large(self, what: str, size: int) -> None:
        if size > self.media_limit:
            raise EventError(
                f"{what} takes {size:,} bytes, and one event may take {self.media_limit:,}, which is "
                "5/8 of the bus's max_bytes: log less at once, or raise max_bytes"
            )

    def make_room(self, size: int, *, media: bool = False, must_pass: bool = False) -> bool:
        """Waits until `size` bytes fit. If the bus has stalled instead, counts the event as shed."""
        if self.added + size <= self.attention:
            return True
        if self.attention < self._freed + self.limit // 2:
            self.attention = min(self.added + self._high_water, self._freed + self.limit // 2)
            self.wake()
            if not media and self._is_flooded():
                time.sleep(0.005)  # A flood yields the GIL to the bus, long before the queue is full.
        limit = self.media_limit if media else self.limit
        seen, since = self.progress, time.monotonic()
        while self.held + size > limit:
            if self.progress != seen:
                seen, since = self.progress, time.monotonic()
            elif time.monotonic() - since >= STALL_SECONDS:
                self._stalled_at = seen
            if self._stalled_at != seen and not isinstance(threading.current_thread(), BusThread):
                self.wake()
                time.sleep(0.002)
            elif must_pass:
                break
            elif media or not self._shed_media():
                self._count_shed("media" if media else "events")
                return False
        return True

    def _is_flooded(self) -> bool:
        """Whether it is the bus, and not a device or the encoder, that is far behind."""
        try:
            waits_for_device = isinstance(self.entries[0][0], Pending | MediaJob)
        except IndexError:
            return False
        return (
            not waits_for_device and self.held - self._media_added + self._media_freed > 3 * self._high_water
        )

    def _shed_media(self) -> bool:
        for job in list(self._unclaimed):
            if not job.slots and job.record and self.claim(job):  # Pinned memory can't be given back.
                job.store = None
                self.added -= job.size
                self._media_added -= job.size
                self._count_shed("media")
                return True
        return False

    def _count_shed(self, what: str) -> None:
        self.shed += 1
        self._warn(
            f"the queue is full and not moving, as when a device hangs, so {what} will be dropped until it "
            "moves. bus.stats().shed counts the losses, and max_bytes sets the room"
        )

    def claim(self, job: MediaJob) -> bool:
        """Settles whether a job is encoded or shed: only the first to ask gets it."""
        return self._unclaimed.pop(job, False)

    def free(self, size: int, *, media: bool = False) -> None:
        self._media_freed += size * media
        self._freed += size
        self.attention = min(self.added + self._high_water, self._freed + self.limit // 2)
        self.progress += 1
