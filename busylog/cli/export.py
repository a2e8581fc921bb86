"""`busylog export`"""

import csv
import io
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from busylog._base import files
from busylog._base.text import printable, spreadsheet_safe
from busylog.cli import catalog, layout
from busylog.cli.trace import write_trace
from busylog.errors import JournalError, needs_extra
from busylog.events import Metrics
from busylog.journal.records import partial_name
from busylog.reading.json_lines import line_of
from busylog.reading.run import RunReader, has_guests, read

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
        raise click.ClickException(needs_extra("Parquet", "pandas")) from None
    schema = pyarrow.schema(_columns(runs).items())
    scalars = _scalars(runs, schema.names)
    with parquet.ParquetWriter(output, schema) as writer:
        while rows := list(itertools.islice(scalars, _ROWS_A_GROUP)):
            columns = dict(zip(schema.names, zip(*rows, strict=True), strict=True))
            writer.write_table(pyarrow.table(columns | {"value": list(map(float, columns["value"]))}, schema))


_WRITERS: dict[str, Callable[[Runs, BinaryIO], None]] = {
    "csv": _write_csv,
    "jsonl": _write_jsonl,
    "parquet": _write_parquet,
    "trace": write_trace,
}


@click.command()
@click.argument("run", **catalog.RUNS)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. By default, standard output.",
)
@click.option(
    "-f",
    "--format",
    "chosen",
    type=click.Choice(list(_WRITERS)),
    help="The format. By default, it follows the output's suffix, and is csv for standard output.",
)
def export(run: tuple[Path, ...], output: Path | None, chosen: str | None) -> None:
    """Write runs as CSV, JSON Lines, Parquet or a timeline.

    CSV and Parquet have a row for each scalar. JSON Lines has a line for each event, of every kind. With
    several runs, or a folder of them, each also names its run. A trace has the timers, for Perfetto.
    """
    to_file = output is not None and str(output) != "-"
    chosen = chosen or (output.suffix[1:].lower() if output and to_file else "csv")
    if chosen not in _WRITERS:
        raise click.UsageError(f"can't tell the format from the name {output}: pass --format")
    runs, folders = {}, catalog.folders(run)
    for label, folder in folders.items():
        try:
            runs[label] = read(folder)
        except (JournalError, OSError) as error:
            layout.note(f"{label} is left out: {error}")
    if not runs:
        raise SystemExit(1)
    if (
        len(run) == 1
        and chosen != "trace"
        and (first := next(iter(runs.values()))).run_dir == files.located(run[0])
    ):
        runs = {"": first}
    output = files.located(output) if output and to_file else None
    if output is None:
        if chosen == "parquet" and sys.stdout.isatty():
            raise click.UsageError("Parquet is not for a terminal: pass --output")
        _WRITERS[chosen](runs, sys.stdout.buffer)
    elif output.exists() and (not output.is_file() or output.is_symlink()):  # Such as /dev/stdout.
        with output.open("wb") as file:
            _WRITERS[chosen](runs, file)
    elif output.suffix == ".busylog":
        raise click.UsageError(f"{output} would be taken for a journal, or replace one: choose another name")
    else:
        with files.replacing(output) as scratch, scratch.open("wb") as file:
            _WRITERS[chosen](runs, file)
    if len(runs) < len(folders):
        raise SystemExit(1)
