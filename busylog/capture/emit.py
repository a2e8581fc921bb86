"""What `emit` does: it hands the event to its kind, which checks it, snapshots it and queues it."""

from time import time

from busylog.capture.checks import checked_time
from busylog.capture.copies import Copies
from busylog.capture.kinds.base import Capture, Event, kind_of
from busylog.capture.producer import Producer


def emit(producer: Producer, event: Event) -> None:
    if producer.admits():
        take = kind_of(type(event)).take
        now = time() if event.wall_time is None else checked_time(event.wall_time)
        take(event, Capture(producer, event, now, Copies()))
