"""Totals up on the host what `folds.py` measured in one step. That file explains rows, tape and clock."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rows(NamedTuple):
    """One step's totals, for outputs or for their gradients. Each field has a number for every module."""

    size: NDArray[Any]
    total: NDArray[Any]
    squares: NDArray[Any]
    peak: NDArray[Any]
    """The largest absolute value, which is finite only if every element was."""
    turn: NDArray[Any]
    """When the module was last called: 1 for the step's first call of any module, and 0 for never.

    The count stops at the first value that is not finite, so the module that gave it has the highest turn.
    """


ROW = Rows._fields


class Taped(NamedTuple):
    """What the host needs to know to read the tape's numbers."""

    entries: list[tuple[int, int]]
    """For each call, in order: the module's index, and how many elements its tensor had."""
    places: list[int]
    """The numbers are copied out of order. For each of them, this is its index on the tape."""


def folded(numbers: NDArray[Any], taped: Taped) -> Rows:
    """Adds the calls on the tape to the rows' totals. `numbers` holds the rows and then the tape."""
    in_rows, on_tape = np.split(numbers, [len(numbers) - len(taped.places)])
    rows = Rows(*in_rows.reshape(-1, len(ROW)).T.copy())
    if not taped.entries:
        return rows
    modules, sizes = np.array(taped.entries).T
    totals, norms, lows, highs, clocks = on_tape[np.argsort(taped.places)].reshape(len(modules), -1).T
    peaks = np.maximum(-lows, highs)
    np.add.at(rows.size, modules, sizes)
    np.add.at(rows.total, modules, totals)
    np.add.at(rows.squares, modules, norms**2)
    np.maximum.at(rows.peak, modules, peaks)
    # Number all calls in one sequence. So far a row's turn counts only folded calls, and each taped call
    # has the number of folded calls before it, in `clocks`. Add to both the taped calls up to that point.
    rows.turn[:] += np.searchsorted(clocks, rows.turn)
    turns = clocks + np.arange(1, len(clocks) + 1)
    # Stop the count at the first taped call that was not finite. A turn is NaN if a folded one came first.
    last = np.min(turns, where=~np.isfinite(peaks) & ~np.isnan(turns), initial=np.inf)
    rows.turn[rows.turn > last] = 0
    np.maximum.at(rows.turn, modules, np.where(turns <= last, turns, 0))
    return rows
