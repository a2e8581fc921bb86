"""Several metrics of a run as arrays, in one pass over its journal."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.journal.layouts import source_of
from busylog.journal.records import by_layout, partials_apart
from busylog.reading.run import RunReader, has_guests


class Curve(NamedTuple):
    steps: NDArray[Any]
    times: NDArray[Any]
    values: NDArray[Any]


Curves = dict[tuple[str, str], Curve]
"""By name and axis."""


def curves_of(
    run: RunReader, wanted: Collection[tuple[str, str]], with_times: bool
) -> dict[str | None, Curves]:
    """Gives the curves by guest, in the order logged. Their times mean nothing without `with_times`."""
    parts, position, is_shared = defaultdict(list), 0, has_guests(run)
    for records in map(partials_apart, run._batches()):
        for guest in dict.fromkeys(each.guest for each in records) if is_shared else [None]:
            own = [each if each.guest == guest else None for each in records] if is_shared else records
            for key, part in _parts_of(own, position, wanted, with_times):
                parts[guest, key].append(part)
        position += len(records)
    found: dict[str | None, Curves] = {None: {}}
    for (guest, key), each in parts.items():
        joined = np.concatenate(each, axis=1)
        found.setdefault(guest, {})[key] = Curve(*joined[1:, joined[0].argsort(kind="stable")])
    return found


def _parts_of(
    records: list[Any], position: int, wanted: Collection[tuple[str, str]], with_times: bool
) -> Iterator[tuple[tuple[str, str], list[NDArray[Any]]]]:
    """Gives pieces of curves. Each is an array of positions, followed by those of a `Curve`."""
    for layout, places in by_layout(records).items():
        if keys := {(name, axis) for name, axis in wanted if axis == layout.axis and name in layout.names}:
            rows = records if len(places) == len(records) else [records[at] for at in places]
            order = position + (np.arange(len(rows)) if rows is records else np.array(places))
            steps = np.array([row.step for row in rows], float)
            times = np.array([row.time for row in rows]) if with_times else steps
            values = layout.floats(b"".join([row.data for row in rows]))
            if source_of(layout.counter) and layout.axis in layout.names:  # It may have fractions.
                steps = values[:, layout.names.index(layout.axis)].astype(float)
            for key in keys:
                yield key, [order, steps, times, values[:, layout.names.index(key[0])].copy()]
