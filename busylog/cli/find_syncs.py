"""`busylog find-syncs`"""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click
import msgspec

from busylog._base.text import counted, duration, printable
from busylog.tools.sync_finder import SpyOnceTorchIsImported, run_as_main

if TYPE_CHECKING:
    from busylog.tools.sync_spy import Finding

_MOST_SHOWN = 20


@click.command("find-syncs", context_settings={"allow_interspersed_args": False})
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON. The script's output goes to standard error."
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def find_syncs(script: Path, arguments: tuple[str, ...], as_json: bool) -> None:
    """Run a script, and rank its lines that make the host wait for the device.

    Without a GPU, it lists the lines that may wait on one. Ctrl-C ends the script and gives the report.
    """
    report_to = sys.stderr
    if as_json:
        report_to = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    process = os.getpid()
    hook = SpyOnceTorchIsImported()
    try:
        run_as_main(script, arguments)
    finally:
        if os.getpid() == process:
            sys.stdout.flush()
            measured, findings = hook.spy.results() if hook.spy else (False, [])
            if as_json:
                report = {"measured": measured, "syncs": msgspec.to_builtins(findings)}
                click.echo(json.dumps(report, indent=2), report_to)
            else:
                _report(measured, findings, report_to)


def _report(measured: bool, findings: "list[Finding]", file: TextIO) -> None:
    verb = "made the host wait" if measured else "may make the host wait on a GPU (none was used here)"
    click.echo(f"\n{counted(len(findings), 'line')} {verb}{':' if findings else '.'}", file)
    for found in findings[:_MOST_SHOWN]:
        place = click.style(printable(f"{os.path.relpath(found.file)}:{found.line}"), bold=True)
        waited = f", {duration(found.seconds)}" if found.seconds else ""
        click.echo(f"\n{place}  {found.call}, {counted(found.count, 'time')}{waited}", file)
        click.echo(f"    {printable(found.source)}\n    Instead: {found.instead}", file)
    if len(findings) > _MOST_SHOWN:
        click.echo(f"\nand {len(findings) - _MOST_SHOWN} more, which --json lists", file)
