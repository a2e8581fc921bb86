from busylog.capture.kinds.base import Capture, Event, Fields, declare
from busylog.errors import EventError


class TensorBoardRecord(Event):
    """A serialised `Event` of TensorBoard's own, written as it is: for a graph, a mesh or another plugin."""

    data: bytes


class _Stored(Fields):
    data: bytes


@declare(TensorBoardRecord, _Stored)
def take(event: TensorBoardRecord, capture: Capture) -> None:
    if not isinstance(event.data, bytes | bytearray | memoryview):
        raise EventError(f"a TensorBoardRecord's data must be bytes, not {type(event.data).__name__}")
    capture.put(_Stored(bytes(event.data)))
