"""`busylog import`"""

import json
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from busylog import Bus, read
from busylog._base import files
from busylog._base.text import counted, printable
from busylog.cli import layout
from busylog.errors import BusylogError, RunExistsError
from busylog.journal import format, index
from busylog.reading.run import has_guests

IMPORT_MARK = "imported.json"
"""A file that maps the id of each run imported into its folder to the names and sizes of its source files."""


@click.command("import")
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.argument("run", type=click.Path(file_okay=False, path_type=Path))
def import_(source: Path, run: Path) -> None:
    """Import TensorBoard logs as runs, with their scalars, hparams, text and images.

    SOURCE is one run's folder, a tree of such folders, or an event file. The runs are written under RUN,
    in the same tree.
    """
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It would say that TensorFlow is missing.
    if not (found := _event_files(source)):
        raise click.ClickException(printable(f"{source} holds no TensorBoard event file"))
    has_failed = False
    for place, paths in found.items():
        try:
            outcome = _import(paths, files.located(run / place))
        except (BusylogError, OSError) as error:
            outcome, has_failed = [f"not imported: {error}"], True
        layout.echo(
            [printable(f"{run / place}: {outcome[0]}"), *(f"  {printable(each)}" for each in outcome[1:])]
        )
    if has_failed:
        raise SystemExit(1)


def _event_files(source: Path) -> dict[Path, list[Path]]:
    """The event files in each folder, sorted by name, which puts the oldest first."""
    if source.is_file():
        return {Path(): [source]} if "tfevents" in source.name else {}
    found = {}
    for folder, inside, names in os.walk(source):
        inside.sort()
        if names := sorted(
            each for each in names if "tfevents" in each and not each.endswith(".profile-empty")
        ):
            found[Path(folder).relative_to(source)] = [Path(folder, name) for name in names]
    return found


def _import(paths: list[Path], target: Path) -> list[str]:
    from busylog.cli.event_files import Importer

    sizes, marks = {path.name: path.stat().st_size for path in paths}, {}
    with suppress(OSError, ValueError, TypeError):
        marks = dict(json.loads((target / IMPORT_MARK).read_bytes()))
    if (target / format.FILE_NAME).exists():
        if (known := marks.get((old := read(target)).id)) == sizes:
            return ["up to date"]
        if known is None or not known.keys() <= sizes.keys() or len(old.attempts) > 1 or has_guests(old):
            raise RunExistsError(
                "it holds a run with other events than these files have. Choose another folder"
            )
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=target) as scratch:
        with Bus(built := Path(scratch, "run"), [], ranks="local", provenance=False) as bus:
            if not bus.enabled:
                raise BusylogError("BUSYLOG_DISABLED is set")
            importer = Importer(bus, Path(scratch))
            for path in paths:
                importer.add_file(path)
            problems = bus.close(None).problems
        if bus.stats().journal_errors or bus.stats().shed:
            raise BusylogError("; ".join(problems))
        if importer.taken:
            with files.replacing(target / IMPORT_MARK) as mark:
                mark.write_text(json.dumps(marks | {read(built).id: sizes}))
            _move_in(built, target)
    taken = ", ".join(counted(count, noun) for noun, count in importer.taken.items()) or "nothing to import"
    left_out = [f"{kind} ({count:,})" for kind, count in importer.left_out.items()]
    return [taken, *[f"left out: {', '.join(left_out)}"] * bool(left_out), *importer.notes, *problems]


def _move_in(built: Path, target: Path) -> None:
    """The journal goes last, so a run is there whole or not at all."""
    if (built / format.MEDIA_FOLDER).is_dir():
        shutil.copytree(
            built / format.MEDIA_FOLDER,
            target / format.MEDIA_FOLDER,
            dirs_exist_ok=True,
            copy_function=os.replace,
        )
    (target / index.FILE_NAME).unlink(missing_ok=True)
    (built / format.FILE_NAME).replace(target / format.FILE_NAME)
    with suppress(FileNotFoundError):
        (built / index.FILE_NAME).replace(target / index.FILE_NAME)
