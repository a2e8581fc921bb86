"""Runs a script as Python would, with a spy on its calls of torch."""

import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from busylog._base.startup.sitecustomize import when_imported


class SpyOnceTorchIsImported:
    """Waits for the script to import torch, as the script may first set `CUDA_VISIBLE_DEVICES`."""

    def __init__(self) -> None:
        self.spy: Any = None
        when_imported("torch", self._start)

    def _start(self, torch: object) -> None:
        from busylog.tools.sync_spy import Spy

        self.spy = Spy()
        self.spy.install()


def run_as_main(script: Path, arguments: Sequence[str]) -> None:
    path = str(script.absolute())
    sys.argv[:] = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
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
