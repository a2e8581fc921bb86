"""`busylog fork`"""

from pathlib import Path

import click

from busylog import forks, read
from busylog._base.text import printable
from busylog.subscribers.wandb.scripted import is_a_scripts_run


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--step", type=click.IntRange(0), help="The last step to keep. By default all are kept.")
@click.option("--axis", default="step", show_default=True, help="The counter that --step is on.")
def fork(source: Path, target: Path, step: int | None, axis: str) -> None:
    """Make a run that has another's history, up to a step.

    TARGET must be a new or empty folder. A job that logs there continues the fork, and can load SOURCE's
    checkpoints.
    """
    forks.fork(source, target, step=step, axis=axis)
    extent = "all" if step is None else f"the history up to {axis} {step:,}"
    click.echo(printable(f"{target} has {extent} of {source}."))
    if is_a_scripts_run(read(target)):
        name = target.resolve().name.rpartition("@")[2]
        click.echo(printable(f"To train in it, give wandb.init id={name!r}, or set WANDB_RUN_ID to that."))
