"""A training logger for PyTorch that doesn't make a step wait, and keeps a run's points through crashes."""

import importlib.util

if importlib.util.find_spec("fcntl") is None:
    raise ImportError("Windows is not supported: busylog needs Linux or another POSIX system, such as WSL")

from busylog.bus import Bus, current
from busylog.config.loading import load_config
from busylog.config.tree import Config
from busylog.errors import (
    BusylogError,
    ConfigError,
    DeliveryError,
    EventError,
    JournalError,
    ReductionError,
    RunExistsError,
    RunLockedError,
    SubscriberError,
)
from busylog.events import (
    Alert,
    Audio,
    Bins,
    Event,
    File,
    GenericEvent,
    Histogram,
    HParams,
    Image,
    Log,
    Metrics,
    Progress,
    Rewind,
    Status,
    Table,
    Text,
    Vector,
    Video,
)
from busylog.forks import fork
from busylog.model.watcher import ModelWatcher
from busylog.reading import Attempt, MetricSummary, RunReader, Runs, read, read_all
from busylog.report import Report
from busylog.subscribers.base import Run, Subscriber
from busylog.tracker import Tracker

__all__ = [
    "Alert",
    "Attempt",
    "Audio",
    "Bins",
    "Bus",
    "BusylogError",
    "Config",
    "ConfigError",
    "DeliveryError",
    "Event",
    "EventError",
    "File",
    "GenericEvent",
    "HParams",
    "Histogram",
    "Image",
    "JournalError",
    "Log",
    "MetricSummary",
    "Metrics",
    "ModelWatcher",
    "Progress",
    "ReductionError",
    "Report",
    "Rewind",
    "Run",
    "RunExistsError",
    "RunLockedError",
    "RunReader",
    "Runs",
    "Status",
    "Subscriber",
    "SubscriberError",
    "Table",
    "Text",
    "Tracker",
    "Vector",
    "Video",
    "current",
    "fork",
    "load_config",
    "read",
    "read_all",
]
