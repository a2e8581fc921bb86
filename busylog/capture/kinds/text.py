import msgspec

from busylog._base import masking
from busylog._base.text import utf8
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError
from busylog.journal.records import Data


class Text(Named, kw_only=True):
    """A piece of text at a step, such as a model's sample.

    Args:
        name: Its name.
        data: A string.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        markdown: Whether TensorBoard renders it. By default it is shown as typed.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: The string.
        markdown: As given.
    """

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
    capture.put(_Stored(name, utf8(masking.masked_sample(event.data)), bool(event.markdown)))


def text_record(time: float, name: str, text: str, axis: str, step: int) -> Data:
    """For the bus's own thread."""
    fields = _Stored(name, utf8(masking.masked_text(text)))
    return Data(time, axis, step, Text.__name__, msgspec.Raw(msgspec.msgpack.encode(fields)))
