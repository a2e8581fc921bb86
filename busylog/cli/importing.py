"""`busylog import`"""

import logging
from pathlib import Path

import click

from busylog._base import files
from busylog._base.text import printable
from busylog.errors import BusylogError
from busylog.tools import importer, layout


@click.command("import")
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.argument("run", type=click.Path(file_okay=False, path_type=Path))
def import_(source: Path, run: Path) -> None:
    """Import TensorBoard logs as runs, with their scalars, hparams, text and images.

    SOURCE is one run's folder, a tree of such folders, or an event file. The runs are written under RUN,
    in the same tree.
    """
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It would say that TensorFlow is missing.
    if not (found := importer.event_files(source)):
        raise BusylogError(f"{source} holds no TensorBoard event file")
    has_failed = False
    for place, paths in found.items():
        try:
            outcome, *notes = importer.import_run(paths, files.located(run / place))
        except (BusylogError, OSError) as error:
            outcome, notes = f"not imported: {error}", []
            has_failed = True
        layout.echo(map(printable, [f"{run / place}: {outcome}", *(f"  {each}" for each in notes)]))
    if has_failed:
        raise SystemExit(1)
