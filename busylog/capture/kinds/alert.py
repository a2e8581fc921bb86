from logging import ERROR, WARNING
from typing import Literal

import msgspec

from busylog.capture.checks import checked_level, checked_name, checked_step
from busylog.capture.kinds.base import Capture, Event, Fields, declare, line_text
from busylog.journal.records import Data

AlertLevel = Literal["info", "warning", "error"]


class _Options(Event, kw_only=True):
    level: AlertLevel = "warning"
    step: int | None = None
    axis: str = "step"


class Alert(_Options):
    """Something for a person to hear of. It goes to the console, `log.txt`, W&B and any `Webhook`.

    Any rank may emit one. It is read back with the same fields.

    Args:
        title: The headline.
        text: The rest.
        level: "info", "warning" or "error".
        step: The step that it is about. If given, each flight recorder logs the steps that led up to it.
        axis: The counter that `step` is on.
    """

    title: str
    text: str = ""


class _Stored(Fields):
    title: str
    text: str
    level: AlertLevel
    step: int | None = None
    axis: str = "step"


@declare(Alert, _Stored, outlasts_rewinds=True, is_alarm=True)
def take(event: Alert, capture: Capture) -> None:
    number, title = checked_level(event.level), checked_name(event.title, "an alert's title")
    level: AlertLevel = "error" if number >= ERROR else "warning" if number >= WARNING else "info"
    axis = checked_name(event.axis, "an axis")
    step = None if event.step is None else checked_step(event.step)
    capture.put_line(_Stored(line_text(title), line_text(str(event.text)), level, step, axis))


def alert_record(
    time: float, title: str, text: str, axis: str, step: int | None, level: AlertLevel = "error"
) -> Data:
    """Makes the record of something that the bus's own thread has found."""
    fields = _Stored(line_text(title), line_text(text), level, step, axis)
    return Data(time, None, None, Alert.__name__, msgspec.Raw(msgspec.msgpack.encode(fields)))


def add_to(alert: Data, text: str) -> None:
    if text:
        fields = msgspec.msgpack.decode(alert.fields, type=_Stored)
        fields.text = line_text((fields.text + text).lstrip())
        alert.fields = msgspec.Raw(msgspec.msgpack.encode(fields))


def subject_of(alert: Data) -> tuple[str, int] | None:
    """Gives the axis and step that an alert is about, if it has a step."""
    fields = msgspec.msgpack.decode(alert.fields, type=_Stored)
    return None if fields.step is None else (fields.axis, fields.step)


def titled(alert: Alert) -> str:
    """The title, after the rank unless that is 0."""
    return f"[rank {alert.rank}] {alert.title}" if alert.rank else alert.title
