"""Works out where a value that is written late belongs among the checkpoints and rewinds."""

from collections import deque

from busylog.journal.records import Rewound
from busylog.reduce.parts import Moment, Part, Result


class Timeline:
    def __init__(self, session: str) -> None:
        self.now, self._session = Moment(), session
        self._past: deque[tuple[Moment, dict[str, int], Rewound | None]] = deque(maxlen=32)
        """Each checkpoint and rewind, with the moment and the steps just before it."""

    def note_checkpoint(self, number: int, steps: dict[str, int]) -> None:
        self._past.append((self.now._replace(checkpoints=number), steps, None))
        self.now = self.now._replace(checkpoints=number + 1)

    def note_rewind(self, rewind: Rewound, steps: dict[str, int]) -> None:
        self._past.append((self.now, steps, rewind))
        self.now = self.now._replace(rewinds=self.now.rewinds + 1)

    def moment_of(self, part: Part) -> Moment:
        """Dates another rank's part to just before the first checkpoint or rewind that covers its step."""
        # A step that went back says nothing of when the part came.
        if part.key is None and part.highest == part.step:
            for moment, steps, _ in self._past:
                if moment.rewinds >= part.rewinds and part.step <= steps.get(part.axis, -1):
                    return moment
        return self.now

    def first_mark_after(self, result: Result) -> tuple[str, int] | None:
        """Returns the session and number of the first checkpoint since the value was given, if any."""
        number = result.moment.checkpoints
        return (self._session, number) if number < self.now.checkpoints else None

    def was_rewound(self, result: Result) -> bool:
        later = (rewind for at, _, rewind in self._past if rewind and result.moment.rewinds <= at.rewinds)
        return result.moment.rewinds < self.now.rewinds and any(self._drops(each, result) for each in later)

    def _drops(self, rewind: Rewound, result: Result) -> bool:
        if rewind.after is None:
            return result.axis == rewind.axis and result.step >= rewind.step
        session, number = rewind.mark or ("", 0)
        return session != self._session or result.moment.checkpoints > number
