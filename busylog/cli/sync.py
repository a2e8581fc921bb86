"""`busylog sync`"""

import os
import re
import sys
from pathlib import Path
from typing import Any
from zlib import crc32

import click
import msgspec

from busylog.bus import DEFAULT_MAX_BYTES
from busylog.journal import cursors
from busylog.journal.records import Subscribed
from busylog.reading import last_status, read
from busylog.reduce.ranks import Ranks
from busylog.runtime import reporting
from busylog.runtime.barriers import Closing
from busylog.runtime.loop import Runtime
from busylog.runtime.worker import Worker
from busylog.subscribers import Subscriber
from busylog.subscribers.checks import checked_subscriber
from busylog.subscribers.registry import build
from busylog.subscribers.view import InFolder
from busylog.subscribers.wandb import STORED_OPTIONS
from busylog.text import counted, printable

_OPTIONS = {
    "tensorboard": ["dir", "purge_step", "suffix"],
    "wandb": list(STORED_OPTIONS),
    "csv": ["dir", "filename", "separator", "axis"],
    "jsonl": ["dir", "filename"],
    "text_log": ["dir", "filename"],
}
# W&B links to its own logs from the folders of past runs, which nothing writes to again.
_SPENT_WANDB_FOLDER = re.compile(r"wandb/(offline-)?run-[^/]+/.+")


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "backend",
    metavar="BACKEND",
    help=f"Replay the whole run into {', '.join(_OPTIONS)}, mlflow or a plugin.",
)
@click.option(
    "-o",
    "--option",
    "pairs",
    multiple=True,
    metavar="NAME=VALUE",
    help="For --to. "
    + "; ".join(f"{backend} takes {', '.join(names)}" for backend, names in _OPTIONS.items()),
)
def sync(run: Path, backend: str | None, pairs: tuple[str, ...]) -> None:
    """Deliver what a run's subscribers missed.

    After a crash or an outage, this finishes the run's TensorBoard, CSV and W&B output, writing only inside
    the folder. Running it again changes nothing.
    """
    options = _parsed(backend, pairs)
    run_dir = read(run).run_dir
    _refuse_links_out(run_dir)
    runtime = Runtime(run_dir, DEFAULT_MAX_BYTES, Ranks(), replaying=True)
    closing = Closing(None, last_status(runtime.tail.outline))
    try:
        known = {note.name: note for _, note in runtime.tail.outline.all(Subscribed)}
        plans = [_replay(run_dir, known, backend, options)] if backend else _unfinished(run_dir, known)
        for subscriber, note in plans:
            cursor = cursors.load(cursors.path_of(run_dir, note.name))
            # A view checks its own files. Opening a service for nothing would still leave a trace.
            if (
                not isinstance(subscriber, InFolder)
                and cursor
                and cursor.closed
                and cursor.position >= runtime.tail.end
            ):
                click.echo(f"{printable(note.name)}: up to date")
            else:
                runtime.add(
                    Worker(
                        subscriber, note.name, runtime.tail, runtime.encoder, lambda _: None, runtime.warn
                    ),
                    note,
                )
        if not plans:
            click.echo("Nothing to do: pass --to to replay the run into a backend.")
    finally:
        runtime.send_barrier(closing)
        try:
            _show_progress(runtime, closing)
        finally:
            runtime.abort()
    report = reporting.report(runtime)
    for name, figures in report.subscribers.items():
        if not figures.error:
            outcome = (
                f"delivered {counted(figures.delivered, 'event')}" if figures.delivered else "up to date"
            )
            click.echo(printable(f"{name}: {outcome}{f' to {figures.url}' if figures.url else ''}"))
    if not report.ok:
        raise click.ClickException(printable("; ".join(report.problems)))


def _parsed(backend: str | None, pairs: tuple[str, ...]) -> dict[str, Any]:
    if backend is None:
        if pairs:
            raise click.UsageError("--option goes with --to")
        return {}
    options = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    for name, value in options.items():
        if backend in _OPTIONS and (name not in _OPTIONS[backend] or not value):
            valid = ", ".join(f"{option}=..." for option in _OPTIONS[backend])
            raise click.UsageError(f"{backend} has no option {name!r} with that value: it takes {valid}")
    return {
        name: _typed(name, value) if backend not in _OPTIONS or name == "purge_step" else value
        for name, value in options.items()
    }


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


def _stored(note: Subscribed) -> dict[str, Any]:
    allowed = [*_OPTIONS[note.backend or ""], "only"]
    return {
        name: v if name in ("only", "purge_step") else str(v)
        for name, v in note.options.items()
        if name in allowed
    }


def _unfinished(run_dir: Path, known: dict[str, Subscribed]) -> list[tuple[Subscriber, Subscribed]]:
    plans = []
    for note in known.values():
        if note.backend not in _OPTIONS:
            continue
        options = _stored(note)
        if "dir" in options:
            if "://" not in options["dir"]:
                options["dir"] = os.path.normpath(run_dir / options["dir"])
            if not Path(options["dir"]).is_relative_to(run_dir):
                advice = f"--to {note.backend} -o dir={options['dir']}"
                click.echo(
                    printable(
                        f"{note.name}: skipped, as it writes outside the folder. Ask for it with {advice}"
                    )
                )
                continue
        if note.backend == "wandb":
            os.environ["WANDB_DIR"] = str(run_dir)
        plans.append((checked_subscriber(build(note.backend, options), run_dir), note))
    return plans


def _replay(
    run_dir: Path, known: dict[str, Subscribed], backend: str, options: dict[str, Any]
) -> tuple[Subscriber, Subscribed]:
    """Carries on with the run's own subscriber if that writes to the same place, so that nothing doubles."""
    subscriber = checked_subscriber(build(backend, options), run_dir)
    if (
        stored := subscriber._stored_options(run_dir)
    ) is None:  # Its options may be secret, so only a hash is kept.
        name = subscriber.name or type(subscriber).__name__
        if not options and name in known and known[name].first == 0:
            return subscriber, known[name]
        name += (
            f"-{crc32(msgspec.json.encode(options, order='sorted')):08x}" if options or name in known else ""
        )
        return subscriber, Subscribed(0, name, 0, None, {})
    wanted = stored[1]
    for note in known.values():
        if note.backend != backend:
            continue
        if backend == "wandb" and note.first == 0 and wanted.items() <= note.options.items():
            return checked_subscriber(build(backend, _stored(note)), run_dir), note
        if backend != "wandb" and all(
            wanted.get(key) == note.options.get(key) for key in ("dir", "filename")
        ):
            path = cursors.path_of(run_dir, note.name)
            if note.first and (
                cursor := cursors.load(path)
            ):  # It joined late, so have it rebuild from the start.
                cursor.state.pop("files", None)
                cursors.store(path, cursor)
            subscriber = checked_subscriber(build(backend, _stored(note) | options), run_dir)
            return subscriber, msgspec.structs.replace(note, first=0)
    name = type(subscriber).__name__
    if name in known or "dir" in wanted:
        name += f"-{crc32(msgspec.json.encode(wanted, order='sorted')):08x}"
    return subscriber, Subscribed(0, name, 0, backend, wanted)


def _show_progress(runtime: Runtime, closing: Closing) -> None:
    if not sys.stderr.isatty():
        closing.wait()
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True) as progress:
        bars = {
            name: progress.add_task(escape(printable(name)), total=runtime.tail.end)
            for name in runtime.workers
        }
        while not closing.wait_briefly():
            for name, bar in bars.items():
                progress.update(bar, completed=runtime.workers[name].position)
