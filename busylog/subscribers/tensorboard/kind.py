from busylog.capture.kinds.base import Capture, Event, Fields, declare
from busylog.errors import EventError


class TensorBoardRecord(Event):
    """A record in TensorBoard's own format, for a graph, a mesh or another plugin.

    Args:
        data: A serialised `Event` protobuf. It is written, and read back, as it is.
    """

    data: bytes


class _Stored(Fields):
    data: bytes


@declare(TensorBoardRecord, _Stored)
def take(event: TensorBoardRecord, capture: Capture) -> None:
    if not isinstance(event.data, bytes | bytearray | memoryview):
        raise EventError(f"a TensorBoardRecord's data must be bytes, not {type(event.data).__name__}")
    capture.put(_Stored(bytes(event.data)))
