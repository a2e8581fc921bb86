"""Statistics of each layer of a model, with no synchronisation and no collective."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import Any

import busylog.model.recorder  # noqa: F401  It registers with the core.
from busylog.capture.checks import checked_prefix, whole
from busylog.capture.compiled import is_compiling, outside_graph
from busylog.capture.copies import Copies
from busylog.capture.names import EVENT_BYTES
from busylog.capture.producer import Producer
from busylog.errors import EventError
from busylog.model import totals
from busylog.reduce.parts import WATCHED, Part
from busylog.runtime.session import Session

_MOST_STEPS = 10_000

sys.modules["busylog.watcher"] = sys.modules[__name__]  # Models that version 0.2.0 saved name this module.


class ModelWatcher:
    """Measures the layers of a model. `Bus.watch` makes one, and closing the bus removes it."""

    def __init__(
        self,
        session: Session | None,
        model: Any,
        optimizer: Any,
        every: int,
        modules: str | Iterable[str] | None,
        recorder: int,
        prefix: str | None,
    ) -> None:
        from busylog.model.probe import Probe
        from busylog.model.readings import Reader

        if (period := whole(every)) is None or period < 1:
            raise EventError(f"every must be a whole number from 1 up, not {every!r:.60}")
        ring = None if isinstance(recorder, bool) else whole(recorder)
        if ring is None or not 0 <= ring <= _MOST_STEPS:
            raise EventError(
                f"recorder must be a number of steps up to {_MOST_STEPS:,}, not {recorder!r:.60}"
            )
        self._every, self._ring, self._prefix, self._calls = period, ring, checked_prefix(prefix), 0
        self._session, self._thread = session, threading.get_ident()
        self._axis, self._next_step = "step", 0
        if session is None:
            return
        self._probe = probe = Probe(model, optimizer, modules, warn := session.queue.warn)
        self._reader = Reader(probe.modules, probe.parameters, session.trainer.ranks, warn)
        self._name = f"{WATCHED}{next(session.watchers)}"
        taken = {other._prefix for other in list(session.undo_at_close) if type(other) is ModelWatcher}
        stem = self._prefix.removesuffix("/") or "model"
        prefixes = itertools.chain([self._prefix], (f"{stem}{number}/" for number in itertools.count(2)))
        self._prefix = next(each for each in prefixes if each not in taken)
        session.undo_at_close[self] = self._at_close

    def emit(self, step: int | None = None, *, axis: str = "step") -> None:
        """Ends a step, without waiting. Call it after each of the optimizer's steps, on every rank.

        Args:
            step: By default the current one.
            axis: The counter that `step` is on.
        """
        if is_compiling():
            return outside_graph(lambda: self.emit(step, axis=axis))
        if self._session is None or not (producer := self._session.trainer).admits():
            return None
        self._probe.refuse_if_capturing()
        number = producer.set_step(step, axis)
        self._axis, self._next_step = axis, number + 1
        if self._probe.is_on:
            self._send(producer, number, is_finished=True)
        self._calls += 1
        self._probe.begin_step(bool(self._ring) or self._calls % self._every == 0)
        return None

    def _send(self, producer: Producer, step: int, is_finished: bool) -> None:
        readings = self._probe.read(is_finished)
        part = Part(time(), self._axis, step, {}, key=f"{self._name} {self._calls}", prefix=self._prefix)
        settings = [float(each) for each in (self._calls % self._every == 0, is_finished, self._ring)]

        def landed() -> Part:
            part.sums = self._reader.sums(readings) | {("max", *totals.SETTINGS): (settings, 0.0)}
            return part

        (copies := Copies()).add(readings.table)
        producer.put(landed, EVENT_BYTES, copies, "a watcher's table")

    def remove(self) -> None:
        """Takes every hook off the model and the optimizer. After that, `emit` does nothing."""
        if (session := self._session) is None:
            return
        self._session, producer = None, session.trainer
        session.undo_at_close.pop(self, None)
        if self._ring and producer.state == "open":  # Many a loop stops at a NaN, before it gets to `emit`.
            with suppress(RuntimeError, EventError):  # The device may have failed.
                self._send(producer, max(self._next_step, producer.step_for(None, self._axis)), False)
        self._probe.remove()
        del self._probe

    def _at_close(self) -> None:
        if threading.get_ident() == self._thread:  # Else the optimizer may be running through its hooks.
            self.remove()

    def __reduce__(self) -> Any:
        """A copy of a model that holds its watcher is not watched."""
        return ModelWatcher, (None, None, None, 1, None, 0, None)
