"""The retry policy. Nothing here waits or calls.

A call that raises is made again, in order, for as long as it takes. An event is set aside only if a service
refuses it outright, if it kills the subscriber's process three times, or if it has failed ten times, over
five seconds, and the subscriber then takes a later one. No event is blamed for an error of the network, a
disk or a service, or for one that has gone away by itself before.
"""

import re
import time
from collections import Counter
from collections.abc import Callable

from busylog._base.failures import Failure

PATIENCE_SECONDS = 3.0
"""How long `flush` and `close` wait for an outage. For any other error they wait `BLAME_SECONDS` more."""
BLAME_SECONDS, _TRIES_TO_BLAME = 5.0, 10
MAX_BATCH, TRIES = 4096, 3
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_DELAY_IF_AWAITED = 0.02, 30.0, 0.25
_MOST_PROBES = 256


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
        asked = self.failure.retry_after if self.failure else 0
        return max(min(_FIRST_DELAY * 2.0 ** min(self.in_a_row - 1, 20), longest), asked)

    @property
    def is_hopeless(self) -> bool:
        """Whether `flush` and `close` should stop waiting. The retries still go on while the bus is open."""
        if (failure := self.failure) is None or (
            0 < failure.retry_after <= _LONGEST_DELAY and self.in_a_row < TRIES
        ):
            return False
        patience = PATIENCE_SECONDS + (0 if failure.is_outage else BLAME_SECONDS)
        return self._clock() - self._since + failure.retry_after >= patience


class WriteRetries(Retries):
    """Also sizes batches. A batch that keeps failing is cut to one event, to find the event at fault."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self.batch = MAX_BATCH
        self.strikes: Counter[int] = Counter()
        """By position. A lone event gets one for a death and three for a refusal. Three set it aside."""
        self._last_try: tuple[int, int, str] = (-1, 0, "")
        self._passing: set[str] = set()
        self._poisonous: set[str] = set()
        """Kinds of error that an event has been set aside for. The next such event needs no ten tries."""
        self._probes = 0

    def wrote(self, position: int) -> None:
        if self._last_try[:2] == (position, self.batch) and len(self._passing) < 1000:
            self._passing.add(self._last_try[2])  # The batch that failed now works, so the error passes.
            self.batch = MAX_BATCH
        self.batch, self._probes = min(2 * self.batch, MAX_BATCH), 0
        self.succeeded()

    def write_failed(self, failure: Failure, position: int) -> int:
        """Returns how many later events to try. If one of them works, this one is at fault."""
        was_alone, error = self.batch == 1, re.sub(r"\d+", "0", failure.message)
        self._last_try = (position, self.batch, error)
        is_certain, is_known = failure.is_death or failure.is_refusal, failure.kind in self._poisonous
        if failure.is_outage or (error in self._passing and not is_certain):
            return 0
        if is_certain or is_known or self.in_a_row + 1 >= TRIES:
            self.batch = 1
        if is_certain:
            self.strikes[position] += was_alone * (1 if failure.is_death else TRIES)
            return 0
        is_long = self.in_a_row + 1 >= _TRIES_TO_BLAME and self._clock() - self._since >= BLAME_SECONDS
        if not (was_alone and (is_known or is_long)) or self._probes >= _MOST_PROBES:
            return 0  # If hundreds of events fail alike, it is the subscriber that is at fault.
        self._probes = max(2 * self._probes, 1)
        return self._probes

    def set_aside(self, failure: Failure) -> None:
        self._poisonous.add(failure.kind)
        self._probes = 0
        self.succeeded()
