"""The futures that trackers hand out."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from busylog.errors import ReductionError
from busylog.threads import Lane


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
        self.is_awaited, self._wake = False, wake
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Averages:
        if not self.done():
            self.is_awaited = True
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
    """Settles futures on a thread of their own, as that runs users' callbacks. None is left hanging."""

    def __init__(self) -> None:
        self._unsettled: set[FutureAverages] = set()
        self._lane, self._is_stopped = Lane("futures"), False

    @property
    def are_awaited(self) -> bool:
        return any(future.is_awaited for future in self._unsettled.copy())

    def add(self, future: FutureAverages) -> None:
        self._unsettled.add(future)
        if self._is_stopped:
            self._fail_the_rest()

    def settle(self, future: FutureAverages, outcome: Averages | str) -> None:
        self._unsettled.discard(future)
        self._lane.start(future.settle, outcome)

    def stop(self) -> None:
        self._is_stopped = True
        self._lane.stop(self._fail_the_rest)
        self._lane.join(0.2)

    def _fail_the_rest(self) -> None:
        for future in self._unsettled.copy():
            future.settle("the bus closed before these averages were complete")
