"""Wraps plain functions as subscribers, and filters events by name for `Subscriber.only`."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import msgspec

from busylog._base.memo import Memo
from busylog._base.text import matches
from busylog.events import Event, HParams, Metrics
from busylog.journal.layouts import Layout, layout_of
from busylog.journal.records import Row
from busylog.subscribers.base import Subscriber


class FunctionSubscriber(Subscriber):
    """Calls a function, which may be async, with each event."""

    catches_up = False  # An earlier attempt's function of the same name may have been a different one.

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.function = function

    def write(self, events: Sequence[Event]) -> Awaitable[None] | None:
        results = (self.function(event) for event in events)
        first = next(filter(inspect.isawaitable, results), None)
        return None if first is None else self._await_each(itertools.chain([first], results))

    async def _await_each(self, results: Iterable[object]) -> None:
        for result in filter(inspect.isawaitable, results):
            await result


def without_detail(subscriber: Subscriber, events: Sequence[Any]) -> Sequence[Any]:
    """Drops a model watcher's many statistics from output that people read, unless `only` is set."""
    if subscriber.only is not None:
        return events
    return [event for event in events if not (type(event) in (Row, Metrics) and event.detail)]


def selector(patterns: Iterable[str]) -> Callable[[list[Any]], list[Any]]:
    """Returns a filter that keeps the values and media whose names match, and all other kinds of event."""
    is_wanted = lru_cache(100_000)(partial(matches, patterns=tuple(patterns)))
    kept_of: Memo[Layout, tuple[list[bool], Layout | None]] = Memo()

    def narrowed(row: Row) -> Row | None:
        if (found := kept_of.get(layout := row.layout)) is None:
            mask = list(map(is_wanted, layout.names))
            names, types = tuple(compress(layout.names, mask)), "".join(compress(layout.types, mask))
            found = kept_of.keep(
                layout, (mask, layout_of(layout.counter, names, types) if names else None), layout.names
            )
        mask, narrow = found
        if narrow is None or narrow is layout:
            return row if narrow else None
        return msgspec.structs.replace(
            row, layout=narrow, data=narrow.pack(*compress(layout.unpack(row.data), mask))
        )

    def select(events: list[Any]) -> list[Any]:
        kept: list[Any] = []
        for event in events:
            if type(event) is Row:
                kept += filter(None, [narrowed(event)])
            elif (
                isinstance(event, HParams)
                or not isinstance(name := getattr(event, "name", None), str)
                or is_wanted(name)
            ):
                kept.append(event)
        return kept

    return select
