"""One rank's part of a value, and the result of all the parts."""

from msgspec import Struct

from busylog.reduce.sums import Sums, finish


class Part(Struct, array_like=True, omit_defaults=True):
    """One rank's sums for a step or, with a `key`, for a tracker's window."""

    time: float
    axis: str
    step: int
    sums: Sums
    highest: int = 0
    """The highest step given so far. It is beyond `step` if steps went back."""
    key: str | None = None
    prefix: str = ""
    seconds: float = 0.0
    iterations: int = 0
    flush: int = 0
    """0 if the rank has left the step. If a flush cut the step short, which flush at this step that was."""


class Reached(Struct, array_like=True, frozen=True):
    """How far a rank has got. It tells the combiner not to wait for a part that the rank doesn't have."""

    steps: dict[str, int] = {}
    """On each axis, the rank has sent all that it has for the steps before this one."""
    flushes: dict[str, int] = {}
    """How often it has flushed at that step. The entry "" stands for every axis that it hasn't used."""

    def is_past(self, part: Part) -> bool:
        """Whether the rank has gone on to a later step, or has made the same flush as the part's rank."""
        is_flushed = 0 < part.flush == self.flushes.get(part.axis, self.flushes.get(""))
        return self.steps.get(part.axis, 0) + is_flushed > part.highest


class Result(Struct, array_like=True):
    time: float
    axis: str
    step: int
    values: dict[str, float]
    partial: bool
    key: str | None
    prefix: str
    seconds: float
    iterations: int

    @classmethod
    def of(cls, total: Part, partial: bool = False) -> "Result":
        window = (total.key, total.prefix, total.seconds, total.iterations)
        return cls(total.time, total.axis, total.step, finish(total.sums, total.seconds), partial, *window)
