"""When a call that failed is made again, and when an event is suspected. Nothing here waits or calls."""

import time
from collections import Counter
from collections.abc import Callable

from busylog.failures import Failure

PATIENCE_SECONDS = 3.0
MAX_BATCH = 4096
TRIES = 3
_TRIES_IF_TRANSIENT = 12
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_DELAY_IF_AWAITED = 0.02, 30.0, 0.25


class Retries:
    """Counts failures in a row. The delay doubles with each."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = self.in_a_row = 0
        self.failure: Failure | None = None
        self._clock, self._since = clock, 0.0

    def failed(self, failure: Failure) -> None:
        if not self.in_a_row:
            self._since = self._clock()
        self.total += 1
        self.in_a_row += 1
        self.failure = failure

    def succeeded(self) -> None:
        self.in_a_row, self.failure = 0, None

    def delay(self, *, awaited: bool) -> float:
        longest = _LONGEST_DELAY_IF_AWAITED if awaited else _LONGEST_DELAY
        return min(_FIRST_DELAY * 2.0 ** min(self.in_a_row - 1, 20), longest)

    @property
    def is_hopeless(self) -> bool:
        """Then `flush` and `close` stop waiting, though the retries go on while the bus is open."""
        return self.in_a_row > 0 and self._clock() - self._since >= PATIENCE_SECONDS


class WriteRetries(Retries):
    """Also sizes batches. One that keeps failing is cut to one event, and each success doubles it again."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self.batch = MAX_BATCH
        self.deaths: Counter[int] = Counter()
        """By position: how often the subscriber's process died on that event alone."""
        self._failures_alone = 0
        self._is_same_batch = False
        self._transient: set[str] = set()
        """Kinds of error that went away when the very same batch was tried again. They get more tries."""
        self._poisonous: set[str] = set()
        """Kinds of error that an event was set aside for. They get one try."""

    @property
    def suspects_event(self) -> bool:
        """Whether the next event has failed alone so often that it may be at fault."""
        if (last := self.failure) is None or last.is_outage or last.is_death:
            return False
        return self._failures_alone >= self._tries(last)

    def _tries(self, failure: Failure) -> int:
        return 1 if failure.kind in self._poisonous else TRIES

    def wrote(self) -> None:
        if self._is_same_batch and self.failure:
            self._transient.add(self.failure.kind)
        self._failures_alone, self._is_same_batch = 0, False
        self.batch = min(2 * self.batch, MAX_BATCH)
        self.succeeded()

    def write_failed(self, failure: Failure, position: int) -> None:
        was_alone, self._is_same_batch = self.batch == 1, True
        tries = _TRIES_IF_TRANSIENT if failure.kind in self._transient else self._tries(failure)
        if failure.is_death:
            self.deaths[position] += was_alone
        if failure.is_death or (not failure.is_outage and self.in_a_row + 1 >= tries):
            self._failures_alone += was_alone
            self._is_same_batch, self.batch = was_alone, 1

    def set_aside(self, failure: Failure) -> None:
        self._poisonous.add(failure.kind)
        self._failures_alone, self._is_same_batch = 0, False
