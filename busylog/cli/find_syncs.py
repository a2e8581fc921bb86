"""`busylog find-syncs`"""

import importlib.util
import json
import os
import sys
import traceback
import types
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click
import msgspec

from busylog._base.text import counted, duration, printable

if TYPE_CHECKING:
    from busylog.cli.sync_spy import Finding, Spy

_MOST_SHOWN = 20


class _SpyOnceTorchIsImported:
    """Waits for the script to import torch, as the script may first set `CUDA_VISIBLE_DEVICES`."""

    def __init__(self) -> None:
        self.spy: Spy | None = None
        self._is_looking = False
        if "torch" in sys.modules:  # A site's start-up file may have imported it.
            self._start()

    def _start(self) -> None:
        from busylog.cli.sync_spy import Spy

        self.spy = Spy()
        self.spy.install()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        spec: Any = importlib.util.find_spec(name)
        self._is_looking, execute = False, spec.loader.exec_module

        def execute_and_spy(module: types.ModuleType) -> None:
            execute(module)
            self._start()

        spec.loader.exec_module = execute_and_spy
        found: ModuleSpec = spec
        return found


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
    hook, process, path = _SpyOnceTorchIsImported(), os.getpid(), str(script.absolute())
    sys.meta_path.insert(0, hook)
    sys.argv[:], sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    # Unlike runpy's, this module stays, for threads and exit handlers that pickle its classes.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    try:
        exec(compile(script.read_bytes(), path, "exec"), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        sys.last_value = error  # Python sets this too. A bus that is still open reads it at exit.
        if isinstance(error, KeyboardInterrupt):
            raise SystemExit(130) from None
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename != path:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        raise SystemExit(1) from None
    finally:
        if os.getpid() == process:
            sys.stdout.flush()
            measured, findings = hook.spy.results() if hook.spy else (False, [])
            if as_json:
                print(
                    json.dumps({"measured": measured, "syncs": msgspec.to_builtins(findings)}, indent=2),
                    file=report_to,
                )
            else:
                _report(measured, findings, report_to)
            report_to.flush()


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
