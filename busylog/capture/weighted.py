"""Snapshots values that are to be reduced, with their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from busylog.capture import scalars
from busylog.capture.inbox import Inbox
from busylog.capture.pending import Copy, Pending, Values
from busylog.errors import EventError
from busylog.reduce import sums

if TYPE_CHECKING:
    from busylog.devices.slots import Stamp


class Averages(dict[str, float]):
    """A tracker's results, by the names given to `update`. `partial` says that some ranks are missing."""

    def __init__(self, values: Mapping[str, float] | None = None, *, partial: bool = False) -> None:
        super().__init__(values or {})
        self.partial = partial

    def __missing__(self, name: str) -> float:
        found = (
            f"only of {sorted(self)}"
            if self
            else "nor any other: the window is empty, or the bus is disabled"
        )
        raise KeyError(f"there is no average of {name!r}, {found}")


class Totals(NamedTuple):
    applied: int
    sums: sums.Sums
    counts: dict[str, int]


@dataclass(slots=True, eq=False)
class Window:
    """A tracker's updates since it was last reset."""

    stamp: Stamp | None
    started: float = field(default_factory=perf_counter)
    totals: Totals = field(default_factory=lambda: Totals(0, {}, {}))
    """Replaced whole by the bus thread, so that `peek` needs no lock."""

    def add(self, update: Weighted, more: sums.Sums, warn: Callable[[str], None]) -> None:
        merged, counts = self.totals.sums.copy(), self.totals.counts.copy()
        sums.merge(merged, more, warn)
        for name in update.values:
            counts[name] = counts.get(name, 0) + 1
        self.totals = Totals(update.number, merged, counts)


@dataclass(slots=True)
class Weighted:
    """An update of a tracker's `window`, or else of a step."""

    how: sums.How
    window: Window | None = None
    number: int = 0
    time: float = 0.0
    axis: str = "step"
    step: int = 0
    highest: int = 0
    """The highest step given on the axis so far."""
    values: Values = field(default_factory=dict)
    weights: Any = 1


@dataclass(slots=True)
class WindowEnd:
    window: Window
    key: str
    prefix: str
    is_local: bool
    time: float
    axis: str
    step: int
    seconds: float
    future: Future[Averages]
    note: str
    extras: dict[str, float]


def put(inbox: Inbox, update: Weighted, source: object, weight: Any, prefix: str = "") -> None:
    """Only a tracker's values may be vectors."""
    values, size = update.values, 0
    on_devices: scalars.OnDevices = {}
    vectors: Values | None = None if update.window is None else {}
    scalars.gather(source, prefix, values, on_devices, vectors)
    if not on_devices and not vectors and type(weight) in (int, float) and 0 <= weight < 1e300:
        update.weights = weight
        inbox.put(update, scalars.EVENT_BYTES + scalars.VALUE_BYTES * len(values))
        return

    weights: Values = {}
    weights_on_devices: scalars.OnDevices = {}
    weight_vectors: Values | None = None if vectors is None else {}
    is_shared = not isinstance(weight, Mapping)
    scalars.gather(
        {"weight": weight} if is_shared else weight,
        "" if is_shared else prefix,
        weights,
        weights_on_devices,
        weight_vectors,
    )
    for name, number in weights.items():
        if number is not None and not 0 <= number < math.inf:
            raise EventError(f"a weight must be a finite number from 0 up, not {number} for {name!r}")
    if not is_shared and values and weights and weights.keys().isdisjoint(values):
        raise EventError(f"the weights are for {sorted(weights)}, and none for the values {sorted(values)}")
    checked: list[tuple[Values, str, Any]] = []
    if vectors or weight_vectors:
        from busylog.capture.vectors import Checked

        of_values = {name: Checked(name, data) for name, data in (vectors or {}).items()}
        of_weights = {name: Checked(name, data) for name, data in (weight_vectors or {}).items()}
        for name, vector in of_weights.items():
            if vector.has_negatives_on_the_host:
                raise EventError(f"a weight must be a number from 0 up, and {name!r} has some below")
        for name, vector in of_values.items():
            other = of_weights.get("weight" if is_shared else name, vector)
            if [n for n in other.shape if n != 1] != [n for n in vector.shape if n != 1]:
                raise EventError(f"{name!r} has shape {vector.shape}, but its weight has shape {other.shape}")
        checked = [
            (into, *item)
            for into, found in ((values, of_values), (weights, of_weights))
            for item in found.items()
        ]
        size = sum(vector.size for *_, vector in checked)
    size += scalars.size_of(values, on_devices) + scalars.size_of(weights, weights_on_devices)
    inbox.refuse_if_too_large("the update", size)
    if not inbox.make_room(size):
        return
    copies: list[Copy] = [
        *scalars.start_copies(on_devices, values),
        *scalars.start_copies(weights_on_devices, weights),
    ]
    for into, name, vector in checked:
        copies += vector.snapshot(into, name)

    def build(arrived: bool) -> Weighted | None:
        update.weights = weights.get("weight", 1) if is_shared else weights
        return update if arrived else None

    inbox.put_reserved(Pending(copies, build) if copies else build(True), size)
