"""Several metrics of a run as arrays, in one pass over its journal."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.journal.records import by_layout
from busylog.reading.run import RunReader


class Curve(NamedTuple):
    steps: NDArray[Any]
    times: NDArray[Any]
    values: NDArray[Any]


def curves_of(
    run: RunReader, wanted: Collection[tuple[str, str]], with_times: bool
) -> dict[tuple[str, str], Curve]:
    """By name and axis, each in the order that it was logged. Without `with_times`, those mean nothing."""
    parts = defaultdict(list)
    position = 0
    for records in run._batches():
        for layout, places in by_layout(records).items():
            keys = [(name, axis) for name, axis in wanted if axis == layout.axis and name in layout.names]
            if not keys:
                continue
            rows: list[Any] = records if len(places) == len(records) else [records[at] for at in places]
            order = np.arange(len(rows)) if rows is records else np.array(places)
            steps = np.array([row.step for row in rows], float)
            times = np.array([row.time for row in rows]) if with_times else steps
            values = layout.floats(b"".join([row.data for row in rows]))
            for key in keys:
                parts[key].append(
                    [position + order, steps, times, values[:, layout.names.index(key[0])].copy()]
                )
        position += len(records)
    joined = {key: np.concatenate(each, axis=1) for key, each in parts.items()}
    return {key: Curve(*each[1:, each[0].argsort(kind="stable")]) for key, each in joined.items()}
