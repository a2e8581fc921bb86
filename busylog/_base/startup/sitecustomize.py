"""Patches the libraries that a script logs to, each when the script imports it.

This runs at the start of any Python under `busylog run`, which may be old or may lack busylog. So it uses
only the standard library, and imports no more until there is something to patch.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VARIABLE = "BUSYLOG_INTERCEPT"
FOLDER = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = ("wandb", "torch.utils.tensorboard.writer", "tensorboardX.writer")


class _AfterImport:
    def __init__(self, name: str, call: Callable[[Any], None]) -> None:
        self._name, self._call = name, call

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: Any) -> None:
            execute(module)
            if module.__name__ == name:
                self._call(module)

        spec.loader.exec_module = execute_and_call
        return spec


def when_imported(name: str, call: Callable[[Any], None]) -> None:
    """Calls `call(module)`, at once if the module has been imported already."""
    if sys.modules.get(name):
        call(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, call))


def _interception() -> Any:
    if not os.environ.get(VARIABLE):
        return None
    try:
        return __import__("busylog.integrations._interception", fromlist=["_"])
    except ImportError as error:
        del os.environ[VARIABLE]
        print(
            f"busylog: {sys.executable} can't import busylog ({error}), so it logs as usual", file=sys.stderr
        )
        return None


def _patch(module: Any) -> None:
    if interception := _interception():
        interception.patch(module)


def _watch_ranks(c10d: Any) -> None:
    from functools import wraps

    original = c10d.init_process_group

    @wraps(original)
    def init_process_group(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        if c10d.get_rank() and (interception := _interception()):
            interception.watch_this_rank()
        return result

    c10d.init_process_group = init_process_group
    if hasattr(package := sys.modules.get("torch.distributed"), "init_process_group"):
        vars(package)["init_process_group"] = init_process_group


def install() -> None:
    for name in _LIBRARIES:
        when_imported(name, _patch)
    when_imported("torch.distributed.distributed_c10d", _watch_ranks)


def _give_way() -> None:
    """Runs the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    if os.environ.get(VARIABLE):
        install()
    _give_way()
