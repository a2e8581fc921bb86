from busylog import masking
from busylog.capture.kinds.base import Fields, OnAxis, declare, full_name, put
from busylog.capture.producer import Producer
from busylog.errors import EventError
from busylog.text import utf8


class _Options(OnAxis, kw_only=True):
    markdown: bool = False


class Text(_Options):
    """A string, shown as typed unless `markdown=True`."""

    name: str
    data: str
    step: int | None = None


class _Stored(Fields):
    name: str
    data: str
    markdown: bool = False


@declare(Text, _Stored)
def take(producer: Producer, event: Text, now: float) -> None:
    name = full_name(event)
    if not isinstance(event.data, str):
        raise EventError(f"the text {name!r} must be a string, not {type(event.data).__name__}")
    put(producer, event, now, _Stored(name, utf8(masking.masked_text(event.data)), bool(event.markdown)))
