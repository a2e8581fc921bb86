"""Helpers for testing code that logs."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from busylog import events as kinds
from busylog.bus import Bus
from busylog.events import Event, HParams, Metrics, Status
from busylog.reading import hparams
from busylog.subscribers.base import Subscriber

__all__ = ["Recorder", "RecordingBus", "check_subscriber"]

E = TypeVar("E", bound=Event)


class Recorder(Subscriber):
    """A subscriber that keeps all that it gets. Flush the bus before you look.

    Attributes:
        events: Every event, in emit order.
        status: How the run ended, or None while it is open.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.status: Status | None = None

    def write(self, events: Sequence[Event]) -> None:
        self.events.extend(events)

    def close(self, status: Status) -> None:
        self.status = status

    def of(self, kind: type[E]) -> list[E]:
        """Gives the events of one class.

        Args:
            kind: Such as `Image`.
        """
        return [event for event in self.events if isinstance(event, kind)]

    def scalars(self, name: str, *, axis: str | None = None) -> list[tuple[int, float]]:
        """Gives a metric's `(step, value)` pairs.

        Args:
            name: The metric's full name.
            axis: By default the first that it was logged on.
        """
        found = [event for event in self.of(Metrics) if name in event.values]
        return [(each.step or 0, each.values[name]) for each in found if each.axis == (axis or found[0].axis)]

    @property
    def hparams(self) -> dict[str, object]:
        """All hparams, merged."""
        merged: dict[str, object] = {}
        for event in self.of(HParams):
            merged = hparams.merged(merged, event)
        return merged


class RecordingBus(Bus):
    """A strict bus with one `Recorder`, for tests.

    Args:
        run_dir: By default a temporary folder.
    """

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


class _Unfamiliar(Event):
    note: str


def _samples(folder: Path, step: int) -> list[Event]:
    import numpy as np

    (file := folder / "file.txt").touch()
    odd = "a b/é<>*=\"'@[0]"
    return [
        HParams(
            {"lr": 0.1 * (step + 1), "nested": {"none": None, "list": [1, "a"]}, odd: odd},
            metrics={"best": 1, "verdict": odd},
        ),
        Metrics({"loss": 0.5, "count": 2**62, odd: 1, "../up": 1}, step),
        Metrics({"loss": math.nan, "late": -math.inf, "huge": 1e300}, step + 1),
        Metrics({"loss": 1}, step, axis="epoch"),
        kinds.Text(odd, "<b>two</b>\nlines \x1b[2J"),
        kinds.Log("a line", level="warning"),
        kinds.Alert(odd * 10, "two\nlines", level="error"),
        kinds.Progress("phase", 1, 1, values={"note": "text"}),
        kinds.Image("image", np.zeros((2, 3, 8, 8)), caption=["a", "b"]),
        kinds.Video("../video", np.zeros((2, 3, 8, 8))),
        kinds.Audio("audio", np.zeros(80), sample_rate=8000),
        kinds.Histogram("histogram", [0, 1, math.nan]),
        kinds.Table("table", [{"a": 1, "b": None}, {"a": "x", "b": math.inf}]),
        kinds.File("file", file),
        _Unfamiliar("a user's own event"),
    ]


def check_subscriber(make: Callable[[], Subscriber]) -> None:
    """Tries a subscriber with all that a bus can give it.

    It sends each kind of event that the subscriber accepts, with awkward names and values, through a run that
    fails, is reopened and is rewound. Your own tests should check what reached the backend.

    Args:
        make: Builds a new subscriber. Its class will do, if that needs no arguments.

    Raises:
        AssertionError: One of the subscriber's calls raised.
    """
    with tempfile.TemporaryDirectory(prefix="busylog-") as scratch:
        for step in (0, 2):
            subscriber = make()
            bus = Bus(Path(scratch, "run"), [subscriber], ranks="local")
            with suppress(InterruptedError), bus:
                bus.flush()
                if step:
                    bus.rewind(1)
                for event in _samples(Path(scratch), step):
                    bus.emit(event)
                errors = [each.error for each in bus.flush().subscribers.values() if each.error]
                if not step:
                    raise InterruptedError
            report = bus.stats()
            if not report.ok or any(each.errors for each in report.subscribers.values()):
                found = "; ".join([*report.problems, *errors]) or "a call raised, and then worked"
                raise AssertionError(f"{type(subscriber).__name__} does not conform: {found}")
