"""Statistics of each layer of a model, with no synchronisation and no collective."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from time import time
from typing import Any

from busylog.capture.checks import checked_prefix, whole
from busylog.capture.compiled import compiler, outside_graph
from busylog.capture.copies import Copies
from busylog.capture.names import EVENT_BYTES
from busylog.capture.producer import Producer
from busylog.errors import EventError
from busylog.model import totals
from busylog.model.recorders import Recorders
from busylog.model.schedule import Schedule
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
        self._ring, self._prefix = ring, checked_prefix(prefix)
        self._session, self._thread = session, threading.get_ident()
        self._axis, self._next_step = "step", 0
        self._schedule = Schedule(period, logs_the_first=not (session and session.loop.start))
        if session is None:
            return
        ranks, warn = session.trainer.ranks, session.queue.warn
        self._probe = probe = Probe(model, optimizer, modules, warn, has_peers=ranks.world > 1)
        self._reader = Reader(probe.layers, probe.parameters, ranks, warn)
        self._recorders = next(each for each in session.loop.features if isinstance(each, Recorders))
        self._name = f"{WATCHED}{next(session.watchers)}"
        taken = {other._prefix for other in list(session.undo_at_close) if type(other) is ModelWatcher}
        stem = self._prefix.removesuffix("/") or "model"
        prefixes = itertools.chain([self._prefix], (f"{stem}{number}/" for number in itertools.count(2)))
        self._prefix = next(each for each in prefixes if each not in taken)
        session.undo_at_close[self] = self._at_close

    def emit(
        self, step: int | None = None, *, axis: str = "step", context: Mapping[str, Any] | None = None
    ) -> None:
        """Ends a step, without waiting. Call it after each of the optimizer's steps, on every rank.

        Args:
            step: By default the current one.
            axis: The counter that `step` is on.
            context: Up to 32 values that tell which batch this was, such as `{"ids": ids, "shard": name}`.
                An alert about the step shows them. A tensor or a list keeps 256 elements, or fewer
                if there are over four values.
        """
        if compiler.is_at_work():
            return outside_graph(lambda: self.emit(step, axis=axis, context=context))
        if self._session is None or not (producer := self._session.trainer).admits():
            return None
        self._probe.refuse_if_capturing()
        number = producer.set_step(step, axis)
        if context is not None:
            self._keep(producer, context, axis, number)
        self._axis, self._next_step = axis, number + 1
        schedule = self._schedule
        is_due = schedule.is_due(number)
        if self._probe.is_on and (is_due or self._ring or schedule.calls == 1):
            self._send(producer, number, is_due, is_finished=True)
        self._probe.begin_step(bool(self._ring) or schedule.is_next_due, schedule.is_next_due)
        return None

    def _keep(self, producer: Producer, given: Mapping[str, Any], axis: str, step: int) -> None:
        from busylog.model import contexts

        landed = contexts.taken(given, copies := Copies())

        def keep() -> None:
            self._recorders.of(self._name).keep_context(axis, step, landed())

        producer.put(keep, EVENT_BYTES, copies if copies.size else None, "a step's context")

    def _send(self, producer: Producer, step: int, is_due: bool, is_finished: bool) -> None:
        readings = self._probe.read(is_finished)
        key = f"{self._name} {self._schedule.calls + (not is_finished)}"
        part = Part(time(), self._axis, step, {}, key=key, prefix=self._prefix)

        def landed() -> Part:
            recorder = self._recorders.of(self._name)
            part.sums = self._reader.sums(readings, partial(recorder.context_of, part.axis, step))
            part.sums |= recorder.for_the_writer(part.axis, step)
            part.sums["max", totals.IS_FINISHED, totals.RING] = ([float(is_finished), float(self._ring)], 0.0)
            part.sums["min", totals.IS_DUE] = ([float(is_due)], 0.0)  # Only the writer knows of a resume.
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
                step = max(self._next_step, producer.step_for(None, self._axis))
                self._send(producer, step, is_due=False, is_finished=False)
        self._probe.remove()
        del self._probe

    def _at_close(self) -> None:
        if threading.get_ident() == self._thread:  # Else the optimizer may be running through its hooks.
            self.remove()

    def __reduce__(self) -> Any:
        """A copy of a model that holds its watcher is not watched."""
        return ModelWatcher, (None, None, None, 1, None, 0, None)
