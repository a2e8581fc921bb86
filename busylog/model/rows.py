"""Totals up on the host what `folds.py` measured in one step. That file explains rows, tape and clock."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rows(NamedTuple):
    """One step's totals in one direction. Each field has all modules' outputs, and then all their inputs."""

    size: NDArray[Any]
    total: NDArray[Any]
    squares: NDArray[Any]
    peak: NDArray[Any]
    """The largest absolute value, or the largest norm if only that was taken."""
    turn: NDArray[Any]
    """If the peak is not finite, when it went bad: 1 for the step's first measurement of all."""


ROW = Rows._fields
NOWHERE = -1
Entry = tuple[int, int, int, int, int, int]
"""A call's row and its size, where the tape has its norm, its sum and range and the clock, and its moment.

Moments put the calls of both directions in one order.
"""


class Taped(NamedTuple):
    """What the host needs to know to read the numbers."""

    entries: list[Entry]
    places: list[int]
    """The tape's numbers are copied out of order. For each of them, this is its index on the tape."""
    rows: int
    """How many rows come before the tape."""

    @property
    def length(self) -> int:
        return self.rows * len(ROW) + len(self.places)


def folded(numbers: NDArray[Any], taped: Taped, count: int) -> Rows:
    """Adds the calls on the tape to the totals of `count` rows."""
    table = np.zeros((count, len(ROW)))
    table[: taped.rows] = numbers[: taped.rows * len(ROW)].reshape(-1, len(ROW))
    rows = Rows(*table.T)
    if not taped.entries:
        return rows
    tape = np.zeros(len(taped.places) + 3)  # What is nowhere reads as 0.
    tape[taped.places] = numbers[taped.rows * len(ROW) :]
    indices, sizes, norm_at, rest_at, clock_at, _ = np.array(taped.entries).T
    norms, clocks = tape[norm_at], tape[clock_at]
    peaks = np.where(rest_at == NOWHERE, norms, np.maximum(-tape[rest_at + 1], tape[rest_at + 2]))
    # Number all calls in one sequence. So far a row's turn counts only folded calls, and each taped call
    # has the number of folded calls before it, in `clocks`. Add to both the taped calls up to that point.
    turns = clocks + np.arange(1, len(clocks) + 1)
    rows.turn[:] = np.where(np.isfinite(rows.peak), np.inf, rows.turn + np.searchsorted(clocks, rows.turn))
    np.minimum.at(rows.turn, indices, np.where(np.isfinite(peaks), np.inf, turns))
    np.add.at(rows.size, indices, sizes)
    np.add.at(rows.total, indices, tape[rest_at])
    np.add.at(rows.squares, indices, norms**2)
    np.maximum.at(rows.peak, indices, peaks)
    return rows
