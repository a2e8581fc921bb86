"""Routes the standard `logging` module through a bus."""

import logging
import sys
from collections.abc import Callable

from busylog.events import Event, Log
from busylog.runtime.session import Session
from busylog.subscribers.console import Console
from busylog.subscribers.console.wording import DEFAULT_FORMAT
from busylog.subscribers.subscription import Subscription
from busylog.text import printable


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


def capture_logging(
    session: Session, logger: logging.Logger, shown_from: int, form: str, emit: Callable[[Event], None]
) -> None:
    trainer, others = session.trainer, session.subscriptions
    if not any(isinstance(each.subscriber, Console) for each in others):
        (console := Console()).accepts = (Log,)
        session.subscribe(Subscription.checked(console, session.run_dir, others))
    trainer.on_line()
    trainer.lowest_level_sent = sent_from = min(shown_from, logging.WARNING)
    session.undo_at_close.pop(logger, lambda: None)()
    lowest = shown_from if trainer.ranks.writes else sent_from
    session.undo_at_close[logger] = _capture(logger, lowest, shown_from, form, emit)
