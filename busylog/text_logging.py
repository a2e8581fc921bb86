"""Routes the standard `logging` module through a bus, and sees that its lines have somewhere to go."""

import logging
import sys
from collections.abc import Callable
from typing import TypeVar

from busylog.capture.intake import Intake
from busylog.events import Event, Log
from busylog.runtime.loop import Runtime
from busylog.subscribers import Console, Subscriber, TextLog
from busylog.subscribers.lines import DEFAULT_FORMAT
from busylog.text import printable

S = TypeVar("S", bound=Subscriber)


class _BusHandler(logging.Handler):
    def __init__(self, emit: Callable[[Event], None], level: int, shown_from: int, form: str) -> None:
        super().__init__(level)
        self._emit, self._shown_from, self._form = emit, shown_from, "" if form == DEFAULT_FORMAT else form

    def handle(self, record: logging.LogRecord) -> bool:
        """Takes no lock, as the bus needs none, and `emit` may wait for room."""
        try:
            text = self.format(record)
            if record.name == "busylog":  # It may be saying that the bus is stuck.
                print(printable(text, keep="\n"), file=sys.stderr)
            else:
                self._emit(
                    Log(
                        text,
                        level=record.levelno,
                        logger=record.name,
                        file=record.pathname,
                        line=record.lineno or 0,
                        function=record.funcName or "",
                        shown=record.levelno >= self._shown_from,
                        format=self._form,
                        wall_time=record.created,
                    )
                )
        except Exception:
            self.handleError(record)
        return True


def _prints_to_console(handler: logging.Handler) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_stream = isinstance(handler, logging.StreamHandler) and handler.stream in streams
    return is_stream or type(handler).__name__ == "RichHandler"


class _PassingOn(logging.Handler):
    """Gives a line to the handlers further up, as propagation would, but for those that print it."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger, self._propagates = logger, logger.propagate

    def handle(self, record: logging.LogRecord) -> bool:
        above = self._logger.parent if self._propagates else None
        while above is not None:
            for handler in above.handlers:
                is_shown = _prints_to_console(handler) or isinstance(handler, _BusHandler)
                if not is_shown and record.levelno >= handler.level:
                    handler.handle(record)
            above = above.parent if above.propagate else None
        return True


def _reaches(source: logging.Logger | None, logger: logging.Logger) -> bool:
    while source is not None and source is not logger:
        source = source.parent if source.propagate else None
    return source is logger


def _capture(
    logger: logging.Logger, level: int, shown_from: int, form: str, emit: Callable[[Event], None]
) -> Callable[[], None]:
    """Takes the place of the console handlers on a line's way, and returns the call that puts them back."""
    ours = [_BusHandler(emit, level, shown_from, form), _PassingOn(logger)]
    everyone = [logging.root, *logging.root.manager.loggerDict.values()]
    before = {
        each: list(each.handlers)
        for each in everyone
        if isinstance(each, logging.Logger) and _reaches(each, logger)
    }
    own_level, propagates = logger.level, logger.propagate
    for each, handlers in before.items():
        each.handlers = [handler for handler in handlers if not _prints_to_console(handler)]
    logger.handlers, logger.propagate = [*logger.handlers, *ours], False
    if logger.getEffectiveLevel() > level:
        logger.setLevel(level)

    def restore() -> None:
        for each, handlers in before.items():
            kept = [
                handler for handler in handlers if handler in each.handlers or _prints_to_console(handler)
            ]
            each.handlers = [
                *kept,
                *(handler for handler in each.handlers if handler not in (*ours, *handlers)),
            ]
        logger.propagate = propagates
        logger.setLevel(own_level)

    return restore


class Lines:
    """A bus's captured loggers, and its log.txt, which keeps what a console says from the first line on."""

    def __init__(self, runtime: Runtime, intake: Intake, subscribe: Callable[[Subscriber], None]) -> None:
        self._runtime, self._intake, self._subscribe = runtime, intake, subscribe
        self._restore: dict[logging.Logger, Callable[[], None]] = {}
        intake.before_line = self._keep_in_a_file

    def capture(
        self, logger: logging.Logger, shown_from: int, form: str, emit: Callable[[Event], None]
    ) -> None:
        if self._subscribed(Console) is None:
            console = Console()
            console.accepts = (Log,)
            self._subscribe(console)
        self._keep_in_a_file()
        self._intake.lowest_level_sent = sent_from = min(shown_from, logging.WARNING)
        self._restore.pop(logger, lambda: None)()
        lowest = shown_from if self._intake.ranks.writes else sent_from
        self._restore[logger] = _capture(logger, lowest, shown_from, form, emit)

    def release_loggers(self) -> None:
        while self._restore:
            self._restore.popitem()[1]()

    def _subscribed(self, kind: type[S]) -> S | None:
        subscribers = (worker.subscriber for worker in list(self._runtime.workers.values()))
        return next((each for each in subscribers if isinstance(each, kind)), None)

    def _keep_in_a_file(self) -> None:
        if self._runtime.closing is not None or (console := self._subscribed(Console)) is None:
            return
        self._intake.before_line = lambda: None
        if self._runtime.run_dir is not None and self._subscribed(TextLog) is None:
            wording = console._wording
            self._subscribe(TextLog(every=wording.every, names=wording.names, hide=wording.hide))
