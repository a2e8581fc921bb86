"""The one way from producers to the bus's thread, and its budget of bytes.

It takes no lock, so a signal handler can emit, flush or close in the middle of an `emit`. Producers only
append and count what they add; the bus only removes, and counts what it frees.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from busylog._base.threads import BusThread
from busylog._base.warner import Warner
from busylog.capture.entries import Entry, Line, Logged, Media, Order, Pending
from busylog.capture.names import EVENT_BYTES
from busylog.capture.readings import Lap, Reading
from busylog.errors import EventError
from busylog.journal.records import Row
from busylog.reduce.windows import WindowEnd

STALL_SECONDS = 5.0
_HIGH_WATER_BYTES = 4 << 20
_NEWEST_ENTRIES = 64
_LARGE_RECORD_BYTES = 1 << 20


class Queue:
    def __init__(self, max_bytes: int, warn: Warner, wake: Callable[[], None]) -> None:
        self.warn, self.wake = warn, wake
        self.shed = 0
        # The journal's buffer has the last quarter. Media can't take it all, so scalars go on without it.
        self._limit, self.media_limit = max_bytes * 3 // 4, max_bytes * 5 // 8
        self._longest_record = max(max_bytes // 16, _LARGE_RECORD_BYTES)
        self._high_water = min(_HIGH_WATER_BYTES, self._limit // 4)
        self._attention = self._high_water  # Until `_added` passes this, no check for room is needed.
        self._added = self._freed = self._media_added = self._media_freed = self._progress = 0
        self._stalled_at = -1
        self._entries: deque[Entry] = deque()
        self._lines: deque[Pending] = deque()
        self._unclaimed: dict[Media, bool] = {}

    # For producers.

    def add(self, entry: Reading | Lap, what: str = "the event") -> None:
        """Waits for room, and only then starts the copies. If the bus has stalled, the entry is shed."""
        if self._added + entry.size > self._attention and not self._make_room(None, entry.size, what):
            return
        if entry.has_copies:
            entry.start()
        self._added += entry.size
        self._entries.append(entry)

    def put(self, entry: Pending, what: str) -> bool:
        """The same for any other event. Returns False if it was shed."""
        if (copies := entry.copies) is not None and not copies.size:
            copies = entry.copies = None
        item, size = entry.item, entry.size + copies.size if copies else entry.size
        if self._added + size > self._attention and not self._make_room(item, size, what or "the event"):
            return False
        if copies:
            copies.start()
            entry.size, entry.awaited = size, copies.awaited
        if type(item) is Media:  # Its bytes are freed once its files are written.
            item.size, item.awaited, entry.size = size, entry.awaited, 0
            self._media_added += size
            self._unclaimed[item] = True
        self._added += size
        self._entries.append(entry)
        if type(item) is Line:
            self._lines.append(entry)
        return True

    def order(self, function: Callable[..., bool | None], *arguments: Any) -> None:
        self._entries.append(Order(partial(function, *arguments)))

    def check_size(self, size: int, what: str) -> None:
        if size > self.media_limit:
            raise EventError(
                f"{what} takes {size:,} bytes, and one event may take {self.media_limit:,}, which is "
                "5/8 of the bus's max_bytes: log less at once, or raise max_bytes"
            )

    def size_of_record(self, length: int, what: str) -> int:
        """The bytes to budget for a record. A large one costs extra, as it is copied some ten times."""
        if length > self._longest_record:
            raise EventError(
                f"{what} takes {length:,} bytes or more, and its kind may take {self._longest_record:,}, "
                "which is 1/16 of the bus's max_bytes: log less at once, log a File, or raise max_bytes"
            )
        return EVENT_BYTES + length + 4 * max(length - _LARGE_RECORD_BYTES, 0)

    def _make_room(self, item: object, size: int, what: str) -> bool:
        self.check_size(size, what)
        is_media = isinstance(item, Media)
        if self._attention < self._freed + self._limit // 2:
            self._move_attention()
            self.wake()
            backlog = self.held - self._media_added + self._media_freed
            if not is_media and backlog > 3 * self._high_water and not self.waits_for_device:
                time.sleep(0.005)  # A flood yields the GIL to the bus, long before the queue is full.
        seen, since = self._progress, time.monotonic()
        while self.held + size > (self.media_limit if is_media else self._limit):
            if self._progress != seen:
                seen, since = self._progress, time.monotonic()
            elif time.monotonic() - since >= STALL_SECONDS:
                self._stalled_at = seen
            if self._stalled_at != seen and not isinstance(threading.current_thread(), BusThread):
                self.wake()
                time.sleep(0.002)
            elif isinstance(item, WindowEnd):  # Its future, and other ranks, wait for it.
                break
            elif is_media or not self._shed_media():
                self._count_shed("media" if is_media else "events")
                return False
        return True

    def _move_attention(self) -> None:
        self._attention = min(self._added + self._high_water, self._freed + self._limit // 2)

    def _shed_media(self) -> bool:
        for media in list(self._unclaimed):
            if not media.awaited and media.record and self.claim(media):  # Pinned memory can't be given back.
                media.store = None
                self._added -= media.size
                self._media_added -= media.size
                self._count_shed("media")
                return True
        return False

    def _count_shed(self, what: str) -> None:
        self.shed += 1
        self.warn(
            f"the queue is full and not moving, as when a device hangs, so {what} will be dropped until it "
            "moves. bus.stats().shed counts the losses, and max_bytes sets the room"
        )

    # For the bus.

    def drain(self) -> Iterator[Entry]:
        """An entry leaves only when the next is asked for, so it can be seen until it has taken effect."""
        entries = self._entries
        while entries:
            yield entries[0]
            entries.popleft()

    def lines(self, *, out_of_turn: bool) -> Iterator[Pending]:
        """Yields lines already taken, whose item is None, and with `out_of_turn` those still waiting too."""
        while self._lines and (out_of_turn or self._lines[0].item is None):
            yield self._lines.popleft()

    def claim(self, media: Media) -> bool:
        """True only for the first caller, so that media is either written or shed, and never both."""
        return self._unclaimed.pop(media, False)

    def free(self, size: int, *, media: bool = False) -> None:
        if media:
            self._media_freed += size
        self._freed += size
        self._move_attention()
        self.note_progress()

    def note_progress(self) -> None:
        """Producers go on waiting for room as long as the bus is getting somewhere."""
        self._progress += 1

    # For any thread to look at.

    @property
    def length(self) -> int:
        return len(self._entries)

    @property
    def held(self) -> int:
        return self._added - self._freed

    @property
    def is_filling(self) -> bool:
        return self.held > self._limit // 8

    @property
    def waits_for_device(self) -> bool:
        try:
            return not isinstance(head := self._entries[0], Order) and bool(head.awaited)
        except IndexError:
            return False

    def events(self) -> list[Logged]:
        return [entry for entry in self._entries.copy() if not isinstance(entry, Order)]

    def newest(self, name: str) -> float | None:
        for back in range(1, _NEWEST_ENTRIES):  # By index, as both ends are moving.
            try:
                entry = self._entries[-back]
            except IndexError:
                break
            if isinstance(entry, Order) or entry.awaited:
                continue
            if isinstance(entry, Pending):
                found = entry.item
            else:
                is_unwanted = entry.update or (type(entry) is Reading and name not in entry.plan.names)
                found = None if is_unwanted else entry.made()
            if type(found) is Row and name in found.layout.names:
                return found.values[name]
        return None
