"""Places values that are complete only later among the checkpoints and rewinds that came meanwhile."""

from collections import deque

from busylog.journal.records import Rewound
from busylog.reduce.parts import Moment, Part, Result


class Timeline:
    def __init__(self, session: str) -> None:
        self.now, self._session = Moment(), session
        self._checkpoints: deque[tuple[Moment, dict[str, int]]] = deque(maxlen=16)
        self._rewinds: deque[tuple[Moment, Rewound]] = deque(maxlen=16)

    def note_checkpoint(self, number: int, steps: dict[str, int]) -> None:
        self._checkpoints.append((self.now._replace(checkpoints=number), steps))
        self.now = self.now._replace(checkpoints=number + 1)

    def note_rewind(self, rewind: Rewound) -> None:
        self._rewinds.append((self.now, rewind))
        self._checkpoints.clear()
        self.now = self.now._replace(rewinds=self.now.rewinds + 1)

    def moment_of(self, part: Part | Result) -> Moment:
        """For a value that only other ranks have. If a checkpoint covers its step, it came before that."""
        is_ahead = getattr(part, "highest", part.step) > part.step and part.key is None
        covering = (moment for moment, steps in self._checkpoints if part.step <= steps.get(part.axis, -1))
        return self.now if is_ahead else next(covering, self.now)

    def first_mark_after(self, result: Result) -> tuple[str, int] | None:
        """If it is written after a checkpoint that it came before."""
        number = result.moment.checkpoints
        return (self._session, number) if number < self.now.checkpoints else None

    def was_rewound(self, result: Result) -> bool:
        return any(
            result.moment.rewinds <= at.rewinds and self._drops(each, result) for at, each in self._rewinds
        )

    def _drops(self, rewind: Rewound, result: Result) -> bool:
        if rewind.after is None:
            return result.axis == rewind.axis and result.step >= rewind.step
        session, number = rewind.mark or ("", 0)
        return session != self._session or result.moment.checkpoints > number
