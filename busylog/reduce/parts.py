"""One rank's part of a value, and the result of all the parts."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from busylog.reduce.sums import Sums, finish

Pause = Literal["flush", "checkpoint"]
WATCHED = "watcher "
"""The prefix of `Part.key` for a model watcher's step."""


class Moment(NamedTuple):
    """When a value was given, as the numbers of checkpoints and rewinds made by then in this attempt."""

    checkpoints: int = 0
    rewinds: int = 0


class Part(Struct, array_like=True, gc=False):
    """One rank's sums for a step or, with a `key`, for a tracker's window or a watcher's step."""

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
    has_left: bool = True
    """False if the rank is still at the step and may send more. Only then are `counts` and `pause` set."""
    counts: dict[str, int] = {}
    """How many values of each name the part holds."""
    pause: tuple[Pause, int] | None = None
    """The flush or checkpoint that sent this part, if any, and its number among those at this step."""
    rewinds: int = 0
    """How many rewinds the sending rank had made."""
    is_short: bool = False
    """Whether the job ended before the step had had its usual number of values."""

    @property
    def name(self) -> str:
        return _name(self)


class Reached(Struct, array_like=True, frozen=True, gc=False):
    """How far a rank has got. It tells the combiner not to wait for a part that the rank doesn't have."""

    steps: dict[str, int] = {}
    """On each axis, the rank has sent all that it has for the steps before this one."""
    pauses: dict[str, tuple[int, dict[Pause, int]]] = {}
    """For each axis: the step of the last pause, and the pauses made there. "" stands for unused axes."""

    def is_past(self, part: Part, pauses: Iterable[tuple[Pause, int]]) -> bool:
        """Whether the rank has gone beyond the part's step, or has made one of `pauses` at that step."""
        if self.steps.get(part.axis, 0) > part.highest:
            return True
        step, made = self.pauses.get(part.axis) or self.pauses.get("") or (0, {})
        return step == part.step and not made.items().isdisjoint(pauses)


class Result(Struct, array_like=True):
    time: float
    axis: str
    step: int
    values: dict[str, float]
    moment: Moment
    partial: bool
    key: str | None
    prefix: str
    seconds: float
    iterations: int
    is_short: bool = False

    @property
    def name(self) -> str:
        return _name(self)

    @property
    def is_watched(self) -> bool:
        return self.key is not None and self.key.startswith(WATCHED)

    @classmethod
    def of(cls, total: Part, moment: Moment, partial: bool = False) -> "Result":
        values, window = finish(total.sums, total.seconds), (total.prefix, total.seconds, total.iterations)
        return cls(
            total.time, total.axis, total.step, values, moment, partial, total.key, *window, total.is_short
        )


def _name(value: Part | Result) -> str:
    """Returns the name that a result shares with its parts."""
    return value.key or f"{value.axis} {value.step}"
