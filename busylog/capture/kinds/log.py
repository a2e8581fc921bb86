from logging import INFO

import msgspec

from busylog._base.text import utf8
from busylog.capture.checks import checked_level, checked_step
from busylog.capture.kinds.base import Capture, Event, Fields, declare, line_text
from busylog.errors import EventError
from busylog.journal.records import Data

STREAMS = ("stdout", "stderr")
"""The `logger` of the lines that `Bus.capture_output` keeps."""


class _Options(Event, kw_only=True):
    level: int | str = 20
    logger: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    shown: bool | None = None
    format: str = ""


class Log(_Options):
    """A line for the console and `log.txt`. `Bus.capture_logging` emits these for you.

    It is read back with the same fields, and `level` as a number.

    Args:
        message: The text.
        level: As in `logging`, by number or by name. From other ranks, only warnings and errors reach the
            writer.
        logger: The name of the logger that it came from.
        file: The source file that it came from.
        line: The line in that file.
        function: The function that it came from.
        shown: Whether the console and `log.txt` show it. By default they do from INFO up.
        format: A format as for `Bus.capture_logging`, or empty for the usual one.
    """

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


@declare(Log, _Stored, outlasts_rewinds=True, is_read_live=True)
def take(event: Log, capture: Capture) -> None:
    level = checked_level(event.level)
    if not isinstance(event.message, str):
        raise EventError(f"a Log's message must be a string, not {type(event.message).__name__}")
    if capture.producer.ranks.writes or level >= capture.producer.lowest_level_sent:
        logger, file, function = (utf8(str(text)) for text in (event.logger, event.file, event.function))
        place = (logger, file, checked_step(event.line), function)
        shown = None if event.shown is None else bool(event.shown)
        capture.put_line(_Stored(line_text(event.message), level, *place, shown, utf8(str(event.format))))


def printed_record(time: float, stream: str, masked: str, rank: int) -> Data:
    """Makes the record of lines that the script has printed, and which so need not be shown again."""
    fields = msgspec.msgpack.encode(_Stored(masked, INFO, stream, shown=False))
    return Data(time, None, None, Log.__name__, msgspec.Raw(fields), rank=rank)


def was_printed(event: Log) -> bool:
    return event.logger in STREAMS and event.shown is False
