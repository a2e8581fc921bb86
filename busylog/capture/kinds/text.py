from busylog import masking
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError
from busylog.text import utf8


class Text(Named, kw_only=True):
    """A string, shown as typed unless `markdown=True`."""

    markdown: bool = False


class _Stored(Fields):
    name: str
    data: str
    markdown: bool = False


@declare(Text, _Stored)
def take(event: Text, capture: Capture) -> None:
    name = capture.name
    if not isinstance(event.data, str):
        raise EventError(f"the text {name!r} must be a string, not {type(event.data).__name__}")
    capture.producer.queue.size_of_record(len(event.data), f"the text {name!r}")  # Before it is copied.
    capture.put(_Stored(name, utf8(masking.masked_text(event.data)), bool(event.markdown)))
