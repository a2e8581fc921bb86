"""Keeps `torch.compile` from tracing into the bus, which would compile it again at every step."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
_modules = sys.modules

compiler: Any = ModuleType("torch.compiler, once that is loaded")
"""Each way into the bus asks `compiler.is_at_work()`.

The compiler skips a function that holds no tensor and names none of torch's modules, and goes on to compile
what that calls. This module's name makes it stop at the way in.
"""


def _is_at_work() -> bool:
    torchs = _modules.get("torch.compiler")
    return torchs is not None and torchs.is_dynamo_compiling()


def look_for_torch() -> None:
    """Takes torch's own function if torch is loaded, which saves a call."""
    compiler.is_at_work = getattr(_modules.get("torch.compiler"), "is_dynamo_compiling", _is_at_work)


look_for_torch()


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def outside_graph(function: Callable[..., T], *arguments: Any) -> T:
    # Wrapped only now: `disable` imports the whole compiler, and its wrapper would slow every call.
    result: T = _modules["torch.compiler"].disable(_call)(function, *arguments)
    return result
