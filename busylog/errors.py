"""Errors that busylog raises."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from busylog.report import Report


DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class BusylogError(Exception):
    """The base of every error that busylog raises itself."""


class EventError(BusylogError, TypeError, ValueError):
    """An event can't be logged as it was given. Nothing of it was logged."""


class SubscriberError(BusylogError, TypeError, ValueError):
    """A subscriber can't be used as it was given."""


class ConfigError(BusylogError, ValueError):
    """A config can't be loaded, or doesn't describe a bus."""


class RunExistsError(BusylogError, FileExistsError):
    """The folder holds a run, and `if_exists="error"` was asked for."""


class RunLockedError(BusylogError):
    """Another process is writing to the run."""


class JournalError(BusylogError):
    """There is no journal, or it is in a format that this version can't read."""


class ReductionError(BusylogError):
    """A tracker's averages over the ranks could not be had."""


class DeliveryError(BusylogError):
    """A strict bus could not deliver everything.

    Attributes:
        report: The `Report`, with the problems and the figures.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return "; ".join(self.report.problems)


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs busylog's `{extra}` extra: run `pip install '.[{extra}]'` in busylog's checkout"
