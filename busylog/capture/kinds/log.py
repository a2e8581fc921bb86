from busylog.capture.checks import checked_level, checked_step
from busylog.capture.kinds.base import Event, Fields, declare, line_text, put_line
from busylog.capture.producer import Producer
from busylog.errors import EventError
from busylog.text import utf8


class _Options(Event, kw_only=True):
    level: int | str = 20
    """As in `logging`, by number or by name. Subscribers get the number."""
    logger: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    shown: bool | None = None
    """Whether the console and the text log show it. By default they do from INFO up."""
    format: str = ""


class Log(_Options):
    """A line of text. Other ranks' warnings and errors reach the writer."""

    message: str


class _Stored(Fields):
    message: str
    level: int
    logger: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    shown: bool | None = None
    format: str = ""


@declare(Log, _Stored)
def take(producer: Producer, event: Log, now: float) -> None:
    level = checked_level(event.level)
    if not isinstance(event.message, str):
        raise EventError(f"a Log's message must be a string, not {type(event.message).__name__}")
    if producer.ranks.writes or level >= producer.lowest_level_sent:
        message, line = line_text(event.message), checked_step(event.line)
        shown = None if event.shown is None else bool(event.shown)
        logger, file, function, form = map(
            utf8, map(str, (event.logger, event.file, event.function, event.format))
        )
        put_line(producer, event, now, _Stored(message, level, logger, file, line, function, shown, form))
