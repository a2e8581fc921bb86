"""Checks metrics' names. A `Vector` has the same names at every step, so those are checked only once."""

from collections import Counter
from typing import Any

from busylog._base.memo import Memo
from busylog.capture.checks import checked_name, checked_prefix, whole
from busylog.errors import EventError
from busylog.journal.layouts import Layout

EVENT_BYTES, VALUE_BYTES = 300, 100  # Estimates of Python's memory for each, for the queue's budget.


class Names:
    """The `keys` of a `Vector`, its `prefix` and its `axis`, as given, once they have been checked."""

    __slots__ = ("axis", "count", "full", "keys", "prefix", "size", "usual")

    def __init__(self, keys: list[Any], prefix: object, axis: str) -> None:
        self.keys, self.prefix, self.axis, self.count = keys, prefix, axis, len(keys)
        start = checked_prefix(prefix)
        are_plain = set(map(type, keys)) == {str} and all(keys) and "".join(keys).isascii()
        self.full = tuple([start + name if are_plain else full_name(start, name) for name in keys])
        if len(set(self.full)) < self.count:
            raise given_twice(Counter(self.full).most_common(1)[0][0])
        self.size = EVENT_BYTES + VALUE_BYTES * self.count + sum(map(len, self.full))
        """The estimated bytes that an event with these names takes before it is packed."""
        self.usual: tuple[str | None, Layout | None] = (None, None)
        """The last `Vector`'s letter, and its layout. Any thread may replace it."""


class KnownNames:
    """The `Names` that one producer has used."""

    __slots__ = ("_all", "_by_first")

    def __init__(self) -> None:
        self._all: Memo[tuple[Any, ...], Names] = Memo()
        self._by_first: dict[object, Names] = {}
        """For each first key, the `Names` last found with it. Comparing keys is quicker than hashing them."""

    def find(self, keys: list[Any], prefix: object, axis: str) -> Names:
        names = self._by_first.get(keys[0]) if keys and type(keys[0]) is str else None
        if names and (names.keys, names.prefix, names.axis) == (keys, prefix, axis):
            return names
        try:
            names = self._all[prefix, axis, *keys]
        except (KeyError, TypeError):
            names = Names(keys.copy(), prefix, axis)
            self._all.keep((prefix, axis, *keys), names, names.full)
        if len(self._by_first) > len(self._all):  # The memo has emptied itself.
            self._by_first.clear()
        if keys:
            self._by_first[keys[0]] = names
        return names


def full_name(prefix: str, name: object) -> str:
    if type(name) is str and name and name.isascii():
        return prefix + name
    # Integers are common below the top, as in accuracy by class.
    number = whole(name) if prefix and not isinstance(name, str | bool) else None
    return prefix + (checked_name(name) if number is None else str(number))


def given_twice(name: str) -> EventError:
    return EventError(f"{name!r} is given twice in one event")
