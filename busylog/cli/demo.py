"""`busylog demo`"""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import click

from busylog.errors import needs_extra


@click.command()
@click.argument("run_dir", default="runs/demo", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--epochs", default=30, show_default=True, type=click.IntRange(1, 500), help="How long to train."
)
def demo(run_dir: Path, epochs: int) -> None:
    """Train a small digit classifier, logging to every backend.

    The run goes in RUN_DIR, by default runs/demo, or in a numbered folder beside it if that holds a run.
    W&B stays offline.
    """
    if importlib.util.find_spec("sklearn") is None:
        raise click.ClickException(needs_extra("the demo", "demo"))
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    from busylog.tools.demo import train
    from busylog.tools.page import page_of

    bus, summary = train(run_dir, epochs)
    report = bus.stats()
    folder = shlex.quote(os.path.relpath(str(bus.run_dir)))
    # From a checkout, the environment's commands are not on the PATH.
    commands = Path(sys.executable).parent
    prefix = "" if str(commands) in os.get_exec_path() else f"{shlex.quote(os.path.relpath(commands))}/"
    click.echo(f"\n{summary}\n")
    for name, figures in report.subscribers.items():
        missed = figures.lag + figures.failed + figures.shed
        click.echo(f"  {name:<12} {figures.delivered:>6,} delivered, {missed} missed")
    click.echo(f"\nTo look at it:\n  {prefix}tensorboard --logdir {folder}\n  {prefix}busylog show {folder}")
    assert bus.run_dir
    (page := bus.run_dir / "report.html").write_text(page_of({bus.run_dir.name: bus.run_dir}), "utf-8")
    click.echo(f"Or open its report in a browser:\n  {shlex.quote(os.path.relpath(page))}")
    if not report.ok:
        raise SystemExit(1)
