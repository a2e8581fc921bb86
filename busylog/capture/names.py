"""A loop logs the same names at every step, so they are checked once and remembered."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from busylog.capture.checks import checked_name, checked_prefix
from busylog.errors import EventError
from busylog.journal.layouts import Layout, layout_of
from busylog.memo import Memo

EVENT_BYTES, VALUE_BYTES = 300, 100  # Estimates, for the budget, of what Python spends on each.
_MOST_LAYOUTS = 4


class Names:
    """Names that have passed their checks, with their prefix."""

    __slots__ = ("full", "layouts", "size")

    def __init__(self, prefix: object, given: Iterable[object]) -> None:
        start = checked_prefix(prefix)
        self.full = tuple([full_name(start, name) for name in given])
        if len(set(self.full)) < len(self.full):
            raise given_twice(Counter(self.full).most_common(1)[0][0])
        self.size = EVENT_BYTES + VALUE_BYTES * len(self.full) + sum(map(len, self.full))
        """Of an event that has them, for the queue's budget."""
        self.layouts: dict[tuple[object, ...], Layout] = {}
        """By the axis and the values' types. Only the bus's thread writes it."""

    def add_layout(self, key: tuple[object, ...], axis: str, types: str) -> Layout:
        if len(self.layouts) >= _MOST_LAYOUTS:
            self.layouts.clear()
        self.layouts[key] = layout = layout_of(axis, self.full, types)
        return layout


KnownNames = Memo[tuple[Any, ...], Names]
"""By the prefix and the names, as they were given."""


def full_name(prefix: str, name: object) -> str:
    if type(name) is str and name and name.isascii():
        return prefix + name
    # Integers are common below the top, as in accuracy by class.
    return prefix + (str(name) if prefix and type(name) is int else checked_name(name))


def given_twice(name: str) -> EventError:
    return EventError(f"{name!r} is given twice in one event")


def learn(known: KnownNames, prefix: object, given: Iterable[object]) -> Names:
    names = Names(prefix, listed := list(given))
    return known.keep((prefix, *listed), names, names.full)
