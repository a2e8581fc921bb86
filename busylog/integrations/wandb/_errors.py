"""A script may catch either busylog's errors or the SDK's, so the drop-in's are both."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from busylog import BusylogError


class NotCoveredError(BusylogError, NotImplementedError, AttributeError):
    """`init` was asked for something that only the real SDK can do. The message names the way round."""


@cache
def also_the_sdks(kind: Any) -> type[BusylogError]:
    from wandb.errors import UsageError

    namespace = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args)}
    return type(kind.__name__, (kind, UsageError), namespace)


@contextmanager
def as_the_sdks() -> Iterator[None]:
    try:
        yield
    except BusylogError as error:
        kind: Any = type(error)
        raise also_the_sdks(kind)(*error.args).with_traceback(error.__traceback__) from None
