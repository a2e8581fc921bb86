"""The futures that trackers hand out."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress

from busylog._base.threads import Lane
from busylog.errors import ReductionError


class Averages(dict[str, float]):
    """A dict of a tracker's averages, by the names given to `update`.

    Attributes:
        partial: Whether some ranks' values are missing from the averages.
    """

    def __init__(self, values: Mapping[str, float] | None = None, *, partial: bool = False) -> None:
        super().__init__(values or {})
        self.partial = partial

    def __missing__(self, name: str) -> float:
        found = f"only of {sorted(self)}" if self else "nor any: the window is empty, or the bus is disabled"
        raise KeyError(f"there is no average of {name!r}, {found}")


class FutureAverages(Future[Averages]):
    """A future that makes the bus hurry once someone waits for its result."""

    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self.awaited_since, self._wake = math.inf, wake
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Averages:
        if not self.done():
            self.awaited_since = min(self.awaited_since, time.monotonic())
            self._wake()
        return super().result(timeout)

    def settle(self, outcome: Averages | str) -> None:
        """Sets the result or, given a string, a `ReductionError` with that message."""
        with suppress(InvalidStateError):
            if isinstance(outcome, str):
                self.set_exception(ReductionError(outcome))
            else:
                self.set_result(outcome)


class Futures:
    """Settles futures on another thread, as that runs users' callbacks. None is left hanging."""

    def __init__(self, lane: Lane) -> None:
        self._unsettled: set[FutureAverages] = set()
        self._lane, self._is_stopped = lane, False

    @property
    def are_awaited(self) -> bool:
        return self.blocked_for > 0

    @property
    def blocked_for(self) -> float:
        """The seconds since the script began to wait for a result that it still lacks, or 0."""
        since = min((future.awaited_since for future in self._unsettled.copy()), default=math.inf)
        return max(time.monotonic() - since, 0)

    def add(self, future: FutureAverages) -> None:
        self._unsettled.add(future)
        if self._is_stopped:
            self._fail_the_rest()

    def settle(self, future: FutureAverages, outcome: Averages | str) -> None:
        self._unsettled.discard(future)
        self._lane.start(future.settle, outcome)

    def stop(self) -> None:
        self._is_stopped = True
        wait([self._lane.start(self._fail_the_rest)], 0.2)

    def _fail_the_rest(self) -> None:
        for future in self._unsettled.copy():
            future.settle("the bus closed before these averages were complete")
