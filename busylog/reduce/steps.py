"""Combines one rank's repeats at a step, until the step is complete."""

from collections.abc import Callable

from busylog.reduce import sums
from busylog.reduce.parts import Part, Reached


class StepSums:
    def __init__(self, on_complete: Callable[[Part], None], warn: Callable[[str], None]) -> None:
        self.open: dict[str, Part] = {}
        self._highest: dict[str, int] = {}
        self._flushes = {"": 0}
        self._on_complete, self._warn = on_complete, warn

    @property
    def reached(self) -> Reached:
        return Reached(self._highest.copy(), self._flushes.copy())

    def add(self, time: float, axis: str, step: int, highest: int, more: sums.Sums) -> None:
        """`highest` is the highest step given so far on the axis."""
        part = self.open.get(axis)
        if part is not None and part.step == step:
            sums.merge(part.sums, more, self._warn)
            part.time = time
            return
        if part is not None:
            self._on_complete(self.open.pop(axis))
        self.reach(axis, highest)
        self.open[axis] = Part(time, axis, step, more, highest=highest)

    def reach(self, axis: str, step: int) -> None:
        """`step` has been given, so those before it are complete."""
        if axis in self.open and self.open[axis].step < step:
            self._on_complete(self.open.pop(axis))
        if step > self._highest.get(axis, -1):
            self._highest[axis], self._flushes[axis] = step, 0 if step else self._flushes[""]

    def complete(self, is_flush: bool) -> None:
        """At a flush or a checkpoint, after which the same step may go on."""
        for axis in list(self.open):
            self.open[axis].flush = self._flushes[axis] + 1
            self._on_complete(self.open.pop(axis))
        for axis in self._flushes:
            self._flushes[axis] += is_flush
