"""Each metric's count, extremes, last value and rough course, in a size that doesn't grow with the run.

The rows of each layout are summed up in a few dozen chunks, whose neighbours merge as the run grows. A rewind
drops the chunks that it touches, and only their rows are read again.

Names that come in ever new subsets would make a layout for each row. Such rows are summed up name by name.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from busylog.journal.grouping import Grouping
from busylog.journal.history import kept_in_place
from busylog.journal.layouts import Layout, declared
from busylog.journal.outline import Outline
from busylog.journal.reader import OnDamage
from busylog.journal.records import by_layout, partials_apart

MOST_NAMES = 20_000
_MOST_CHUNKS = 48
_WORTH_A_CALL = 2000
_NO_STEP = 2**64 - 1
Part = tuple[int, int, float, float, float]
"""Describes consecutive values by their first position, count, sum, lowest and highest."""


class _Chunk(msgspec.Struct, array_like=True, gc=False):
    """Sums up one layout's rows from position `first` to `last`. Values are packed as in those rows."""

    first: int
    last: int
    count: int
    step: int
    newest: bytes
    lowest: bytes
    highest: bytes
    sums: bytes
    """Each name's sum, as float64."""
    steps: bytes
    """Three uint64 arrays: each name's first step with its lowest, its highest and a non-finite value."""


@dataclass(slots=True)
class Series:
    """One name on one axis. Its extremes leave out NaN, unless it has nothing else."""

    count: int = 0
    step: int = 0
    last: float = math.nan
    min: float = math.nan
    max: float = math.nan
    min_step: int | None = None
    max_step: int | None = None
    bad_step: int | None = None
    """The first step with a NaN or an infinity."""
    parts: list[Part] = field(default_factory=list)
    position: int = -1
    detail: bool = False

    def course(self, most: int) -> list[Part]:
        """Merges the parts into at most `most`, in order and of about equal size."""
        parts = sorted(self.parts)
        starts = accumulate((part[1] for part in parts), initial=0)
        groups = (
            zip(*group, strict=True)
            for _, group in groupby(parts, lambda _: next(starts) * most // self.count)
        )
        return [
            (at[0], sum(counts), sum(sums), min(lows), max(highs)) for at, counts, sums, lows, highs in groups
        ]


AllSeries = dict[tuple[str, str], Series]
"""Series by name and axis, in the order that they first appeared."""


class Summary(msgspec.Struct):
    end: int = 0
    chunks: dict[bytes, list[_Chunk]] = {}
    """Each layout's chunks, by the layout's declaration."""
    names: int = 0
    """The number of names in all layouts, plus ten for each layout."""
    rewinds: int = 0
    """How many of the journal's rewinds have been applied."""
    detailed: set[bytes] = set()
    """The declarations of a model watcher's rows."""
    grouping: Grouping = msgspec.field(default_factory=Grouping)

    @property
    def is_too_wide(self) -> bool:
        """Whether there are too many names. Such a summary takes no more rows, and must not be used."""
        return self.names > MOST_NAMES

    def add(self, first: int, records: list[Any], places: dict[Layout, Sequence[int]]) -> None:
        if (renamed := partials_apart(records)) is not records:
            records, places = renamed, by_layout(renamed)
        for layout, (positions, rows) in self.grouping.groups(first, records, places, self.chunks).items():
            self.names += 0 if layout.declaration in self.chunks else len(layout.names) + 10
            if self.is_too_wide:
                return
            if rows[0].detail:
                self.detailed.add(layout.declaration)
            chunks = self.chunks.get(layout.declaration, [])
            self.chunks[layout.declaration] = _added(chunks, layout, positions, rows)
        self.end = max(self.end, first + len(records))

    def catch_up(self, path: Path, outline: Outline, on_damage: OnDamage) -> None:
        """Applies the rewinds since the last call, and reads what it then lacks."""
        changed = list(outline.unchanged_before.values())[self.rewinds :]
        start = self._drop_from(min(changed)) if changed and not self.is_too_wide else self.end
        for first, records in kept_in_place(path, outline, start, on_damage=on_damage):
            if self.is_too_wide:
                return
            self.add(first, records, by_layout(records))
        self.end, self.rewinds = outline.end, len(outline.unchanged_before)

    def _drop_from(self, position: int) -> int:
        """Drops the chunks that reach `position`, and returns the position from which to read again."""
        start = min(position, self.end)
        self.grouping.forget_from(position)
        for declaration, chunks in list(self.chunks.items()):
            while chunks and chunks[-1].last >= position:
                start = min(start, chunks.pop().first)
            if not chunks:
                del self.chunks[declaration]
                self.names -= len(declared(declaration).names) + 10
        return start

    def series(self, with_detail: bool, with_course: bool) -> AllSeries:
        found: AllSeries = {}
        for declaration, chunks in sorted(self.chunks.items(), key=lambda item: item[1][0].first):
            if with_detail or declaration not in self.detailed:
                layout = declared(declaration)
                _spread(
                    layout,
                    chunks if with_course else _merged(layout, chunks, [0]),
                    found,
                    declaration in self.detailed,
                )
        return found


def add_rows(found: AllSeries, first: int, records: list[Any], with_detail: bool) -> None:
    """Adds rows that no summary holds to `found`. This is slower, but memory grows only with the names."""
    records = partials_apart(records)
    for layout, places in by_layout(records).items():
        if with_detail or not records[places[0]].detail:
            chunks = _added([], layout, [first + at for at in places], [records[at] for at in places])
            _spread(layout, chunks, found, records[places[0]].detail)


def _spread(layout: Layout, chunks: list[_Chunk], found: AllSeries, detail: bool) -> None:
    (whole,) = _merged(layout, chunks, [0])
    firsts, counts = [chunk.first for chunk in chunks], [chunk.count for chunk in chunks]
    lowest, highest = _extremes(chunks)
    of_parts = (each.T.tolist() for each in (_sums(chunks), layout.floats(lowest), layout.floats(highest)))
    of_whole = map(layout.unpack, (whole.newest, whole.lowest, whole.highest))
    steps = [[None if step == _NO_STEP else step for step in each] for each in _steps([whole])[0].tolist()]
    columns = zip(layout.names, *of_whole, *steps, *of_parts, strict=True)
    for name, last, low, high, low_step, high_step, bad_step, *parts in columns:
        series = found.get((name, layout.axis)) or found.setdefault((name, layout.axis), Series(detail=True))
        series.count, series.detail = series.count + whole.count, series.detail and detail
        if whole.last > series.position:
            series.position, series.step, series.last = whole.last, whole.step, last
        # A step is None where its value is NaN.
        if low_step is not None and (
            series.min_step is None or (low, low_step) < (series.min, series.min_step)
        ):
            series.min, series.min_step = low, low_step
        if high_step is not None and (
            series.max_step is None or (high, series.max_step) > (series.max, high_step)
        ):
            series.max, series.max_step = high, high_step
        if bad_step is not None and (series.bad_step is None or bad_step < series.bad_step):
            series.bad_step = bad_step
        series.parts += zip(firsts, counts, *parts, strict=True)
        if len(series.parts) > 8 * _MOST_CHUNKS:
            series.parts = series.course(2 * _MOST_CHUNKS)


def _added(chunks: list[_Chunk], layout: Layout, positions: list[int], rows: list[Any]) -> list[_Chunk]:
    # After a rewind, some rows are read again that a chunk already holds.
    again = bisect_right(positions, chunks[-1].last) if chunks else 0
    positions, rows, count = positions[again:], rows[again:], sum(chunk.count for chunk in chunks)
    if not rows:
        return chunks
    width = 1 << ((count + len(rows) - 1) // _MOST_CHUNKS).bit_length()
    starts, data = [0, *range(width - count % width, len(rows), width)], b"".join([row.data for row in rows])
    floats, steps = layout.floats(data), np.array([row.step for row in rows], np.uint64)[:, None]
    bad_steps = np.where(np.isfinite(floats), np.uint64(_NO_STEP), steps)
    figures = _figures(layout, starts, (data, data), floats, np.broadcast_arrays(steps, steps, bad_steps))
    for (start, stop), each in zip(pairwise([*starts, len(rows)]), figures, strict=True):
        last = rows[stop - 1]
        chunks.append(
            _Chunk(positions[start], positions[stop - 1], stop - start, last.step, last.data, *each)
        )
    places = [before // width for before in accumulate((chunk.count for chunk in chunks[:-1]), initial=0)]
    kept = next((at for at, (one, other) in enumerate(pairwise(places)) if one == other), len(chunks))
    starts = [at - kept for at in range(kept, len(chunks)) if at == kept or places[at] != places[at - 1]]
    return chunks[:kept] + _merged(layout, chunks[kept:], starts)


def _merged(layout: Layout, chunks: list[_Chunk], starts: list[int]) -> list[_Chunk]:
    """Merges the chunks into one for each index in `starts`, which is where its group begins."""
    if len(starts) == len(chunks):
        return chunks
    figures = _figures(layout, starts, _extremes(chunks), _sums(chunks), _steps(chunks).swapaxes(0, 1))
    groups = [chunks[start:stop] for start, stop in pairwise([*starts, len(chunks)])]
    return [
        _Chunk(
            some[0].first, some[-1].last, sum(c.count for c in some), some[-1].step, some[-1].newest, *each
        )
        for some, each in zip(groups, figures, strict=True)
    ]


def _sums(chunks: list[_Chunk]) -> Any:
    return np.frombuffer(b"".join([chunk.sums for chunk in chunks]), "<f8").reshape(len(chunks), -1)


def _extremes(chunks: list[_Chunk]) -> tuple[bytes, bytes]:
    return b"".join([each.lowest for each in chunks]), b"".join([each.highest for each in chunks])


def _steps(chunks: list[_Chunk]) -> Any:
    return np.frombuffer(b"".join([chunk.steps for chunk in chunks]), "<u8").reshape(len(chunks), 3, -1)


def _figures(
    layout: Layout, starts: list[int], extremes: tuple[bytes, bytes], terms: Any, steps: Any
) -> Iterator[tuple[bytes, ...]]:
    """Returns a chunk's last four fields for each group in `starts`. Extremes keep their exact types."""
    lengths, packed = np.diff([*starts, len(terms)]), []
    first_steps = np.empty((len(starts), 3, len(layout.names)), "<u8")
    with np.errstate(all="ignore"):
        for side, (pick, data) in enumerate(zip((np.fmin, np.fmax), extremes, strict=True)):
            picked, is_picked = [], np.empty(terms.shape, bool)
            for columns, values in layout.by_type(data):
                picked.append(_reduced(pick, values, starts))
                is_picked[:, slice(None) if type(columns) is range else columns] = values == picked[
                    -1
                ].repeat(lengths, 0)
            packed.append(layout.split(picked))
            first_steps[:, side] = _reduced(
                np.minimum, np.where(is_picked, steps[side], np.uint64(_NO_STEP)), starts
            )
        first_steps[:, 2] = _reduced(np.minimum, steps[2], starts)
        arrays = (_reduced(np.add, terms, starts, "<f8"), first_steps)
    return zip(*packed, *(map(np.ndarray.tobytes, each) for each in arrays), strict=True)


def _reduced(how: np.ufunc, matrix: Any, starts: list[int], dtype: str | None = None) -> Any:
    if matrix.size < _WORTH_A_CALL * len(starts):  # `reduceat` is one call, but a slow one.
        return how.reduceat(matrix, starts, dtype=dtype)
    parts = (matrix[start:stop] for start, stop in pairwise([*starts, len(matrix)]))
    # NumPy is slow along a short last dimension.
    return np.array(
        [how.reduce(part.T.copy() if len(part) > part.shape[1] else part.T, 1, dtype) for part in parts]
    )
