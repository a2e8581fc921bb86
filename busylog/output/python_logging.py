"""Routes the standard `logging` module through a bus."""

import logging
import sys
from collections.abc import Callable

from busylog._base.text import printable
from busylog.capture.emit import emit
from busylog.events import Log
from busylog.runtime.session import Session
from busylog.subscribers.console import Console
from busylog.subscribers.console.wording import DEFAULT_FORMAT
from busylog.subscribers.subscription import Subscription


class _BusHandler(logging.Handler):
    def __init__(self, session: Session, level: int, shown_from: int, form: str) -> None:
        super().__init__(level)
        self._session, self._shown_from, self._form = session, shown_from, form

    def handle(self, record: logging.LogRecord) -> bool:
        """Takes no lock, as the bus needs none, and `emit` may wait for room."""
        try:
            text = self.format(record)
            if record.name == "busylog":  # busylog's own warning may be that the bus is stuck.
                print(printable(text, keep="\n"), file=sys.stderr)
            else:
                line = Log(
                    text,
                    level=record.levelno,
                    logger=record.name,
                    file=record.pathname,
                    line=record.lineno or 0,
                    function=record.funcName or "",
                    shown=record.levelno >= self._shown_from,
                    format="" if self._form == DEFAULT_FORMAT else self._form,
                    wall_time=record.created,
                )
                emit(self._session.producer.get(), line)
        except Exception:
            self.handleError(record)
        return True


def _prints_to_console(handler: logging.Handler) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_stream = isinstance(handler, logging.StreamHandler) and handler.stream in streams
    return is_stream or type(handler).__name__ == "RichHandler"


class _PassingOn(logging.Handler):
    """Passes a line to the handlers further up, as propagation would, except those that would show it."""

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


def _capture(logger: logging.Logger, to_bus: _BusHandler) -> Callable[[], None]:
    """Takes the place of the console handlers on a line's way, and returns the call that puts them back."""
    ours, level = [to_bus, _PassingOn(logger)], to_bus.level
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
            kept = [one for one in handlers if one in each.handlers or _prints_to_console(one)]
            each.handlers = kept + [one for one in each.handlers if one not in (*ours, *handlers)]
        logger.propagate = propagates
        logger.setLevel(own_level)

    return restore


def capture(
    session: Session, given: logging.Logger | str | None, own: int, others: int, form: str, *, prints: bool
) -> None:
    """`own` is the lowest level that is shown from the writer, and `others` from other ranks.

    Unless it `prints`, that is left to the owner's console, which a child process shares.
    """
    logger, trainer = (
        given if isinstance(given, logging.Logger) else logging.getLogger(given),
        session.trainer,
    )
    if prints and not any(isinstance(each.subscriber, Console) for each in session.subscriptions):
        (console := Console()).accepts = (Log,)
        session.subscribe(Subscription.checked(console, session.run_dir, session.subscriptions))
    trainer.lowest_level_sent = min(others, logging.WARNING)
    lowest, shown_from = (own, own) if trainer.ranks.writes else (trainer.lowest_level_sent, others)
    session.undo_at_close.pop(logger, lambda: None)()
    session.undo_at_close[logger] = _capture(logger, _BusHandler(session, lowest, shown_from, form))
