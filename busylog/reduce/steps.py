"""Combines one producer's repeats at a step, until the step is complete."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from busylog.reduce import sums
from busylog.reduce.parts import Part, Pause, Reached

_MOST_PAUSED_STEPS = 1000
_UNUSED = ("", 0)
"""Stands for each axis that has had no step."""


class StepSums:
    def __init__(self, on_part: Callable[[Part], None], warn: Callable[[str], None]) -> None:
        self.open: dict[str, Part] = {}
        """For each axis, the current step's sums that have not been handed on yet."""
        self._highest: dict[str, int] = {}
        self._pauses: dict[tuple[str, int], dict[Pause, int]] = {}
        """By axis and step: how many flushes and checkpoints were made there."""
        self._last_pause: dict[str, tuple[int, dict[Pause, int]]] = {}
        self._handed_on: dict[str, Counter[str]] = {}
        self._usual: dict[str, dict[str, int]] = {}
        """For each axis, how often each name came at the previous step."""
        self._on_part, self._warn = on_part, warn

    @property
    def reached(self) -> Reached:
        return Reached(self._highest.copy(), self._last_pause.copy())

    def add(self, time: float, axis: str, step: int, highest: int, more: sums.Sums) -> None:
        """`highest` is the highest step given so far on the axis."""
        names = sums.names_in(more)
        if (part := self.open.get(axis)) is None or part.step != step:
            self._leave(axis)
            self.reach(axis, highest)
            self.open[axis] = Part(time, axis, step, more, highest, counts=dict.fromkeys(names, 1))
            return
        sums.merge(part.sums, more, self._warn, part.counts.keys())
        part.time, part.counts = time, part.counts | {name: part.counts.get(name, 0) + 1 for name in names}

    def reach(self, axis: str, step: int) -> None:
        """Notes that `step` has been given, which completes the steps before it."""
        if axis in self.open and self.open[axis].step < step:
            self._leave(axis)
        self._highest[axis] = max(step, self._highest.get(axis, 0))

    def is_as_usual(self, axis: str) -> bool:
        """Whether each name has come as often as at the previous step, or once if it is new."""
        counts, usual = self._counts(self.open[axis]), self._usual.get(axis, {})
        return all(count == usual.get(name, 1) for name, count in counts.items())

    def cut_short(self) -> None:
        """The job is being ended, perhaps between two micro-batches."""
        for axis, part in self.open.items():
            usual = self._usual.get(axis, {})
            part.is_short = any(count < usual.get(name, 0) for name, count in self._counts(part).items())

    def pause(self, why: Pause, steps: dict[str, int]) -> None:
        """Hands on the open sums for a flush or a checkpoint. More may still come at the same steps."""
        for axis, step in (*steps.items(), _UNUSED):
            inherited = self._pauses.get(_UNUSED, {}) if not step and axis not in self._last_pause else {}
            so_far = self._pauses.pop((axis, step), inherited)
            self._pauses[axis, step] = so_far = so_far | {why: so_far.get(why, 0) + 1}
            self._last_pause[axis] = (step, so_far)
            if axis in self.open and self.open[axis].step == step:
                self.hand_on(axis, (why, so_far[why]))
            else:
                self._leave(axis)
        while len(self._pauses) > _MOST_PAUSED_STEPS:
            del self._pauses[next(iter(self._pauses))]

    def hand_on(self, axis: str, pause: tuple[Pause, int] | None = None) -> None:
        """Hands on what there is so far, and stays at the step."""
        part = self.open[axis]
        self._handed_on.setdefault(axis, Counter()).update(part.counts)
        self.open[axis] = replace(part, sums={}, counts={})
        self._on_part(replace(part, has_left=False, pause=pause))

    def leave_all(self) -> None:
        for axis in list(self.open):
            self._leave(axis)

    def _counts(self, part: Part) -> dict[str, int]:
        before = self._handed_on.get(part.axis)
        return before + Counter(part.counts) if before else part.counts

    def _leave(self, axis: str) -> None:
        if part := self.open.pop(axis, None):
            self._usual[axis], part.counts = self._counts(part), {}
            self._handed_on.pop(axis, None)
            self._on_part(part)
