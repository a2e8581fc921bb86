"""Writes runs in other formats."""

import csv
import io
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from busylog._base.text import printable, spreadsheet_safe
from busylog.errors import BusylogError, needs_extra
from busylog.events import Metrics
from busylog.journal.records import partial_name
from busylog.reading.json_lines import line_of
from busylog.reading.run import RunReader, has_guests
from busylog.tools.trace import write_trace

_COLUMNS = {"name": "string", "axis": "string", "step": "int64", "value": "float64", "wall_time": "float64"}
_ROWS_A_GROUP = 200_000
Runs = dict[str, RunReader]
"""Runs by label. A run that is exported alone has the label "", so that its rows don't name it."""


def _scalars(runs: Runs, columns: Collection[str]) -> Iterator[tuple[Any, ...]]:
    first, stop = int("run" not in columns), 6 + ("guest" in columns)
    for label, run in runs.items():
        for event in run.events():
            if isinstance(event, Metrics):
                for name, value in event.values.items():
                    name = partial_name(name) if event.partial else name
                    row = (label, name, event.axis, event.step, value, event.wall_time, event.guest)
                    yield row[first:stop]


def _columns(runs: Runs) -> dict[str, str]:
    guests = {"guest": "string"} if any(map(has_guests, runs.values())) else {}
    return ({} if "" in runs else {"run": "string"}) | _COLUMNS | guests


def _write_csv(runs: Runs, output: BinaryIO) -> None:
    text = io.TextIOWrapper(output, encoding="utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(columns := _columns(runs))
        safe: Callable[[str], str] = printable if output.isatty() else spreadsheet_safe
        writer.writerows(
            [safe(cell) if type(cell) is str else cell for cell in row] for row in _scalars(runs, columns)
        )
    finally:
        text.detach()


def _write_jsonl(runs: Runs, output: BinaryIO) -> None:
    for label, run in runs.items():
        output.writelines(line_of(event, label=label) for event in run.events())


def _write_parquet(runs: Runs, output: BinaryIO) -> None:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise BusylogError(needs_extra("Parquet", "pandas")) from None
    schema = pyarrow.schema(_columns(runs).items())
    scalars = _scalars(runs, schema.names)
    with parquet.ParquetWriter(output, schema) as writer:
        while rows := list(itertools.islice(scalars, _ROWS_A_GROUP)):
            columns = dict(zip(schema.names, zip(*rows, strict=True), strict=True))
            writer.write_table(pyarrow.table(columns | {"value": list(map(float, columns["value"]))}, schema))


WRITERS: dict[str, Callable[[Runs, BinaryIO], None]] = {
    "csv": _write_csv,
    "jsonl": _write_jsonl,
    "parquet": _write_parquet,
    "trace": write_trace,
}
