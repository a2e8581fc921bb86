"""`busylog run`"""

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--local", "is_local", is_flag=True, help="Write TensorBoard's files in place of logging to W&B."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], is_local: bool) -> None:
    """Run a script or a command, and log what it gives to wandb or a SummaryWriter through busylog.

    \b
      busylog run train.py --lr 3e-4
      busylog run -- torchrun --nproc-per-node 8 train.py

    W&B and TensorBoard get what they got before. Each training also gets a folder under `runs`, for ls, plot
    and why.
    """
    from busylog.tools import runner

    runner.run(command, is_local=is_local)
