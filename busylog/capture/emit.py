"""What `emit` does: it hands the event to its kind, which checks it, snapshots it and queues it."""

from gc import is_tracked
from time import time

from busylog.capture.checks import MAX_STEP, checked_time
from busylog.capture.copies import Copies
from busylog.capture.entries import Numbers
from busylog.capture.kinds.base import Capture, Event, kind_of
from busylog.capture.kinds.metrics import UNWEIGHTED, Metrics
from busylog.capture.producer import Producer
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES
from busylog.devices.finding import blame_transform

_PLAIN_VALUE_BYTES = VALUE_BYTES + 30


def emit(producer: Producer, event: Event) -> None:
    """The usual event, Python numbers under names seen before, is checked here by three calls into C."""
    if producer.state != "open" and not producer.admits():
        return
    if (
        type(event) is Metrics
        and type(given := event.values) is dict
        and event.prefix is event.reduce is None
        and not is_tracked(values := given.copy())  # So it holds no tensor and no container.
        and producer.plain_names.issuperset(values)
        and event.weight is UNWEIGHTED
        and event.wall_time == 0.0
        and event.axis == "step"
    ):
        last = producer.steps["step"]
        step = last if event.step is None else event.step
        try:
            is_plain = type(sum(values.values(), 0.0)) is float and type(step) is int and last <= step
        except (TypeError, ValueError, OverflowError):
            is_plain = False
        size = EVENT_BYTES + _PLAIN_VALUE_BYTES * len(values)
        if is_plain and step <= MAX_STEP and producer.queue.offer(Numbers(size, values, time(), step)):
            if step > last:
                producer.steps["step"] = step
            return
    take = kind_of(type(event)).take
    now = time() if type(at := event.wall_time) is float and not at else checked_time(at)
    try:
        take(event, Capture(producer, event, now, Copies()))
    except RuntimeError as error:
        blame_transform(error)
        raise
