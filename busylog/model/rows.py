"""The host's side of `folds`: each module's sums over one step, in one direction."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rows(NamedTuple):
    """Each field has a number for every module."""

    size: NDArray[Any]
    total: NDArray[Any]
    squares: NDArray[Any]
    peak: NDArray[Any]
    """The largest absolute value, which is finite only if every element was."""
    turn: NDArray[Any]
    """The place of the module's last call among all calls, from 1. Calls after a bad one don't count."""


ROW = Rows._fields


class Taped(NamedTuple):
    entries: list[tuple[int, int]]
    """In the order of execution: the module's index, and how many elements there were."""
    places: list[int]
    """Where on the tape each number that was copied belongs."""


def folded(numbers: NDArray[Any], taped: Taped) -> Rows:
    """Folds the tape into the rows. `numbers` holds the rows and then the tape."""
    in_rows, on_tape = np.split(numbers, [len(numbers) - len(taped.places)])
    rows = Rows(*in_rows.reshape(-1, len(ROW)).T.copy())
    if not taped.entries:
        return rows
    modules, sizes = np.array(taped.entries).T
    totals, norms, lows, highs, clocks = on_tape[np.argsort(taped.places)].reshape(len(modules), -1).T
    for column, values in ((rows.size, sizes), (rows.total, totals), (rows.squares, norms**2)):
        np.add.at(column, modules, values)
    np.maximum.at(rows.peak, modules, peaks := np.maximum(-lows, highs))
    # The clock counted only the rows' calls, and says where among those each of the tape's came.
    rows.turn[:] += np.searchsorted(clocks, rows.turn)
    turns = clocks + np.arange(1, len(clocks) + 1)
    last = np.min(turns, where=~np.isfinite(peaks) & ~np.isnan(turns), initial=np.inf)
    rows.turn[rows.turn > last] = 0
    np.maximum.at(rows.turn, modules, np.where(turns <= last, turns, 0))
    return rows
