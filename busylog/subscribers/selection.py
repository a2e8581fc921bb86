"""Plain functions as subscribers, and subscribers that take only some names."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import msgspec

from busylog.events import Event, HParams, Metrics
from busylog.subscribers.base import Run, Subscriber


class FunctionSubscriber(Subscriber):
    """Calls a function, which may be async, with each event."""

    catches_up = False  # Nothing tells this function from another of its name in an earlier job.

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.function = function

    async def open(self, run: Run) -> None:
        """Async, so that a loop is ready: only a call can show whether the function needs one."""

    def write(self, events: Sequence[Event]) -> Awaitable[None] | None:
        results = (self.function(event) for event in events)
        first = next(filter(inspect.isawaitable, results), None)
        return None if first is None else self._await_each(itertools.chain([first], results))

    async def _await_each(self, results: Iterable[object]) -> None:
        for result in filter(inspect.isawaitable, results):
            await result


def selector(patterns: Iterable[str]) -> Callable[[list[Event]], list[Event]]:
    """Keeps the values and media whose names match a pattern, and all events that have no such name."""
    wanted = tuple(patterns)

    @lru_cache(100_000)
    def matches(name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in wanted)

    def select(events: list[Event]) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if isinstance(event, Metrics):
                if values := {name: value for name, value in event.values.items() if matches(name)}:
                    kept.append(msgspec.structs.replace(event, values=values))
            elif (
                isinstance(event, HParams)
                or not isinstance(name := getattr(event, "name", None), str)
                or matches(name)
            ):
                kept.append(event)
        return kept

    return select
