"""Remembers recent checkpoints and rewinds, for the sake of values that reach the journal late.

A reduced value is written only once its step is complete on every rank. A checkpoint or a rewind may have
come between. The value must then be kept or dropped as if it had been written when the script gave it.
"""

from collections import deque
from collections.abc import Callable

from busylog.journal.records import Rewound
from busylog.reduce.parts import Moment, Part, Result


class Timeline:
    def __init__(self, session: str, is_yet_to_begin: Callable[[], bool]) -> None:
        self.now = Moment()
        self._session, self._is_yet_to_begin = session, is_yet_to_begin
        self._past: deque[tuple[Moment, dict[str, int], Rewound | None]] = deque(maxlen=32)
        """Oldest first: the moment just before, each axis's step then, and the rewind if it was one."""

    @property
    def is_yet_to_resume(self) -> bool:
        return not self.now.rewinds and self._is_yet_to_begin()

    def note_checkpoint(self, number: int, steps: dict[str, int]) -> None:
        self._past.append((self.now._replace(checkpoints=number), steps, None))
        self.now = self.now._replace(checkpoints=number + 1)

    def note_rewind(self, rewind: Rewound, steps: dict[str, int]) -> None:
        self._past.append((self.now, steps, rewind))
        self.now = self.now._replace(rewinds=self.now.rewinds + 1)

    def moment_of(self, part: Part) -> Moment:
        """Estimates when another rank gave a part, by its step.

        It came before the first checkpoint or rewind at which this rank had already reached that step.
        """
        # Only the step of a plain part tells the time, and only if the steps have not gone back.
        if part.key is None and part.highest == part.step:
            for moment, steps, _ in self._past:
                if moment.rewinds >= part.rewinds and part.step <= steps.get(part.axis, -1):
                    return moment
        return self.now

    def first_mark_after(self, result: Result) -> tuple[str, int] | None:
        """Returns the session and number of the first checkpoint made after the value was given, if any."""
        number = result.moment.checkpoints
        return (self._session, number) if number < self.now.checkpoints else None

    def was_rewound(self, result: Result) -> bool:
        """Whether a rewind that came after the value was given has dropped it."""
        later = (rewind for at, _, rewind in self._past if rewind and result.moment.rewinds <= at.rewinds)
        return result.moment.rewinds < self.now.rewinds and any(self._drops(each, result) for each in later)

    def rewinds_after(self, count: int) -> list[Rewound]:
        """Those that came after the first `count` of this attempt."""
        return [rewind for at, _, rewind in self._past if rewind and at.rewinds >= count]

    def _drops(self, rewind: Rewound, result: Result) -> bool:
        if rewind.after is None:  # A rewind to a step.
            return result.axis == rewind.axis and result.step >= rewind.step
        # A checkpoint was loaded, which drops all that came after it. If an earlier attempt made it, that
        # is every value of this attempt.
        session, number = rewind.mark or ("", 0)
        return session != self._session or result.moment.checkpoints > number
