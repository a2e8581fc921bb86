"""`busylog export`"""

import sys
from pathlib import Path

import click

from busylog._base import files
from busylog.cli import options
from busylog.errors import JournalError
from busylog.reading import read
from busylog.tools import catalog, layout
from busylog.tools.export import WRITERS


@click.command()
@click.argument("run", **options.RUNS)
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
    type=click.Choice(list(WRITERS)),
    help="The format. By default, it follows the output's suffix, and is csv for standard output.",
)
@click.option(
    "-m", "--match", "patterns", multiple=True, metavar="PATTERN", help="Write only the names that match."
)
def export(run: tuple[Path, ...], output: Path | None, chosen: str | None, patterns: tuple[str, ...]) -> None:
    """Write runs as one web page, as CSV, JSON Lines or Parquet, or as a timeline.

    CSV and Parquet have a row for each scalar, or with -m and a table's name, that table's rows. JSON Lines
    has a line for each event, of every kind. With several runs, or a folder of them, each also names its run.
    A trace has the timers, for Perfetto.
    """
    output = files.located(output) if output and str(output) != "-" else None
    chosen = chosen or (output.suffix[1:].lower() if output else "csv")
    if chosen not in WRITERS:
        raise click.UsageError(f"can't tell the format from the name {output}: pass --format")
    if patterns and chosen == "trace":
        raise click.UsageError("a trace has all the timers: leave out --match")
    runs, folders = {}, catalog.folders(run)
    for label, folder in folders.items():
        try:
            runs[label] = read(folder)
        except (JournalError, OSError) as error:
            layout.note(f"{label} is left out: {error}")
    if not runs:
        raise SystemExit(1)
    if len(run) == 1 and chosen != "trace" and list(folders.values()) == [files.located(run[0])]:
        runs = {"": next(iter(runs.values()))}
    if output is None:
        if chosen in ("parquet", "html") and sys.stdout.isatty():
            raise click.UsageError(
                f"{'Parquet' if chosen == 'parquet' else 'A page'} is not for a terminal: pass --output"
            )
        WRITERS[chosen](runs, patterns, sys.stdout.buffer)
    elif output.exists() and (not output.is_file() or output.is_symlink()):  # Such as /dev/stdout.
        with output.open("wb") as file:
            WRITERS[chosen](runs, patterns, file)
    elif output.suffix == ".busylog":
        raise click.UsageError(f"{output} would be taken for a journal, or replace one: choose another name")
    else:
        with files.replacing(output) as scratch, scratch.open("wb") as file:
            WRITERS[chosen](runs, patterns, file)
    if len(runs) < len(folders):
        raise SystemExit(1)
