"""Tells a subscriber that is having trouble from an event that it can never write."""

from busylog.runtime.failures import Failure, Retries

MAX_BATCH = 4096
TRIES = 3
_TRIES_IF_IT_HAS_PASSED_BEFORE = 12


class Blame:
    """Sets the size of batches. When one keeps failing, they start again from one event and double."""

    def __init__(self, retries: Retries) -> None:
        self.limit = MAX_BATCH
        self._retries = retries
        self._failures_alone = 0
        self._is_same_batch = False
        self._passing: set[str] = set()
        """The kinds of error that have gone away by themselves."""
        self._proven: set[str] = set()
        """Those that an event has been set aside for."""

    @property
    def is_suspect(self) -> bool:
        """Whether the next event has failed alone often enough to look into it."""
        last = self._retries.failure
        return last is not None and self._failures_alone >= (1 if last.kind in self._proven else TRIES)

    def note_success(self) -> None:
        if self._is_same_batch and (last := self._retries.failure):
            self._passing.add(last.kind)
        self._failures_alone, self._is_same_batch = 0, False
        self.limit = min(2 * self.limit, MAX_BATCH)

    def note_failure(self, failure: Failure) -> None:
        self._is_same_batch = True
        if failure.is_death:
            tries = 1
        elif failure.kind in self._passing:
            tries = _TRIES_IF_IT_HAS_PASSED_BEFORE
        else:
            tries = 1 if failure.kind in self._proven else TRIES
        if not failure.is_outage and self._retries.in_a_row + 1 >= tries:
            self._failures_alone += self.limit == 1
            self._is_same_batch, self.limit = self.limit == 1, 1

    def note_set_aside(self, failure: Failure) -> None:
        self._proven.add(failure.kind)
        self._failures_alone, self._is_same_batch = 0, False
