"""Patches the module of torch's writer, or of tensorboardX's. Their classes stay, so subclasses work too."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any

from busylog.integrations.boards._summaries import FROM_ARGUMENTS
from busylog.integrations.boards._writer import EventWriter


class _Deferred:
    """A summary that has not been made, as making it would wait for the device."""

    __slots__ = ("arguments", "make", "options", "to_event")

    def __init__(self, make: Callable[..., Any], to_event: Callable[..., Any], arguments: Any, options: Any):
        self.make, self.to_event, self.arguments, self.options = make, to_event, arguments, options

    def made(self) -> Any:
        return self.make(*self.arguments, **self.options)

    @property
    def value(self) -> Any:
        return self.made().value


def patch(module: Any) -> None:
    if issubclass(module.EventFileWriter, EventWriter):
        return
    record_class = getattr(module, "event_pb2", module).Event
    namespace = {"libraries_own": module.EventFileWriter, "record_class": record_class}
    module.EventFileWriter = type("EventFileWriter", (EventWriter,), namespace)
    for name, to_event in FROM_ARGUMENTS.items():
        setattr(module, name, _deferring(getattr(module, name), to_event))
    if module.__name__.startswith("tensorboardX"):  # Its file writers live until the exit.
        module.SummaryWriter.__del__ = _note_is_dropped
    summaries = sys.modules[module.__name__.removesuffix("writer") + "summary"]
    clean_tag = lru_cache(10_000)(getattr(summaries, "_clean_tag", str))
    module.FileWriter.add_summary = _taking_deferred(module.FileWriter.add_summary, clean_tag)


def _note_is_dropped(writer: Any) -> None:
    for each in (getattr(writer, "all_writers", None) or {}).values():
        if hasattr(getattr(each, "event_writer", None), "is_dropped"):
            each.event_writer.is_dropped = True


def _deferring(make: Callable[..., Any], to_event: Callable[..., Any]) -> Callable[..., _Deferred]:
    return wraps(make)(lambda *arguments, **options: _Deferred(make, to_event, arguments, options))


def _taking_deferred(original: Callable[..., None], clean_tag: Callable[[str], str]) -> Callable[..., None]:
    @wraps(original)
    def add_summary(self: Any, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
        if type(summary) is _Deferred:
            writer, event = getattr(self, "event_writer", None), None
            if isinstance(writer, EventWriter) and not getattr(self, "_default_metadata", None):
                with suppress(TypeError, ValueError, RuntimeError):  # The library then says what is wrong.
                    tag, *rest = summary.arguments
                    event = summary.to_event(clean_tag(tag), *rest, **summary.options)
                if event is not None and writer.take(event, int(global_step or 0), walltime):
                    return
            summary = summary.made()
        original(self, summary, global_step, walltime)

    return add_summary
