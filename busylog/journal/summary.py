"""Each metric's count, extremes, last value and rough course, in a size that doesn't grow with the run.

The rows of each layout are summed up in a few dozen chunks, whose neighbours merge as the run grows. A rewind
drops the chunks that it touches, and only their rows are read again.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from busylog.journal.history import kept_in_place
from busylog.journal.layouts import Layout, declared
from busylog.journal.outline import Outline
from busylog.journal.reader import OnDamage
from busylog.journal.records import Row, by_layout

MOST_NAMES = 20_000
_MOST_CHUNKS = 48


class _Chunk(msgspec.Struct, array_like=True, gc=False):
    """Rows of one layout in a row, at the positions `first` to `last`. Its bytes are packed as theirs are."""

    first: int
    last: int
    count: int
    step: int
    newest: bytes
    lowest: bytes
    highest: bytes
    sums: bytes
    """As float64."""


@dataclass(slots=True)
class Series:
    """One name on one axis. Its extremes leave out NaN, unless it has nothing else."""

    count: int = 0
    step: int = 0
    last: float = math.nan
    min: float = math.nan
    max: float = math.nan
    course: list[tuple[int, int, float]] = field(default_factory=list)
    """The position, the count and the sum of each part, in order."""
    position: int = -1


class Summary(msgspec.Struct):
    end: int = 0
    chunks: dict[bytes, list[_Chunk]] = {}
    """By their layout's declaration."""
    names: int = 0
    """Counted in each layout with ten more for the layout itself."""
    rewinds: int = 0
    """How many of the journal's it has applied."""

    @property
    def is_too_wide(self) -> bool:
        """Such a one is not stored, and is worked out only for a reader that asks."""
        return self.names > MOST_NAMES

    def add(self, first: int, records: list[Any], places: dict[Layout, Sequence[int]]) -> None:
        for layout, found in places.items():
            self.names += 0 if layout.declaration in self.chunks else len(layout.names) + 10
            self._add(layout, [first + at for at in found], [records[at] for at in found])
        self.end = max(self.end, first + len(records))

    def catch_up(self, path: Path, outline: Outline, on_damage: OnDamage, is_needed: bool) -> None:
        """Applies the rewinds since the last call, and reads what it then lacks."""
        changed = list(outline.unchanged_before.values())[self.rewinds :]
        start = self._drop_from(min(changed)) if changed else self.end
        for first, records in kept_in_place(path, outline, start, on_damage=on_damage):
            if self.is_too_wide and not is_needed:
                return
            self.add(first, records, by_layout(records))
        self.end, self.rewinds = outline.end, len(outline.unchanged_before)

    def _drop_from(self, position: int) -> int:
        """Returns where the rows that went begin."""
        start = min(position, self.end)
        for declaration, chunks in list(self.chunks.items()):
            while chunks and chunks[-1].last >= position:
                start = min(start, chunks.pop().first)
            if not chunks:
                del self.chunks[declaration]
                self.names -= len(declared(declaration).names) + 10
        return start

    def _add(self, layout: Layout, positions: list[int], rows: list[Any]) -> None:
        chunks = self.chunks.get(layout.declaration, [])
        at = bisect_right(positions, chunks[-1].last) if chunks else 0  # After a rewind, some come again.
        count = sum(chunk.count for chunk in chunks)
        width = 1 << ((count + len(rows) - at - 1) // _MOST_CHUNKS).bit_length()
        while at < len(rows):
            stop = min(at + width - count % width, len(rows))
            chunks.append(_chunk_of(layout, positions[at], positions[stop - 1], rows[at:stop]))
            count, at = count + stop - at, stop
        starts = accumulate((chunk.count for chunk in chunks), initial=0)
        groups = groupby(chunks, lambda _: next(starts) // width)
        self.chunks[layout.declaration] = [_merged(layout, list(group)) for _, group in groups]

    def series(self) -> dict[tuple[str, str], Series]:
        """By name and axis, in the order that they first came."""
        found: dict[tuple[str, str], Series] = defaultdict(Series)
        for declaration, chunks in sorted(self.chunks.items(), key=lambda item: item[1][0].first):
            whole = _merged(layout := declared(declaration), chunks)
            firsts, counts = [chunk.first for chunk in chunks], [chunk.count for chunk in chunks]
            columns = map(layout.unpack, (whole.newest, whole.lowest, whole.highest))
            for name, sums, last, low, high in zip(
                layout.names, _sums(chunks).T.tolist(), *columns, strict=True
            ):
                series = found[name, layout.axis]
                series.count += whole.count
                series.course += zip(firsts, counts, sums, strict=True)
                if whole.last > series.position:
                    series.position, series.step, series.last = whole.last, whole.step, last
                series.min = low if math.isnan(series.min) or low < series.min else series.min
                series.max = high if math.isnan(series.max) or high > series.max else series.max
        for series in found.values():
            series.course.sort()
        return dict(found)


def _chunk_of(layout: Layout, first: int, last: int, rows: Sequence[Row]) -> _Chunk:
    data = b"".join([row.data for row in rows])
    with np.errstate(all="ignore"):
        sums = _by_column(layout.floats(data)).sum(axis=1, dtype="<f8").tobytes()
    extremes = _extreme(layout, np.fmin, data), _extreme(layout, np.fmax, data)
    return _Chunk(first, last, len(rows), rows[-1].step, rows[-1].data, *extremes, sums)


def _merged(layout: Layout, chunks: list[_Chunk]) -> _Chunk:
    if len(chunks) == 1:
        return chunks[0]
    with np.errstate(all="ignore"):
        sums = _sums(chunks).sum(axis=0).tobytes()
    return msgspec.structs.replace(
        chunks[-1],
        first=chunks[0].first,
        count=sum(chunk.count for chunk in chunks),
        lowest=_extreme(layout, np.fmin, b"".join([chunk.lowest for chunk in chunks])),
        highest=_extreme(layout, np.fmax, b"".join([chunk.highest for chunk in chunks])),
        sums=sums,
    )


def _sums(chunks: list[_Chunk]) -> Any:
    return np.frombuffer(b"".join([chunk.sums for chunk in chunks]), "<f8").reshape(len(chunks), -1)


def _extreme(layout: Layout, pick: np.ufunc, data: bytes) -> bytes:
    """Of each column, in its own type, so that no integer is rounded."""
    if len(data) == layout.size:
        return data
    with np.errstate(invalid="ignore"):
        return layout.joined([pick.reduce(_by_column(values), axis=1) for _, values in layout.by_type(data)])


def _by_column(matrix: Any) -> Any:
    """NumPy is slow along a short last dimension."""
    return matrix.T.copy() if len(matrix) > matrix.shape[1] else matrix.T
