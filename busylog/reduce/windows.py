"""A tracker's window holds its updates since the last reset, in the order of the queue."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from busylog.reduce import sums
from busylog.reduce.futures import FutureAverages
from busylog.reduce.parts import Part

_MOST_REPEATED_STEPS = 1000


class _Totals(NamedTuple):
    applied: int
    """The number of the last update or end that these include."""
    sums: sums.Sums
    counts: Counter[str]
    """How many updates each name has had. Only the bus's thread reads this."""


@dataclass(slots=True, eq=False)
class Window:
    prefix: str
    how: sums.How
    is_local: bool
    totals: _Totals = field(default_factory=lambda: _Totals(0, {}, Counter()))
    """Only the bus's thread writes it, and replaces it whole, so that `peek` needs no lock."""

    def apply(self, change: "Update | WindowEnd", warn: Callable[[str], None]) -> None:
        applied, merged, counts = self.totals
        if not isinstance(change, WindowEnd):
            sums.merge(merged := merged.copy(), change.sums(), warn, counts.keys())
            counts.update(
                name for name, value in zip(change.names, change.values, strict=True) if value is not None
            )
        elif change.reset:
            merged, counts = {}, Counter()
        change.number = applied + 1
        self.totals = _Totals(change.number, merged, counts)

    def peek(self, queued: Iterable[Any], warn: Callable[[str], None]) -> sums.Sums:
        """Returns the sums with `queued` applied. `queued` must be a copy of the queue taken just before."""
        applied, so_far, _ = self.totals
        so_far = so_far.copy()
        for change in queued:
            if getattr(change, "window", None) is not self or 0 < change.number <= applied:
                continue
            if isinstance(change, Update):
                sums.merge(so_far, change.sums(), warn)
            elif change.reset:
                so_far = {}
        return so_far


class Update(Struct, gc=False):
    """Values to add to a tracker's `window`, or else to a step."""

    how: sums.How
    window: Window | None = None
    time: float = 0.0
    axis: str = "step"
    step: int = 0
    highest: int = 0
    """The highest step given on the axis so far."""
    names: tuple[str, ...] = ()
    values: Sequence[Any] = ()
    weights: Any = 1
    """A number, a sequence of one weight for all names, or a weight for each of `weight_names`."""
    weight_names: tuple[str, ...] | None = None
    number: int = 0

    def sums(self) -> sums.Sums:
        weights = self.weights
        if self.weight_names is not None:
            weights = dict(zip(self.weight_names, weights, strict=True))
        elif isinstance(weights, list | tuple):
            (weights,) = weights
        return sums.of_update(self.names, self.values, weights, self.how)


@dataclass(slots=True)
class WindowEnd:
    window: Window
    part: Part
    """The reducer fills in this part's sums, key and timing."""
    has_step: bool
    reset: bool
    seconds: Callable[[], float]
    future: FutureAverages
    note: str
    extras: dict[str, float]
    number: int = 0


class WindowKeys:
    """Gives a series of windows the same keys on every rank: the step, and how often it has repeated."""

    def __init__(self) -> None:
        self._highest = -1
        self._repeats: dict[int, int] = {}
        self._forgotten = 0
        """A forgotten step's count goes on from here, so that no key is ever given twice."""

    def next(self, step: int) -> tuple[int, int]:
        """`step` is -1 for a window that was given none."""
        if step > self._highest:
            self._highest = step
            return step, 0
        self._repeats[step] = count = self._repeats.pop(step, self._forgotten) + 1
        if len(self._repeats) > _MOST_REPEATED_STEPS:
            self._forgotten = max(self._forgotten, self._repeats.pop(next(iter(self._repeats))))
        return step, count
