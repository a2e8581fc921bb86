"""One CSV file that gains rows and columns.

Below the header there are only numbers, so rows need no quoting and can be handled as lines.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from math import isfinite
from pathlib import Path
from types import SimpleNamespace

import msgspec

from busylog._base import files
from busylog._base.files import Extent
from busylog._base.memo import Memo
from busylog._base.text import spreadsheet_safe
from busylog.journal.layouts import Layout
from busylog.journal.records import Row
from busylog.subscribers.csv.order import in_order
from busylog.subscribers.labels import Labels

Cells = list[int | float | str]
"""A step, and then a number or an empty string for each column."""

_CELLS_AT_A_TIME = 50_000


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """How far a file has got."""

    columns: int = 0
    settled: Extent = Extent()
    """The size and checksum of the header and of all rows but the open one."""
    open_row: Cells = []
    """The last row, which the next event may belong in. It is written at a flush, and again if it grows."""
    highest_step: int = -1
    highest_own_step: int = -1
    """The highest in any row but a guest's."""
    lap_columns: frozenset[int] = frozenset()
    """The columns that the run's own rows have filled below that step. Only those can begin a lap."""
    is_in_order: bool = True


class Sheet(msgspec.Struct):
    """The description of one CSV file, which is stored with the cursor."""

    axis: str
    separator: str
    most_columns: int
    names: list[str] = []
    size: int = 0
    progress: Progress = Progress()


class _Places(msgspec.Struct):
    """The cells that a layout's values go to."""

    runs: list[tuple[slice, slice]]
    """Pairs of slices: some neighbouring cells, and the values that fill them."""
    bits: int
    """A mask with a bit set for each cell that the layout fills."""
    left_over: list[int]
    """The indices of the values that have no column."""


class CsvFile:
    def __init__(self, path: Path, sheet: Sheet) -> None:
        self.path, self.sheet = path, sheet
        self._cell_of = {name: index for index, name in enumerate(sheet.names, 1)}
        self._places: Memo[Layout, _Places] = Memo()

    def append(self, rows: Sequence[Row]) -> list[tuple[str, str, int, float]]:
        """Adds all of the rows, or none. Returns (name, axis, step, value) for values with no column."""
        layouts = dict.fromkeys([row.layout for row in rows])
        self._add_columns(layout for layout in layouts if layout not in self._places)
        places = {layout: self._places.get(layout) or self._place(layout) for layout in layouts}
        columns, settled, cells, highest, *_, is_in_order = msgspec.structs.astuple(self.sheet.progress)
        cells, blank = cells.copy(), [""] * columns
        filled = sum(1 << index for index, cell in enumerate(cells) if cell != "")
        lines: list[Cells] = []
        text, left_over = [], []
        for row in rows:
            place, values, step = places[row.layout], row.layout.unpack(row.data), row.step
            bits, others = place.bits, place.left_over
            if others:
                left_over += [(row.layout.names[at], row.axis, step, values[at]) for at in others]
            if bits and (not cells or cells[0] != step or filled & bits):
                if step > highest:
                    highest = step
                elif step < highest or not cells:  # A repeat in the open row has nothing to join.
                    is_in_order = False
                if cells:
                    lines.append(cells)
                if len(lines) * columns > _CELLS_AT_A_TIME:
                    text.append(_as_csv(lines))
                    lines = []
                cells, filled = [step, *blank], 0
            for target, source in place.runs:
                cells[target] = values[source]
            filled |= bits
        if data := b"".join([*text, _as_csv(lines)]):
            self._write(data)
        self.sheet.progress = Progress(
            columns, settled.plus(data), cells, highest, *self._own_steps(rows), is_in_order
        )
        return left_over

    def _own_steps(self, rows: Sequence[Row]) -> tuple[int, frozenset[int]]:
        """Returns `highest_own_step` and `lap_columns` as they are after these rows."""
        highest, behind = self.sheet.progress.highest_own_step, set()
        for row in rows:
            if row.guest is not None:
                continue
            if row.step < highest:
                behind.add(row.layout)
            else:
                highest = row.step
        cells = {self._cell_of[name] for layout in behind for name in layout.names if name in self._cell_of}
        return highest, self.sheet.progress.lap_columns | cells

    def write_open_row(self) -> None:
        line = _as_csv([cells] if (cells := self.sheet.progress.open_row) else [])
        if self.sheet.size != self.sheet.progress.settled.size + len(line):
            self._write(line)

    def _write(self, data: bytes) -> None:
        start = self.sheet.progress.settled.size
        try:
            files.append(self.path, start, [data])
        finally:
            self.sheet.size = files.size_of(self.path) or 0

    def _add_columns(self, layouts: Iterable[Layout]) -> None:
        sheet, progress = self.sheet, self.sheet.progress
        new = dict.fromkeys(name for layout in layouts for name in layout.names if name not in self._cell_of)
        if added := list(new)[: sheet.most_columns - len(sheet.names)]:
            ending = b"," * len(added) + b"\n"
            chunks = (chunk.replace(b"\n", ending) for chunk in self._chunks())
            self._rewrite(
                [*sheet.names, *added], chunks, progress.open_row and progress.open_row + [""] * len(added)
            )

    def _place(self, layout: Layout) -> _Places:
        cells = [(at, self._cell_of.get(name, 0)) for at, name in enumerate(layout.names)]
        runs = []
        # Values lie in neighbouring cells for as long as the distance from value to cell stays the same.
        for distance, group in groupby(cells, lambda pair: pair[1] - pair[0] if pair[1] else None):
            (first, cell), count = (pairs := list(group))[0], len(pairs)
            if distance is not None:
                runs.append((slice(cell, cell + count), slice(first, first + count)))
        bits = sum(1 << cell for _, cell in cells if cell)
        return self._places.keep(
            layout, _Places(runs, bits, [at for at, cell in cells if not cell]), layout.names
        )

    def copy_as_at(self, progress: Progress, path: Path) -> "CsvFile":
        """Copies this file, as it was at `progress`, to `path`. Raises `files.Changed` if it can't."""
        sheet = msgspec.structs.replace(
            self.sheet,
            names=self.sheet.names[: progress.columns],
            size=progress.settled.size,
            progress=progress,
        )
        ending = b"," * (len(self.sheet.names) - progress.columns) + b"\n"
        chunks = (chunk.replace(ending, b"\n") if len(ending) > 1 else chunk for chunk in self._chunks())
        with path.open("wb") as output:
            files.copy_checked(chain([_header(sheet, sheet.names)], chunks), output, progress.settled)
        return CsvFile(path, sheet)

    def put_in_order(self) -> None:
        """Sorts each lap by step, and joins a step's rows wherever that repeats no name."""
        if (progress := self.sheet.progress).is_in_order:
            return
        chunks = chain(self._chunks(), [_as_csv([progress.open_row] if progress.open_row else [])])
        lines = (line for chunk in chunks for line in chunk.splitlines(keepends=True))
        has_only_guests = progress.highest_own_step < 0  # Then their laps are the run's.
        lap_columns = frozenset(self._cell_of.values()) if has_only_guests else progress.lap_columns
        self._rewrite(self.sheet.names, in_order(lines, lap_columns, self.path.parent), [])
        self.sheet.progress = msgspec.structs.replace(self.sheet.progress, is_in_order=True)

    def _chunks(self) -> Iterator[bytes]:
        """Yields the settled rows, without the header, in chunks of whole lines."""
        rest, start = b"", len(_header(self.sheet, self.sheet.names))
        for chunk in files.chunks_of(self.path, start, self.sheet.progress.settled.size):
            lines, newline, rest = (rest + chunk).rpartition(b"\n")
            yield lines + newline

    def _rewrite(self, names: list[str], chunks: Iterable[bytes], open_row: Cells) -> None:
        settled = Extent()
        with files.replacing(self.path) as scratch, scratch.open("wb") as output:
            for chunk in chain([_header(self.sheet, names)], chunks):
                output.write(chunk)
                settled = settled.plus(chunk)
        changes = {"columns": len(names), "settled": settled, "open_row": open_row}
        self.sheet.progress = msgspec.structs.replace(self.sheet.progress, **changes)
        self.sheet.names, self.sheet.size = names, settled.size
        self._cell_of = {name: index for index, name in enumerate(names, 1)}


def _header(sheet: Sheet, names: list[str]) -> bytes:
    labels, axis = Labels({}), sheet.axis
    columns = (labels.of(name, axis, [axis], name.replace("/", sheet.separator)) for name in names)
    return quoted([list(map(spreadsheet_safe, [axis, *columns]))])


def quoted(lines: Iterable[Sequence[object]]) -> bytes:
    """Encodes lines that may hold text as CSV, with quotes where they are needed."""
    written: list[str] = []
    # The default line ending makes the writer quote both kinds of line break.
    csv.writer(SimpleNamespace(write=written.append)).writerows(lines)
    return "".join([line[:-2] + "\n" for line in written]).encode()


def _as_csv(lines: list[Cells]) -> bytes:
    """Encodes lines of numbers. The JSON encoder prints floats exactly, ten times as fast as `repr`."""
    if not lines:
        return b""
    encoded = msgspec.json.encode(lines)
    if b"n" in encoded:  # JSON has null for NaN and infinity.
        spelled = [[c if isinstance(c, str) or isfinite(c) else str(c) for c in line] for line in lines]
        encoded = msgspec.json.encode(spelled)
    return encoded[2:-2].replace(b"],[", b"\n").translate(None, b'"') + b"\n"
