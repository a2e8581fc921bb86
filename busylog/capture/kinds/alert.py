from logging import ERROR, WARNING
from typing import Literal

from busylog.capture.checks import checked_level, checked_name
from busylog.capture.kinds.base import Capture, Event, Fields, declare, line_text

AlertLevel = Literal["info", "warning", "error"]


class _Options(Event, kw_only=True):
    level: AlertLevel = "warning"


class Alert(_Options):
    """Something for a person to hear of. It goes to the console, W&B and any `Webhook`, from any rank."""

    title: str
    text: str = ""


class _Stored(Fields):
    title: str
    text: str
    level: AlertLevel


@declare(Alert, _Stored)
def take(event: Alert, capture: Capture) -> None:
    number, title = checked_level(event.level), checked_name(event.title, "an alert's title")
    level: AlertLevel = "error" if number >= ERROR else "warning" if number >= WARNING else "info"
    capture.put_line(_Stored(line_text(title), line_text(str(event.text)), level))
