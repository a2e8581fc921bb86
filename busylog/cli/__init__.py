"""The `busylog` command: one file for each subcommand."""

from typing import Any

import click

from busylog._base.text import printable
from busylog.cli.demo import demo
from busylog.cli.doctor import doctor
from busylog.cli.export import export
from busylog.cli.find_syncs import find_syncs
from busylog.cli.fork import fork
from busylog.cli.importing import import_
from busylog.cli.ls import ls
from busylog.cli.plot import plot
from busylog.cli.run import run
from busylog.cli.show import show
from busylog.cli.sync import sync
from busylog.cli.tag import tag
from busylog.cli.tail import tail
from busylog.cli.why import why
from busylog.errors import BusylogError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except (BusylogError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[demo, doctor, export, find_syncs, fork, import_, ls, plot, run, show, sync, tag, tail, why],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="busylog")
def main() -> None:
    """Run a script as it is. Compare, plot, tag, fork, import, export and repair runs. Check a machine."""
