"""Routes the standard `logging` module through a bus."""

import logging
import sys
from collections.abc import Callable

from busylog.events import Event, Log
from busylog.text import printable


class _BusHandler(logging.Handler):
    def __init__(self, emit: Callable[[Event], None], level: int) -> None:
        super().__init__(level)
        self._emit = emit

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


def capture(logger: logging.Logger, level: int, emit: Callable[[Event], None]) -> Callable[[], None]:
    """Takes the place of the logger's console handlers, and returns the call that puts them back."""
    handler, before = _BusHandler(emit, level), list(logger.handlers)
    own_level, propagates = logger.level, logger.propagate
    logger.handlers = [*(each for each in before if not _prints_to_console(each)), handler]
    logger.propagate = False
    if logger.getEffectiveLevel() > level:
        logger.setLevel(level)

    def restore() -> None:
        kept = [each for each in before if each in logger.handlers or _prints_to_console(each)]
        logger.handlers = [*kept, *(each for each in logger.handlers if each not in (handler, *before))]
        logger.propagate = propagates
        logger.setLevel(own_level)

    return restore
