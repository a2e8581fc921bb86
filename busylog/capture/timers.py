"""Times a block by the device's clock, and a loader by the host's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter, time
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from busylog.capture import scalars
from busylog.capture.compiled import is_compiling, outside_graph
from busylog.capture.intake import Intake
from busylog.capture.pending import Pending, Values
from busylog.capture.weighted import Weighted
from busylog.devices.finding import device_to_time
from busylog.errors import EventError
from busylog.events import Span
from busylog.journal.records import Scalars

if TYPE_CHECKING:
    import torch

    from busylog.devices.slots import Stamp

T = TypeVar("T")
OpenIntake = Callable[[], Intake | None]
"""Gives the bus's intake for as long as the bus takes events."""


class Timer:
    """What `Bus.timer` returns. Add to `rates` inside the block for a count that isn't known before it."""

    __slots__ = ("_axis", "_device", "_intake", "_into", "_name", "_running", "_step", "rates")

    def __init__(
        self,
        intake: OpenIntake,
        name: str,
        step: int | None = None,
        axis: str = "step",
        device: str | int | torch.device | None = None,
        rates: Mapping[str, Any] | None = None,
        into: Callable[[], Weighted] | None = None,
    ) -> None:
        self.rates: dict[str, Any] = dict(rates) if rates else {}
        self._intake, self._name, self._step, self._axis, self._device = intake, name, step, axis, device
        self._into = into
        self._running: list[tuple[float, float, Stamp | None]] = []

    def __enter__(self) -> Self:
        if is_compiling():
            return outside_graph(self.__enter__)
        if intake := self._intake():
            self._name = scalars.checked_name(self._name, "a timer's name")
            intake.resolve_step(self._step, self._axis)
            device = device_to_time(self._device)
            stamp = device.stamp() if device else None
            self._running.append((time(), perf_counter(), stamp))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if is_compiling():
            return outside_graph(self.__exit__, error_type)
        ended = perf_counter()
        if not self._running:
            return None
        wall_start, started, start = self._running.pop()
        if error_type is None and (intake := self._intake()):
            self._log(intake, Span(wall_start, ended - started), start)
        return None

    def _log(self, intake: Intake, span: Span, start: Stamp | None) -> None:
        stamps = [start, start.device.stamp()] if start else []
        name, axis = self._name, self._axis
        counts: Values = {}
        on_devices: scalars.OnDevices = {}
        scalars.gather(self.rates, "", counts, on_devices)
        if name in counts:
            raise EventError(f"{name!r} names both a timer and one of its rates")
        now, step = time(), intake.resolve_step(self._step, axis)
        update = self._into() if self._into else None

        def build(arrived: bool) -> Scalars | Weighted | None:
            seconds, measured = span.host_seconds, span
            if stamps:
                if not arrived:
                    return None
                seconds = stamps[0].seconds_until(stamps[1])
                measured = Span(span.start, span.host_seconds, seconds)
            rates = {key: count / seconds for key, count in counts.items()} if seconds > 0 else {}
            if update is not None:
                update.values = {name: seconds, **rates}
                return update
            return Scalars(now, axis, step, {name: seconds, **rates}, measured)

        size = scalars.size_of(counts, on_devices) + scalars.DEVICE_VALUE_BYTES
        if not stamps and not on_devices:
            intake.inbox.put(build(True), size)
        elif intake.inbox.make_room(size):
            intake.inbox.put_reserved(Pending(scalars.start_copies(on_devices, counts), build, stamps), size)


class Timed(Generic[T]):
    """What `Bus.timed` returns: the same items, with the iterable's length if it has one."""

    def __init__(self, intake: OpenIntake, iterable: Iterable[T], name: str, axis: str) -> None:
        self._intake, self._iterable, self._axis = intake, iterable, axis
        self._name = scalars.checked_name(name, "a timer's name")
        if open_intake := intake():
            open_intake.check_axis(axis)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __iter__(self) -> Iterator[T]:
        wall_start, started = time(), perf_counter()
        for item in self._iterable:
            span = Span(wall_start, perf_counter() - started)
            try:
                yield item
            finally:  # Only now has the loop's body given its step.
                if intake := self._intake():
                    step = intake.resolve_step(None, self._axis)
                    record = Scalars(time(), self._axis, step, {self._name: span.host_seconds}, span)
                    intake.inbox.put(record, scalars.EVENT_BYTES + scalars.VALUE_BYTES)
            wall_start, started = time(), perf_counter()
