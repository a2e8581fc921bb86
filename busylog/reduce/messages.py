"""What ranks send to the writer, and what it publishes."""

from typing import Literal

from msgspec import Struct

from busylog.journal.records import Data
from busylog.reduce import sums as partial_sums
from busylog.reduce.sums import Sums


class Share(Struct, array_like=True, omit_defaults=True):
    """One rank's part of a step's values or, with a `key`, of a tracker's window."""

    time: float
    axis: str
    step: int
    sums: Sums
    clear: int = 0
    """A rank that has got past this step has nothing to add. It is beyond `step` if steps went back."""
    key: str | None = None
    prefix: str = ""
    seconds: float = 0.0
    iterations: int = 0
    flush: int = 0
    """0 if the rank has left the step. Else more may come, until its flush of this number at the step."""


class Frontier(Struct, array_like=True, frozen=True):
    """How far a rank has got."""

    steps: dict[str, int] = {}
    """On each axis, it has sent all that it has for the steps before this one."""
    flushes: dict[str, int] = {}
    """How often it has flushed at that step. Under "", in all: that holds for an axis that it hasn't used."""

    def is_past(self, share: Share) -> bool:
        """A flush counts only if the share waits for the same one: by itself, it doesn't end a step."""
        is_flushed = 0 < share.flush == self.flushes.get(share.axis, self.flushes.get(""))
        return self.steps.get(share.axis, 0) + is_flushed > share.clear


class Letter(Struct, array_like=True):
    rank: int
    number: int
    shares: list[Share] = []
    frontier: Frontier = Frontier()
    records: list[Data] = []
    """Warnings and errors."""
    verdicts_read: int = 0
    state: Literal["open", "finished", "failed"] = "open"
    is_gone: bool = False


class Verdict(Struct, array_like=True):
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
    def of(cls, share: Share, partial: bool = False) -> "Verdict":
        values = partial_sums.finish(share.sums, share.seconds)
        return cls(
            share.time,
            share.axis,
            share.step,
            values,
            partial,
            share.key,
            share.prefix,
            share.seconds,
            share.iterations,
        )
