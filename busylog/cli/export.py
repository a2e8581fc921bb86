"""`busylog export`"""

import csv
import io
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from busylog import files
from busylog.errors import needs_extra
from busylog.events import Metrics
from busylog.json_lines import line_of
from busylog.reading import RunReader, has_guests, read
from busylog.text import spreadsheet_safe

_COLUMNS = {"name": "string", "axis": "string", "step": "int64", "value": "float64", "wall_time": "float64"}
_ROWS_A_GROUP = 200_000


def _scalars(run: RunReader, width: int) -> Iterator[tuple[Any, ...]]:
    for event in run.events():
        if isinstance(event, Metrics):
            for name, value in event.values.items():
                yield (name, event.axis, event.step, value, event.wall_time, event.guest)[:width]


def _columns(run: RunReader) -> dict[str, str]:
    return _COLUMNS | ({"guest": "string"} if has_guests(run) else {})


def _write_csv(run: RunReader, output: BinaryIO) -> None:
    text = io.TextIOWrapper(output, encoding="utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(columns := _columns(run))
        writer.writerows(
            [spreadsheet_safe(cell) if type(cell) is str else cell for cell in row]
            for row in _scalars(run, len(columns))
        )
    finally:
        text.detach()


def _write_jsonl(run: RunReader, output: BinaryIO) -> None:
    output.writelines(map(line_of, run.events()))


def _write_parquet(run: RunReader, output: BinaryIO) -> None:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise click.ClickException(needs_extra("Parquet", "pandas")) from None
    schema = pyarrow.schema(_columns(run).items())
    scalars = _scalars(run, len(schema))
    with parquet.ParquetWriter(output, schema) as writer:
        while rows := list(itertools.islice(scalars, _ROWS_A_GROUP)):
            names, axes, steps, values, *rest = zip(*rows, strict=True)
            writer.write_table(
                pyarrow.table([names, axes, steps, list(map(float, values)), *rest], schema=schema)
            )


_WRITERS = {"csv": _write_csv, "jsonl": _write_jsonl, "parquet": _write_parquet}


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="By default, standard output."
)
@click.option(
    "-f",
    "--format",
    "chosen",
    type=click.Choice(list(_WRITERS)),
    help="By default, the output's suffix, or csv.",
)
def export(run: Path, output: Path | None, chosen: str | None) -> None:
    """Write a run as CSV, JSON Lines or Parquet.

    CSV and Parquet have a row for each scalar. JSON Lines has a line for each event, of every kind.
    """
    to_file = output is not None and str(output) != "-"
    chosen = chosen or (output.suffix[1:].lower() if output and to_file else "csv")
    if chosen not in _WRITERS:
        raise click.UsageError(f"can't tell the format from the name {output}: pass --format")
    reader, output = read(run), files.located(output) if output and to_file else None
    if output is None:
        if chosen == "parquet" and sys.stdout.isatty():
            raise click.UsageError("Parquet is not for a terminal: pass --output")
        _WRITERS[chosen](reader, sys.stdout.buffer)
    elif output.exists() and (not output.is_file() or output.is_symlink()):  # Such as /dev/stdout.
        with output.open("wb") as file:
            _WRITERS[chosen](reader, file)
    elif output.suffix == ".busylog":
        raise click.UsageError(f"{output} would be taken for a journal, or replace one: choose another name")
    else:
        with files.replacing(output) as scratch, scratch.open("wb") as file:
            _WRITERS[chosen](reader, file)
