"""Averages over many steps, and over ranks, with no synchronisation and no collective."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal

from busylog.capture import weighted
from busylog.capture.compiled import is_compiling, outside_graph
from busylog.capture.pending import Pending
from busylog.capture.scalars import DEVICE_VALUE_BYTES, checked_prefix
from busylog.capture.timers import OpenIntake, Timer
from busylog.capture.weighted import Averages, Weighted, Window, WindowEnd
from busylog.devices.finding import device_to_time, peak_memory
from busylog.errors import ReductionError
from busylog.reduce import sums
from busylog.runtime.loop import Runtime
from busylog.text import utf8

if TYPE_CHECKING:
    from busylog.devices.slots import Stamp


class _Verdict(Future[Averages]):
    """Hurries the bus for as long as someone waits for it."""

    def __init__(self, hurry: Callable[[Future[Averages]], None]) -> None:
        super().__init__()
        self._hurry = hurry
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Averages:
        if not self.done():
            self._hurry(self)
        return super().result(timeout)


def _stamp() -> Stamp | None:
    device = device_to_time(None)
    return device.stamp() if device else None


class Tracker:
    """What `Bus.tracker` returns. Its first window starts when it is built, and later ones at `emit`."""

    def __init__(
        self,
        runtime: Runtime | None,
        intake: OpenIntake,
        prefix: str | None,
        reduce: sums.How,
        ranks: Literal["all", "local"],
    ) -> None:
        if ranks not in ("all", "local"):
            raise ValueError(f'ranks must be "all" or "local", not {ranks!r}')
        self._runtime, self._intake = runtime, intake
        self._prefix, self._how, self._is_local = (
            checked_prefix(prefix),
            sums.checked_how(reduce),
            ranks == "local",
        )
        self._numbers = itertools.count(1)
        self._window = Window(_stamp() if intake() else None)
        if runtime is not None and intake():
            runtime.expect_futures()

    def update(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """Adds scalars or vectors, on any device. `weight` is one of those too, or a mapping by name."""
        if is_compiling():
            outside_graph(self.update, values, weight)
        elif intake := self._intake():
            weighted.put(intake.inbox, Weighted(self._how, self._window, next(self._numbers)), values, weight)

    def timer(self, name: str) -> Timer:
        """Adds the seconds that a `with` block takes on the device."""
        return Timer(self._intake, name, into=lambda: Weighted(self._how, self._window, next(self._numbers)))

    def peek(self) -> Averages:
        """This rank's averages so far, of what has reached the host. It never waits."""
        if self._runtime is None:
            return Averages()
        window, queued = self._window, self._runtime.inbox.entries.copy()
        applied, so_far, _ = window.totals
        so_far = so_far.copy()
        for update, *_ in queued:
            if type(update) is Weighted and update.window is window and update.number > applied:
                sums.merge(
                    so_far, sums.of_update(update.values, update.weights, update.how), self._runtime.warn
                )
        return Averages(sums.finish(so_far, time.perf_counter() - window.started))

    def emit(
        self,
        step: int | None = None,
        *,
        axis: str = "step",
        reset: bool = True,
        note: str | None = None,
        memory: bool = False,
    ) -> Future[Averages]:
        """Logs the window's averages over all ranks, and returns a future of them without waiting.

        They are also printed, with `note` and, if `memory`, the most GPU memory that torch has allocated.
        Every rank's future gives the same result, or raises `ReductionError`.
        """
        if is_compiling():
            return outside_graph(lambda: self.emit(step, axis=axis, reset=reset, note=note, memory=memory))
        runtime, intake = self._runtime, self._intake()
        future = _Verdict(runtime.hurry_for if runtime else lambda _: None)
        if runtime is None:
            future.set_result(Averages())
        elif intake is None:
            future.set_exception(ReductionError("the bus is closed"))
        else:
            window, number = self._window, intake.resolve_step(step, axis)
            start, stop = window.stamp, window.stamp.device.stamp() if window.stamp else None
            key = intake.window_key((self._prefix, axis, None if step is None else number, self._is_local))
            extras = (
                {self._prefix + "gpu_memory_gib": peak / 2**30} if memory and (peak := peak_memory()) else {}
            )
            intake.before_line()
            seconds = time.perf_counter() - window.started
            end = WindowEnd(
                window,
                key,
                self._prefix,
                self._is_local,
                time.time(),
                axis,
                number,
                seconds,
                future,
                utf8(str(note or "")),
                extras,
            )

            def build(arrived: bool) -> WindowEnd:
                if arrived and start and stop:
                    end.seconds = start.seconds_until(stop)
                return end

            if reset:
                self._window = Window(_stamp())
            runtime.exchange.futures.add(future)
            future.add_done_callback(runtime.exchange.futures.discard)
            stamps = [start, stop] if start and stop else []
            intake.inbox.make_room(DEVICE_VALUE_BYTES, must_pass=True)
            intake.inbox.put_reserved(Pending([], build, stamps), DEVICE_VALUE_BYTES)
        return future
