"""Averages over many steps, and over ranks, with no synchronisation and no collective."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from time import perf_counter, time
from typing import Any, Literal

from busylog.capture.checks import checked_prefix
from busylog.capture.compiled import compiler, outside_graph
from busylog.capture.copies import DEVICE_VALUE_BYTES, Copies
from busylog.capture.entries import Pending
from busylog.capture.kinds.base import line_text
from busylog.capture.names import EVENT_BYTES
from busylog.capture.producer import GetProducer, Producer
from busylog.capture.timers import Timer
from busylog.capture.weighted import put_update
from busylog.devices.finding import blame_transform, device_to_time, peak_memory
from busylog.reduce import sums
from busylog.reduce.futures import Averages, FutureAverages, Futures
from busylog.reduce.parts import Part
from busylog.reduce.ranks.identity import is_local
from busylog.reduce.reducer import TRACKED
from busylog.reduce.windows import Update, Window, WindowEnd


class Tracker:
    """Averages values over a window of steps, and over ranks. `Bus.tracker` makes one.

    The first window starts when the tracker is made, and each `emit` starts the next. Any thread may update
    it.
    """

    def __init__(
        self,
        producer: GetProducer,
        futures: Callable[[], Futures | None],
        prefix: str | None,
        reduce: sums.How,
        ranks: Literal["all", "local"],
    ) -> None:
        self._producer, self._futures = producer, futures
        self._window = Window(checked_prefix(prefix), sums.checked_how(reduce), is_local(ranks))
        self._session, self._pid = producer().session, os.getpid()
        self._start_clocks()

    def _own_window(self, producer: Producer) -> Window:
        """In a child process the window starts afresh, as its values so far are the parent's."""
        self._session = producer.session
        if self._pid != os.getpid():
            self._pid, self._window = os.getpid(), Window(self._window.prefix, self._window.how, True)
            self._start_clocks()
            producer.queue.warn(
                "a tracker's updates in a child process don't reach the parent's tracker. They are "
                "logged only if the child calls the tracker's emit"
            )
        return self._window

    def _start_clocks(self) -> None:
        device = device_to_time(None) if self._producer().state == "open" else None
        self._stamp, self._started = device.stamp() if device else None, perf_counter()

    def update(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """Adds values to the window, without waiting.

        Args:
            values: Scalars or vectors by name, on any device. Names may come and go.
            weight: A number or a tensor, or a mapping by name in which a missing name weighs 1. A vector is
                weighted element by element. A value of weight zero is ignored, even if it is NaN.
        """
        if compiler.is_at_work():
            outside_graph(self.update, values, weight)
        elif (producer := self._producer()).state == "open" or producer.admits():
            window = self._window if producer.session is self._session else self._own_window(producer)
            try:
                put_update(producer, Update(window.how, window), values, weight)
            except RuntimeError as error:
                blame_transform(error)
                raise

    def timer(self, name: str) -> Timer:
        """Adds the seconds that a `with` block takes on the device.

        Args:
            name: The value's name.
        """
        window = self._own_window(producer) if (producer := self._producer()).is_open() else self._window
        return Timer(self._producer, name, window=window)

    def peek(self) -> Averages:
        """Gives this rank's averages so far, of the values that have reached the host. It never waits."""
        queue, window = (producer := self._producer()).queue, self._own_window(producer)
        queued = [
            entry.item if isinstance(entry, Pending) else entry.made()
            for entry in queue.events()
            if isinstance(entry, Pending) or (entry.update and not entry.awaited)
        ]
        return Averages(sums.finish(window.peek(queued, queue.warn), perf_counter() - self._started))

    def emit(
        self,
        step: int | None = None,
        *,
        axis: str = "step",
        reset: bool = True,
        note: str | None = None,
        memory: bool = False,
    ) -> Future[Averages]:
        """Logs and prints the window's averages over all ranks, without waiting.

        It also logs `window_seconds` and `iteration_seconds`, by the device's clock. The number of iterations
        is the most updates that any one name had.

        Args:
            step: By default the current one.
            axis: The counter that `step` is on.
            reset: Whether a new window starts.
            note: Text to print with the averages.
            memory: Adds `gpu_memory_gib`, the most that torch has allocated on this rank.

        Returns:
            A `concurrent.futures.Future` of the averages, by the names given to `update`. On every rank it
                gives the same result, or raises `ReductionError`. On a disabled bus the result is empty.
        """
        if compiler.is_at_work():
            return outside_graph(lambda: self.emit(step, axis=axis, reset=reset, note=note, memory=memory))
        is_admitted, futures = (producer := self._producer()).admits(), self._futures()
        future, window = FutureAverages(producer.queue.wake), self._own_window(producer)
        if futures is None or not is_admitted:
            future.settle(Averages() if futures is None else "the bus is closed")
            return future
        number = producer.set_step(step, axis)
        stamp = self._stamp.device.stamp(since=self._stamp) if self._stamp else None
        on_host = perf_counter() - self._started
        peak = peak_memory() if memory else None
        end = WindowEnd(
            window,
            Part(time(), axis, number, {}, prefix=window.prefix),
            has_step=step is not None,
            reset=bool(reset),
            seconds=lambda: on_host if stamp is None or stamp.seconds is None else stamp.seconds,
            future=future,
            note=line_text(str(note)) if note else "",
            extras={window.prefix + "gpu_memory_gib": peak / 2**30} if peak else {},
        )
        if reset:
            self._start_clocks()
        producer.last_steps[TRACKED][axis] = number
        futures.add(future)
        producer.put(end, EVENT_BYTES, Copies(True, DEVICE_VALUE_BYTES, [stamp]) if stamp else None)
        return future
