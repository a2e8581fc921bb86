"""Decides which rows a summary takes whole, and which it takes name by name.

After a rewind a summary reads some rows again, and each must go where it went before. So every decision is
kept with the position from which it holds.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from busylog.journal.layouts import Layout, declared, layout_of
from busylog.journal.records import Row

_MOST_VARIANTS, _MOST_NAMES_IN_VARIANTS = 32, 5000
Group = tuple[list[int], list[Row]]
"""Rows of one layout, after their positions."""
_ByName = dict[tuple[str, str, str], list[tuple[int, Row]]]
"""By axis, name and type, the rows with their positions."""


class Grouping(msgspec.Struct):
    whole_from: dict[bytes, int] = {}
    """By a layout's declaration, the position from which its rows are taken whole."""
    variants: list[int] = []
    """The same positions, for those layouts that brought few new names. Only so many are allowed."""
    decided_until: int = 0

    def groups(
        self, first: int, records: list[Any], places: dict[Layout, Sequence[int]], known: Iterable[bytes]
    ) -> dict[Layout, Group]:
        """`known` has the declarations of all layouts that the summary holds."""
        self._decide(first, places, known)
        self.decided_until = max(self.decided_until, first + len(records))
        groups: dict[Layout, Group] = {}
        by_name: _ByName = defaultdict(list)
        for layout, found in places.items():
            positions, rows = [first + at for at in found], [records[at] for at in found]
            whole_from = 0 if len(layout.names) == 1 else self.whole_from.get(layout.declaration, 2**65)
            cut = bisect_left(positions, whole_from)
            for position, row in zip(positions[:cut], rows, strict=False):
                _add_by_name(by_name, position, row)
            if cut < len(rows):
                groups[layout] = (positions[cut:], rows[cut:])
        for (axis, name, letter), pairs in by_name.items():
            single = layout_of(axis, (name,), letter)
            pairs += zip(*groups.get(single, ()), strict=True)
            pairs.sort(key=itemgetter(0))
            groups[single] = ([position for position, _ in pairs], [row for _, row in pairs])
        return groups

    def _decide(self, first: int, places: dict[Layout, Sequence[int]], known: Iterable[bytes]) -> None:
        names: set[tuple[str, str]] | None = None
        for layout, found in places.items():
            if layout.declaration in self.whole_from or first + found[-1] < self.decided_until:
                continue
            if names is None:
                names = {(each.axis, name) for each in map(declared, known) for name in each.names}
            before = len(names)
            names.update((layout.axis, name) for name in layout.names)
            position = max(first + found[0], self.decided_until)
            if 2 * (len(names) - before) < len(layout.names):
                if len(self.variants) >= min(
                    _MOST_VARIANTS, 1 + _MOST_NAMES_IN_VARIANTS // len(layout.names)
                ):
                    continue
                self.variants.append(position)
            self.whole_from[layout.declaration] = position

    def forget_from(self, position: int) -> None:
        self.whole_from = {each: at for each, at in self.whole_from.items() if at < position}
        self.variants = [at for at in self.variants if at < position]
        self.decided_until = min(self.decided_until, position)


def _add_by_name(by_name: _ByName, position: int, row: Row) -> None:
    """Each value becomes a row of its own, of which a summary reads only the step, the data and `detail`."""
    layout, stop = row.layout, 0
    for name, letter in zip(layout.names, layout.types, strict=True):
        start, stop = stop, stop + (4 if letter == "f" else 8)
        narrow = Row(0, layout, row.step, row.data[start:stop])
        narrow.detail = row.detail
        by_name[layout.axis, name, letter].append((position, narrow))
