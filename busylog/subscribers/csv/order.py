"""Puts a CSV file's rows in order, with only a part of them in memory."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

_BYTES_AT_A_TIME = 1 << 21
_KEY = b"%016x%016x"  # A lap and a step, as text that sorts as they do.
_KEY_BYTES = len(_KEY % (0, 0))
_key_of: Callable[[bytes], bytes] = itemgetter(slice(_KEY_BYTES))


def in_order(lines: Iterable[bytes], lap_columns: frozenset[int], folder: Path) -> Iterator[bytes]:
    """Yields chunks of the lines, sorted by step within each lap, and joined where that repeats no name."""
    with TemporaryFile(dir=folder) as scratch:
        ends = [0]
        for batch in _batches(_keyed(lines, lap_columns)):
            batch.sort(key=_key_of)
            scratch.writelines(batch)
            ends.append(scratch.tell())
        merged = heapq.merge(*(_lines_between(scratch, *part) for part in pairwise(ends)), key=_key_of)
        yield from map(b"".join, _batches(_joined(merged)))


def _keyed(lines: Iterable[bytes], lap_columns: frozenset[int]) -> Iterator[bytes]:
    """A lap ends where one of these columns goes back, or comes again at a step that the rest have left."""
    lap, previous = 0, -1
    last_steps: dict[int, int] = {}
    for line in lines:
        step = int(line[: line.index(b",")])
        if filled := lap_columns and lap_columns.intersection(compress(count(), line[:-1].split(b","))):
            reached = max(map(last_steps.__getitem__, filled.intersection(last_steps)), default=-1)
            if step < reached or step == reached < previous:
                lap, last_steps = lap + 1, {}
            last_steps |= dict.fromkeys(filled, step)
            previous = step
        yield _KEY % (lap, step) + line


def _batches(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        if (size := size + len(line)) >= _BYTES_AT_A_TIME:
            yield batch
            batch, size = [], 0
    yield batch


def _lines_between(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        file.seek(start)  # All parts share the file, as there may be more of them than descriptors.
        start += len(line := file.readline())
        yield line


def _joined(keyed: Iterable[bytes]) -> Iterator[bytes]:
    for _, lines in groupby(keyed, _key_of):
        rows = (line[_KEY_BYTES:] for line in lines)
        row = next(rows)
        for following in rows:
            if (both := _join(row, following)) is None:
                yield row
            row = both or following
        yield row


def _join(first: bytes, second: bytes) -> bytes | None:
    steps, *cells = zip(first[:-1].split(b","), second[:-1].split(b","), strict=True)
    if any(map(all, cells)):
        return None
    return b",".join([steps[0], *map(b"".join, cells)]) + b"\n"
