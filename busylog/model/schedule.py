"""Which of a watcher's steps are due. That has to be known before the step runs."""


class Schedule:
    """It goes by the steps, so that a run that resumes keeps to those of an unbroken one.

    Steps that rise unevenly, as a count of tokens does, say nothing of the next. Then it counts the calls.
    """

    def __init__(self, every: int, logs_the_first: bool) -> None:
        self._every, self.logs_the_first = every, logs_the_first
        self.calls = 0
        self.offset = 0
        """Is added to each step, for a framework that logs at 49, 99 and so on."""
        self.is_next_due = True
        self._step = 0
        self._gap: int | None = None
        """By how much each step has risen so far, or 0 if that has varied."""

    def is_due(self, step: int) -> bool:
        """Call this once for each step."""
        step += self.offset
        gap, self._step = step - self._step, step
        if self.calls == 0 or gap == 1:
            turn = step
        elif gap == self._gap and gap > 0:
            turn = step // gap
        else:
            turn = self.calls
        is_due = (self.is_next_due and turn % self._every == 0) or (self.calls == 0 and self.logs_the_first)
        if self.calls:
            self._gap = gap if self._gap in (None, gap) else 0
        self.calls += 1
        self.is_next_due = (turn + 1) % self._every == 0
        return is_due
