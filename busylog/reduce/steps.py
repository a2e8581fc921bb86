"""Combines one producer's repeats at a step, until the step is complete."""

from collections.abc import Callable

from msgspec.structs import replace

from busylog.reduce import sums
from busylog.reduce.parts import Part, Pause, Reached


class StepSums:
    def __init__(self, on_part: Callable[[Part], None], warn: Callable[[str], None]) -> None:
        self.open: dict[str, Part] = {}
        """On each axis, what has not been handed on of the present step."""
        self._highest: dict[str, int] = {}
        self._pauses: dict[str, dict[Pause, int]] = {"": {"flush": 0, "checkpoint": 0}}
        self._on_part, self._warn = on_part, warn

    @property
    def reached(self) -> Reached:
        return Reached(self._highest.copy(), self._pauses.copy())

    def add(self, time: float, axis: str, step: int, highest: int, more: sums.Sums) -> None:
        """`highest` is the highest step given so far on the axis."""
        if (part := self.open.get(axis)) is None or part.step != step:
            self._leave(axis)
            self.reach(axis, highest)
            self.open[axis] = Part(time, axis, step, more, highest, counts=dict.fromkeys(more, 1))
            return
        sums.merge(part.sums, more, self._warn)
        part.time, part.counts = time, part.counts | {name: part.counts.get(name, 0) + 1 for name in more}

    def reach(self, axis: str, step: int) -> None:
        """`step` has been given, so those before it are complete."""
        if axis in self.open and self.open[axis].step < step:
            self._leave(axis)
        if step > self._highest.get(axis, -1):
            self._highest[axis] = step
            self._pauses[axis] = {"flush": 0, "checkpoint": 0} if step else self._pauses[""]

    def pause(self, why: Pause | None) -> None:
        """At a flush or a checkpoint, after which the step may go on. None is for a rewind or the end."""
        if why:
            self._pauses = {axis: so_far | {why: so_far[why] + 1} for axis, so_far in self._pauses.items()}
        for axis in list(self.open):
            self.hand_on(axis, (why, self._pauses[axis][why])) if why else self._leave(axis)

    def hand_on(self, axis: str, pause: tuple[Pause, int] | None = None) -> None:
        """Hands on what there is so far, and stays at the step."""
        part = self.open[axis]
        self.open[axis] = replace(part, sums={}, counts={})
        self._on_part(replace(part, has_left=False, pause=pause))

    def _leave(self, axis: str) -> None:
        if part := self.open.pop(axis, None):
            part.counts = {}
            self._on_part(part)
