"""What `emit` does: it hands the event to its kind, which checks it, snapshots it and queues it."""

import math
import numbers
from gc import is_tracked
from time import time
from typing import Any

from busylog.capture.checks import MAX_STEP
from busylog.capture.copies import Copies
from busylog.capture.entries import Numbers
from busylog.capture.kinds.base import Capture, Event, kind_of
from busylog.capture.kinds.metrics import UNWEIGHTED, Metrics
from busylog.capture.producer import Producer
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES
from busylog.devices.finding import blame_transform
from busylog.errors import EventError

_PLAIN_VALUE_BYTES = VALUE_BYTES + 30


def emit(producer: Producer, event: Event) -> None:
    """The usual event, Python numbers under names seen before, is checked here by three calls into C."""
    if producer.state != "open" and not producer.admits():
        return
    if type(event) is Metrics:
        values: Any = event.values
        step, steps = event.step, producer.steps
        if (
            type(values) is dict
            and not is_tracked(values := values.copy())  # So it holds no tensor and no container.
            and producer.plain_names.issuperset(values)
            and event.prefix is event.reduce is None
            and event.weight is UNWEIGHTED
            and event.wall_time == 0.0
            and type(step) is int
            and steps["step"] <= step <= MAX_STEP
            and event.axis == "step"
            and values
        ):
            try:
                is_plain = type(sum(values.values(), 0.0)) is float
            except (TypeError, ValueError, OverflowError):
                is_plain = False
            size = EVENT_BYTES + _PLAIN_VALUE_BYTES * len(values)
            if is_plain and producer.queue.offer(Numbers(size, values, time(), step)):
                steps["step"] = step
                return
    if not isinstance(event, Event):
        raise EventError(
            f"emit takes an event, such as Metrics({{'loss': loss}}, step), not {type(event).__name__}"
        )
    given = event.wall_time
    if (type(given) is not float and not isinstance(given, numbers.Real)) or not math.isfinite(given):
        raise EventError(f"wall_time must be a number of seconds since the epoch, not {given!r:.80}")
    try:
        kind_of(type(event)).take(event, Capture(producer, event, float(given) or time(), Copies()))
    except RuntimeError as error:
        blame_transform(error)
        raise
