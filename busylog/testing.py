"""Helpers for testing code that logs."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from typing import TypeVar

from busylog import hparams
from busylog.bus import Bus
from busylog.events import Event, HParams, Metrics, Status
from busylog.subscribers.base import Subscriber

__all__ = ["Recorder", "RecordingBus"]

E = TypeVar("E", bound=Event)


class Recorder(Subscriber):
    """Keeps every event in `events`. Flush the bus before looking."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.status: Status | None = None

    def write(self, events: Sequence[Event]) -> None:
        self.events.extend(events)

    def close(self, status: Status) -> None:
        self.status = status

    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def scalars(self, name: str, *, axis: str | None = None) -> list[tuple[int, float]]:
        """As `RunReader.scalars`."""
        found = [event for event in self.of(Metrics) if name in event.values]
        return [(each.step or 0, each.values[name]) for each in found if each.axis == (axis or found[0].axis)]

    @property
    def hparams(self) -> dict[str, object]:
        merged: dict[str, object] = {}
        for event in self.of(HParams):
            merged = hparams.merged(merged, event)
        return merged


class RecordingBus(Bus):
    """A strict bus with one `Recorder`, in a temporary folder unless it is given one."""

    def __init__(self, run_dir: str | os.PathLike[str] | None = None) -> None:
        if run_dir is None:
            run_dir = tempfile.mkdtemp(prefix="busylog-")
            weakref.finalize(self, shutil.rmtree, run_dir, ignore_errors=True)  # Videos outlast `close`.
        self._recorder = Recorder()
        super().__init__(run_dir, [self._recorder], strict=True)

    @property
    def recorded(self) -> Recorder:
        """The recorder, after a flush, so that it has all that was emitted so far."""
        self.flush()
        return self._recorder
