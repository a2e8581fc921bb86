"""Times a block by the device's clock, and a loader by the host's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter, time
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from busylog.capture.checks import checked_name
from busylog.capture.compiled import is_compiling, outside_graph
from busylog.capture.copies import Copies
from busylog.capture.names import Names
from busylog.capture.producer import GetProducer, Producer
from busylog.capture.scalars import flattened, host_number, packed, snapshot
from busylog.devices.finding import device_to_time
from busylog.errors import EventError
from busylog.journal.records import Row, Span
from busylog.reduce.windows import Update, Window

if TYPE_CHECKING:
    import torch

    from busylog.devices.slots import Stamp

T = TypeVar("T")


class Timer:
    """A context manager that logs the seconds that its block takes, without waiting for the device.

    Get one from `Bus.timer` or `Tracker.timer`. Timers can be nested and used again. A block that raises
    logs nothing.

    Attributes:
        rates: Counts by name, each of which is logged divided by the block's seconds. A count may be a
            tensor on any device. Set one inside the block if it isn't known before.
    """

    __slots__ = ("_axis", "_device", "_name", "_producer", "_running", "_step", "_window", "rates")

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
        self._producer, self._name, self._step, self._axis, self._device = producer, name, step, axis, device
        self._window = window
        self._running: list[tuple[float, float, Stamp | None]] = []

    def __enter__(self) -> Self:
        if is_compiling():
            return outside_graph(self.__enter__)
        if (producer := self._producer()).is_open():
            self._name = checked_name(self._name, "a timer's name")
            producer.set_step(self._step, self._axis)
            device = device_to_time(self._device)
            stamp = device.stamp() if device else None
            self._running.append((time(), perf_counter(), stamp))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if is_compiling():
            return outside_graph(self.__exit__, error_type)
        ended, entered = perf_counter(), self._running.pop() if self._running else None
        if error_type is None and (producer := self._producer()).admits() and entered:
            self._log(producer, entered[0], ended - entered[1], entered[2])
        return None

    def _log(self, producer: Producer, began: float, host_seconds: float, start: Stamp | None) -> None:
        copies = Copies.since(start)
        axis, window = self._axis, self._window
        counts = flattened(self.rates, "", {}) if self.rates else {}
        if self._name in counts:
            raise EventError(f"{self._name!r} names both a timer and one of its rates")
        names, values, _, more = snapshot(producer.names, {self._name: 0.0, **counts}, None, axis)
        copies = copies.beside(more) if more else copies
        now, step = time(), producer.set_step(self._step, axis)

        def measured() -> Row | Update | None:
            seconds = host_seconds if copies.seconds is None else copies.seconds
            rates = [host_number("", count) / seconds if seconds > 0 else None for count in values[1:]]
            if window:
                return Update(window.how, window, names=names.full, values=[seconds, *rates])
            span = Span(began, host_seconds, copies.seconds)
            return packed(names, [seconds, *rates], now, step, span)

        producer.put(measured if copies.size else measured(), names.size, copies)


class Timed(Generic[T]):
    """An iterable that gives another's items, and logs the seconds spent waiting for each.

    Get one from `Bus.timed`. Each wait is logged when the loop's body ends, so it lands on the step that the
    body gave. `len` works if it does on the wrapped iterable.
    """

    def __init__(self, producer: GetProducer, iterable: Iterable[T], name: str, axis: str) -> None:
        self._producer, self._iterable, self._axis = producer, iterable, axis
        self._names = Names([checked_name(name, "a timer's name")], None, axis)
        producer().step_for(None, axis)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __iter__(self) -> Iterator[T]:
        wall_start, started = time(), perf_counter()
        for item in self._iterable:
            span = Span(wall_start, perf_counter() - started)
            was_admitted = self._producer().admits()
            try:
                yield item
            finally:  # The loop's body has now given its step. After a `break`, the bus may have closed.
                if was_admitted and (producer := self._producer()).state == "open":
                    step, names = producer.step_for(None, self._axis), self._names
                    producer.put(packed(names, [span.host_seconds], time(), step, span), names.size)
            wall_start, started = time(), perf_counter()
