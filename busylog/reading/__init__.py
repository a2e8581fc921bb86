"""Reads runs back from their journals, live or finished, without torch."""

from busylog.reading.attempts import Attempt
from busylog.reading.run import MetricSummary, RunReader, read
from busylog.reading.runs import Runs, read_all

__all__ = ["Attempt", "MetricSummary", "RunReader", "Runs", "read", "read_all"]
