"""`busylog sync`"""

import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import click

from busylog._base.text import counted, printable
from busylog.journal import cursors
from busylog.reading.run import read
from busylog.runtime.replay import replaying
from busylog.runtime.roles import REPLAY
from busylog.runtime.session import Session
from busylog.subscribers import rebuilding as replay
from busylog.subscribers import registry
from busylog.subscribers.rebuilding import REPLAYABLE

# W&B links to its own logs from the folders of past runs, which nothing writes to again.
_SPENT_WANDB_FOLDER = re.compile(r"wandb/(offline-)?run-[^/]+/.+")


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "backend",
    metavar="BACKEND",
    help=f"Replay the whole run into {', '.join(REPLAYABLE)}, mlflow, webhook or a plugin.",
)
@click.option(
    "-o",
    "--option",
    "pairs",
    multiple=True,
    metavar="NAME=VALUE",
    help="An option for the backend of --to: "
    + "; ".join(f"{backend} takes {', '.join(names)}" for backend, names in REPLAYABLE.items()),
)
def sync(run: Path, backend: str | None, pairs: tuple[str, ...]) -> None:
    """Deliver what a run's subscribers missed.

    After a crash or an outage, this finishes the run's TensorBoard, CSV and W&B output, writing only inside
    the folder. Running it again changes nothing.
    """
    options = _parsed(backend, pairs)
    run_dir = read(run).run_dir
    _refuse_links_out(run_dir)
    problems = []
    with replaying(run_dir, REPLAY, wait=_show_progress) as (session, known):
        journal = session.loop.journal
        session.flush(None, to_subscribers=False)  # Takes in what guests have left.
        skipped: dict[str, str] = {}
        if backend:
            subscriptions = [replay.from_the_start(run_dir, known, backend, options)]
        else:
            subscriptions, skipped = replay.unfinished(run_dir, known)
        for name, why in skipped.items():
            click.echo(printable(f"{name}: skipped, as {why}"))
            if not _has_had_all(run_dir, name, journal.end, closed=False):
                problems.append(f"{name} was skipped, and has not had all of the run")
        for subscription in subscriptions:
            # A view checks its own files. Opening a service for nothing would still leave a trace.
            if not subscription.is_in_folder and _has_had_all(
                run_dir, subscription.name, journal.end, closed=True
            ):
                click.echo(f"{printable(subscription.name)}: up to date")
            else:
                session.subscribe(subscription)
        if not subscriptions:
            click.echo("Nothing to do: pass --to to replay the run into a backend.")
    report = session.report()
    for name, figures in report.subscribers.items():
        if not figures.error:
            outcome = (
                f"delivered {counted(figures.delivered, 'event')}" if figures.delivered else "up to date"
            )
            click.echo(printable(f"{name}: {outcome}{f' to {figures.url}' if figures.url else ''}"))
    if problems := [*report.problems, *problems]:
        raise click.ClickException(printable("; ".join(problems)))


def _has_had_all(run_dir: Path, name: str, end: int, *, closed: bool) -> bool:
    cursor = cursors.load(cursors.path_of(run_dir, name)) or cursors.Cursor(0)
    return cursor.position >= end and cursor.closed >= closed and not cursor.set_aside


def _parsed(backend: str | None, pairs: tuple[str, ...]) -> dict[str, Any]:
    if backend is None:
        if pairs:
            raise click.UsageError("--option goes with --to")
        return {}
    options = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    types = registry.find(backend).sync_options
    for name, value in options.items():
        if types and (name not in types or not value):
            valid = ", ".join(f"{option}=..." for option in types)
            raise click.UsageError(f"{backend} has no option {name!r} with that value: it takes {valid}")
    return {name: value if types.get(name) is str else _typed(name, value) for name, value in options.items()}


def _typed(name: str, value: str) -> Any:
    from busylog.config import yaml_text

    return yaml_text.load(value, f"the option {name}")[0]


def _refuse_links_out(run_dir: Path) -> None:
    """The folder may be a stranger's, and a link would turn a write inside it into a write elsewhere."""
    inside = os.path.realpath(run_dir)
    for folder, folders, names in os.walk(run_dir):
        for path in (Path(folder, name) for name in (*folders, *names)):
            leads_out = path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside)
            if leads_out and not _SPENT_WANDB_FOLDER.fullmatch(path.relative_to(run_dir).as_posix()):
                raise click.ClickException(
                    printable(f"{path} is a link out of the run's folder: remove it first")
                )


def _show_progress(session: Session) -> None:
    closing = session.loop.closing
    assert closing is not None
    if not sys.stderr.isatty():
        closing.wait()
        return
    import rich.console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns, end = (*Progress.get_default_columns(), MofNCompleteColumn()), session.loop.journal.end
    with Progress(*columns, console=rich.console.Console(stderr=True), transient=True) as progress:
        bars = {
            worker: progress.add_task(escape(printable(worker.name)), total=end) for worker in session.workers
        }
        while not closing.wait(time.monotonic() + 0.1):
            for worker, bar in bars.items():
                progress.update(bar, completed=end - worker.report().lag)
