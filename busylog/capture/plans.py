"""A loop logs the same sorts of value under the same names at every step, so that is worked out once.

A plan says how to take each value of a mapping, which of them share a launch, and where each lands in the
row. `readings.py` follows it, and checks as it goes that the plan still fits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from busylog._base.memo import Memo, bytes_for
from busylog.capture.checks import checked_prefix
from busylog.capture.names import EVENT_BYTES, full_name, given_twice
from busylog.capture.scalars import LETTERS, as_dict, check_depth, is_ready, made_ready
from busylog.devices.finding import device_for, is_tensor
from busylog.journal.layouts import Layout, layout_of

if TYPE_CHECKING:
    from busylog.devices.slots import Pool

_NUMBER_BYTES = 32  # An estimate of Python's memory for each, for the queue's budget.

Move = tuple[Any, type, Any]
"""A key, the type of its value, and how to take that: None as it is, or else one of the classes below."""


class OnHost(Struct, frozen=True):
    """A tensor of no dimensions on the CPU, which holds this type of number."""

    number: type


class OnDevice(Struct, frozen=True):
    """A tensor of no dimensions on a device. It shares a launch with all that are alike."""

    dtype: Any
    device: Any


class Branch(Struct, frozen=True):
    """A nested mapping."""

    moves: tuple[Move, ...]


class Conversion(Struct, frozen=True):
    """A value that has to be `made_ready`. It stands for the type in its move too, so that never matches."""

    name: str
    kind: type
    how: OnDevice | None


class _Survey:
    """Checks every name and value of a mapping, and notes how to take each."""

    def __init__(self, given: dict[Any, Any], prefix: object, takes_vectors: bool) -> None:
        self.names: list[str] = []
        self.letters: list[str] = []
        """The `struct` letter for each name, or "" where the value is None or an array."""
        self.arrays: list[int] = []
        self.launches: dict[OnDevice, list[int]] = {}
        """The indices of each launch's names."""
        self._takes_vectors = takes_vectors
        self.moves = self._moves(given, checked_prefix(prefix), 0)

    def _moves(self, given: dict[Any, Any], prefix: str, depth: int) -> tuple[Move, ...]:
        check_depth(prefix, depth)
        moves: list[Move] = []
        for key, value in given.items():
            name, kind = full_name(prefix, key), type(value)
            if kind in LETTERS or is_ready(name, value):
                moves.append((key, kind, self._add(name, value)))
            elif isinstance(value, Mapping):
                moves.append((key, kind, Branch(self._moves(as_dict(value), name + "/", depth + 1))))
            else:
                value = made_ready(name, value, self._takes_vectors)
                moves.append((key, Conversion, Conversion(name, type(value), self._add(name, value))))
        return tuple(moves)

    def _add(self, name: str, value: Any) -> Any:
        index = len(self.names)
        self.names.append(name)
        if type(value) in LETTERS:
            self.letters.append(LETTERS[type(value)])
            return None
        if not is_tensor(value):
            self.letters.append("")
            self.arrays.append(index)
            return None
        self.letters.append("d" if value.dtype.is_floating_point else "q")
        if value.is_cpu:
            return OnHost(type(value.tolist()))
        self.launches.setdefault(how := OnDevice(value.dtype, value.device), []).append(index)
        return how


class Plan:
    """All that follows from the names and the sorts of a mapping's values."""

    __slots__ = (
        "_letters",
        "arrays",
        "axis",
        "has_copies",
        "has_gaps",
        "launches",
        "layout",
        "moves",
        "names",
        "plain_values_of",
        "size",
        "types",
    )

    def __init__(self, survey: _Survey, axis: str) -> None:
        self.axis = axis
        self.moves = survey.moves
        self.names = tuple(survey.names)
        self.arrays = survey.arrays
        self._letters, self.has_gaps = survey.letters, not all(survey.letters)
        self.layout: Layout | None = None
        """That of the values that are not None. Only rows need it, so the first row makes it."""
        if len(set(self.names)) < len(self.names):
            self._refuse_repeats()
        self.launches: list[tuple[Pool, list[int]]] = [
            (device_for(alike.device).pool_for(alike.dtype, len(indices)), indices)  # type: ignore[union-attr]
            for alike, indices in survey.launches.items()
        ]
        """Where each launch takes its slot from, and the indices of its values' names."""
        self.has_copies = bool(self.launches or self.arrays)
        self.size = EVENT_BYTES + _NUMBER_BYTES * len(self.names)
        self.size += sum([pool.slot_bytes for pool, _ in self.launches])
        keys, self.types = [move[0] for move in self.moves], [move[1] for move in self.moves]
        is_plain = len(keys) > 1 and LETTERS.keys() >= set(self.types)
        self.plain_values_of: Callable[[Any], tuple[Any, ...]] | None = (
            itemgetter(*keys) if is_plain else None
        )
        """If every value is taken as it is, this makes all the moves in one call into C."""

    def _refuse_repeats(self) -> None:
        given = (
            name for index, name in enumerate(self.names) if self._letters[index] or index in self.arrays
        )
        for name, count in Counter(given).items():
            if count > 1:
                raise given_twice(name)

    def make_layout(self) -> Layout | None:
        """None if every value is None."""
        if types := "".join(self._letters):
            names = tuple([name for name, letter in zip(self.names, self._letters, strict=True) if letter])
            self.layout = layout_of(self.axis, names, types)
        return self.layout


class Plans:
    """The plans that one producer has made. Any thread may replace one, and a lost one is made again."""

    __slots__ = ("_all", "last")

    def __init__(self) -> None:
        self._all: Memo[tuple[Any, ...], Plan] = Memo()
        self.last: dict[tuple[Any, ...], Plan] = {}
        """By a mapping's first key, length, prefix and axis: the plan that fitted last time."""

    def find(self, given: dict[Any, Any], prefix: object, axis: str, takes_vectors: bool) -> tuple[Plan, int]:
        """Returns the plan that fits, and the bytes that it takes if it is new."""
        survey, size = _Survey(given, prefix, takes_vectors), 0
        if (plan := self._all.get(key := (prefix, axis, survey.moves))) is None:
            plan, size = Plan(survey, axis), 2 * bytes_for(survey.names)
            self._all.keep(key, plan, plan.names * 2)  # The moves take as much room as the names.
        if len(self.last) > len(self._all):  # The memo has emptied itself.
            self.last.clear()
        self.last[next(iter(given), None), len(given), prefix, axis] = plan
        return plan, size
