"""A training logger for PyTorch that never makes a step wait and never loses a point."""

from busylog.bus import Bus, current
from busylog.errors import (
    BusylogError,
    DeliveryError,
    EventError,
    JournalError,
    RunExistsError,
    RunLockedError,
    SubscriberError,
)
from busylog.events import Event, GenericEvent, HParams, Metrics, Rewind, Status, Text, Video
from busylog.reading import RunReader, read
from busylog.report import Report
from busylog.subscribers.base import Run, Subscriber

__all__ = [
    "Bus",
    "BusylogError",
    "DeliveryError",
    "Event",
    "EventError",
    "GenericEvent",
    "HParams",
    "JournalError",
    "Metrics",
    "Report",
    "Rewind",
    "Run",
    "RunExistsError",
    "RunLockedError",
    "RunReader",
    "Status",
    "Subscriber",
    "SubscriberError",
    "Text",
    "Video",
    "current",
    "read",
]
