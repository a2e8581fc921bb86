"""What `emit` does: it hands the event to its kind, which checks it, snapshots it and queues it."""

from time import time

from busylog.capture.checks import checked_time
from busylog.capture.copies import Copies
from busylog.capture.kinds.base import Capture, Event, kind_of
from busylog.capture.kinds.metrics import Metrics, put_metrics
from busylog.capture.producer import Producer
from busylog.devices.finding import blame_transform


def emit(producer: Producer, event: Event) -> None:
    if producer.state != "open" and not producer.admits():
        return
    try:
        at = event.wall_time
    except AttributeError:
        at = 0.0  # `kind_of` will say what is wrong.
    now = time() if type(at) is float and not at else checked_time(at)
    try:
        if type(event) is Metrics:  # As its kind would do, but a `Capture` takes a third of the time again.
            put_metrics(producer, event, now)
        else:
            kind_of(type(event)).take(event, Capture(producer, event, now, Copies()))
    except RuntimeError as error:
        blame_transform(error)
        raise
