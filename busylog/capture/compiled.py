"""Keeps `torch.compile` from tracing into the bus, which would compile it again at every step."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_modules = sys.modules


def is_compiling() -> bool:
    compiler = _modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def quickest_is_compiling() -> Callable[[], bool]:
    """Returns torch's own function if torch is loaded, which saves a call, and otherwise `is_compiling`."""
    return getattr(_modules.get("torch.compiler"), "is_dynamo_compiling", is_compiling)


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def outside_graph(function: Callable[..., T], *arguments: Any) -> T:
    # Wrapped only now: `disable` imports the whole compiler, and its wrapper would slow every call.
    result: T = _modules["torch.compiler"].disable(_call)(function, *arguments)
    return result
