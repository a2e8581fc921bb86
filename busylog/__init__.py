"""A training logger for PyTorch that never makes a step wait and never loses a point."""

from busylog.bus import Bus, current
from busylog.errors import (
    BusylogError,
    DeliveryError,
    EventError,
    JournalError,
    ReductionError,
    RunExistsError,
    RunLockedError,
    SubscriberError,
)
from busylog.events import Event, GenericEvent, HParams, Log, Metrics, Rewind, Status, Text, Vector, Video
from busylog.reading import RunReader, read
from busylog.report import Report
from busylog.subscribers.base import Run, Subscriber
from busylog.tracker import Tracker

__all__ = [
    "Bus",
    "BusylogError",
    "DeliveryError",
    "Event",
    "EventError",
    "GenericEvent",
    "HParams",
    "JournalError",
    "Log",
    "Metrics",
    "ReductionError",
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
    "Tracker",
    "Vector",
    "Video",
    "current",
    "read",
]
