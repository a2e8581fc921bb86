"""Times a block by the device's clock, and a loader by the host's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter, time
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from busylog._base.text import utf8
from busylog.capture.checks import checked_name
from busylog.capture.compiled import compiler, outside_graph
from busylog.capture.names import EVENT_BYTES
from busylog.capture.producer import GetProducer, Producer
from busylog.capture.readings import Lap, read
from busylog.devices.finding import device_to_time
from busylog.errors import EventError
from busylog.reduce.windows import Update, Window

if TYPE_CHECKING:
    import torch

    from busylog.devices.slots import Stamp

T = TypeVar("T")
_Running = tuple["Stamp | None", float, Any]
"""A block's start by the device's clock and by the host's, and the same for any block that it is inside."""


class Timer:
    """A context manager that logs the seconds that its block takes, without waiting for the device.

    Get one from `Bus.timer` or `Tracker.timer`. Timers can be nested and used again. A block that raises
    logs nothing.

    Attributes:
        rates: Counts by name, each of which is logged divided by the block's seconds. A count may be a
            tensor on any device. Set one inside the block if it isn't known before.
    """

    __slots__ = (
        "_axis",
        "_device",
        "_name",
        "_producer",
        "_running",
        "_step",
        "_window",
        "rates",
    )

    def __init__(
        self,
        producer: GetProducer,
        name: str,
        step: int | None = None,
        axis: str = "step",
        device: str | int | torch.device | None = None,
        rates: Mapping[str, Any] | None = None,
        window: Window | None = None,
    ) -> None:
        self.rates: dict[str, Any] = dict(rates) if rates else {}
        self._producer = producer
        self._name = name
        self._step = step
        self._axis = axis
        self._device = device
        self._window = window
        self._running: _Running | None = None

    def __enter__(self) -> Self:
        if compiler.is_at_work():
            return outside_graph(self.__enter__)
        if (producer := self._producer()).state == "open" or producer.is_open():
            if type(self._name) is not str or not self._name:
                self._name = checked_name(self._name, "a timer's name")
            producer.set_step(self._step, self._axis)
            device = device_to_time(self._device)
            self._running = (device.stamp() if device else None, perf_counter(), self._running)
        return self

    def __exit__(self, error_type: object, error: object = None, traceback: object = None) -> None:
        if compiler.is_at_work():
            return outside_graph(self.__exit__, error_type)
        ended, running = perf_counter(), self._running
        self._running = running and running[2]
        if error_type is not None:
            return None
        if not ((producer := self._producer()).state == "open" or producer.admits()) or running is None:
            return None
        start, seconds, now = running[0], ended - running[1], time()
        step = producer.steps.get(self._axis, 0)
        lap = Lap(EVENT_BYTES, producer.name, self._name, self._axis, step, now, now - seconds, seconds)
        if start:
            lap.stamp = start.device.stamp(since=start)
            lap.awaited = (lap.stamp,)
        if self.rates:
            self._add_rates(lap, producer)
        if self._window:
            lap.update = Update(self._window.how, self._window)
        if self._step is not None and self._step != step:
            lap.step = producer.set_step(self._step, self._axis)
        producer.queue.add(lap)
        return None

    def _add_rates(self, lap: Lap, producer: Producer) -> None:
        lap.counts = counts = read(producer.plans, producer.name, self.rates, None, self._axis)
        name = utf8(self._name)
        if name in counts.plan.names and counts.values[counts.plan.names.index(name)] is not None:
            raise EventError(f"{self._name!r} names both a timer and one of its rates")
        lap.size, lap.has_copies = counts.size, counts.has_copies


class Timed(Generic[T]):
    """An iterable that gives another's items, and logs the seconds spent waiting for each.

    Get one from `Bus.timed`. Each wait is logged when the loop's body ends, so it lands on the step that the
    body gave. `len` works if it does on the wrapped iterable.
    """

    def __init__(self, producer: GetProducer, iterable: Iterable[T], name: str, axis: str) -> None:
        self._producer, self._iterable, self._axis = producer, iterable, axis
        self._name = checked_name(name, "a timer's name")
        producer().step_for(None, axis)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __iter__(self) -> Iterator[T]:
        name, axis = self._name, self._axis
        began, started = time(), perf_counter()
        for item in self._iterable:
            seconds = perf_counter() - started
            was_admitted = self._producer().state == "open" or self._producer().admits()
            try:
                yield item
            finally:  # The loop's body has now given its step. After a `break`, the bus may have closed.
                now = time()
                if was_admitted and (producer := self._producer()).state == "open":
                    step = producer.steps.get(axis, 0)
                    producer.queue.add(Lap(EVENT_BYTES, producer.name, name, axis, step, now, began, seconds))
            began, started = now, perf_counter()
