"""The drop-in's background work, done by a subscriber so that it needs no thread of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

import busylog
from busylog.journal.records import Data
from busylog.runtime.feature import Feature

_TICKS_BETWEEN_LINKS = 10


class Housekeeper(busylog.Subscriber):
    """Tells W&B once a second which rows are complete, so that `log` need not pay for an event that says so.

    It also follows saved files and tags. Every ending but SIGKILL flushes, so the last versions are sent.
    """

    accepts, catches_up, tick_interval = (), False, 1.0

    def __init__(self) -> None:
        self.commit: Callable[[], None] = lambda: None
        self.catch_up: Callable[[], None] = lambda: None
        self._ticks = 0

    def write(self, events: Sequence[Any]) -> None:
        pass

    def tick(self) -> None:
        self.commit()
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_LINKS == 0:
            self.catch_up()

    def flush(self) -> None:
        self.catch_up()


class Listener(Feature):
    """Hears W&B's subscriber say what the run is called, and where it is."""

    def __init__(self, on_start: Callable[[dict[str, Any]], None]) -> None:
        self._on_start = on_start

    def on_record(self, record: Data) -> None:
        if record.kind == "WandBCall" and record.step is None:
            call = msgspec.msgpack.decode(record.fields)
            if call["method"] == "started":
                self._on_start(call["arguments"])
