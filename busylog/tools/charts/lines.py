"""Turns curves into lines: smoothed, averaged and thinned, with no spike or NaN lost on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_MOST_BUCKETS = 5000


@dataclass
class Line:
    label: str
    number: int
    """Picks the line's colour, so that a run has the same colour in every chart."""
    x: Array
    y: Array
    """A NaN breaks the line."""
    bad_x: Array
    """Where a value was not finite."""
    deviation: Array | None = None

    def band(self) -> list[Array]:
        """The lower and the upper edge, if it has a deviation."""
        return [] if self.deviation is None else [self.y - self.deviation, self.y + self.deviation]


@dataclass
class Chart:
    title: str
    x_label: str
    is_log: bool
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_whole_x: bool = False


def smoothed(values: Array, count: int) -> Array:
    """A centred moving mean over `count` points, which skips NaN and infinity and leaves them in place."""
    is_finite, count = np.isfinite(values), min(count, 2 * len(values))
    sums, counts = (_window_sums(each, count) for each in (np.where(is_finite, values / count, 0), is_finite))
    return np.where(is_finite, sums / np.maximum(counts, 1) * count, values)


def _window_sums(values: Array, count: int) -> Array:
    """Sums each window from two partial blocks, as a running sum would be noise after a huge spike."""
    size = len(values)
    blocks = np.zeros((size // count + 2, count))
    blocks.reshape(-1)[count // 2 :][:size] = values
    ends, starts = blocks[:, ::-1].cumsum(1)[:, ::-1], np.zeros_like(blocks)
    starts[:, 1:] = blocks[:, :-1].cumsum(1)
    sums: Array = (ends[:-1] + starts[1:]).reshape(-1)[:size]
    return sums


def mean_of(lines: Sequence[Line], label: str, number: int) -> Line:
    """The lines' mean and deviation at every x. Each line counts from its first finite value to its last."""
    grid = np.unique(np.concatenate([line.x[np.isfinite(line.y)] for line in lines]))
    count, mean, squares = np.zeros((3, len(grid)))
    for line in lines:
        x, y = line.x[is_finite := np.isfinite(line.y)], line.y[is_finite]
        x, places, repeats = np.unique(x, return_inverse=True, return_counts=True)
        if len(x):
            has = (x[0] <= grid) & (grid <= x[-1])
            values = np.interp(grid[has], x, np.bincount(places, y / repeats[places]))
            count[has] += 1
            mean[has] += (change := values - mean[has]) / count[has]
            squares[has] += change * (values - mean[has])
    deviation = np.sqrt(squares / np.maximum(count - 1, 1))
    return Line(label, number, grid, mean, np.concatenate([line.bad_x for line in lines]), deviation)


def thinned(line: Line, low: float, high: float, columns: int) -> Line:
    """Where consecutive points fall in one column, keeps only the first, the last, the extremes and a NaN."""
    scale = columns / (high - low) if high > low else 0
    bad_x = line.bad_x[np.unique(((line.bad_x - low) * scale).round(), return_index=True)[1]]
    size, y = len(line.x), line.y
    if size <= 4 * columns:
        return Line(line.label, line.number, line.x, y, bad_x, line.deviation)
    starts = np.flatnonzero(np.diff(((line.x - low) * scale).round(), prepend=np.inf))
    starts = starts[:: len(starts) // _MOST_BUCKETS + 1]  # Another metric as x may jump about.
    lengths = np.diff(starts, append=size)
    kept = [starts, starts + lengths - 1]
    wanted = [y == pick.reduceat(y, starts).repeat(lengths) for pick in (np.fmin, np.fmax)]
    for is_wanted in (*wanted, np.isnan(y)):
        kept.append(np.minimum.reduceat(np.where(is_wanted, np.arange(size), size - 1), starts))
    at = np.unique(np.concatenate(kept))
    deviation = None if line.deviation is None else line.deviation[at]
    return Line(line.label, line.number, line.x[at], y[at], bad_x, deviation)


def x_range(chart: Chart) -> tuple[float, float]:
    every = [each for line in chart.lines for each in (line.x, line.bad_x) if len(each)]
    return float(min(map(np.min, every), default=0)), float(max(map(np.max, every), default=0))
