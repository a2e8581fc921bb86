"""Errors that busylog raises, and the warnings that it gives instead of raising."""

from __future__ import annotations

import errno
import logging
from collections.abc import Hashable
from typing import TYPE_CHECKING

from busylog.text import printable

if TYPE_CHECKING:
    from busylog.report import Report

logger = logging.getLogger("busylog")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class BusylogError(Exception):
    """The base of every error that busylog raises itself."""


class EventError(BusylogError, TypeError, ValueError):
    """An event can't be logged as it was given. Nothing of it was logged."""


class SubscriberError(BusylogError, TypeError, ValueError):
    """A subscriber can't be used as it was given."""


class RunExistsError(BusylogError, FileExistsError):
    """The folder holds a run, and `if_exists="error"` was asked for."""


class RunLockedError(BusylogError):
    """Another process is writing to the run."""


class JournalError(BusylogError):
    """There is no journal, or it is in a format that this version can't read."""


class DeliveryError(BusylogError):
    """A strict bus could not deliver everything. `report` has the figures."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return "; ".join(self.report.problems)


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs busylog's `{extra}` extra: run `pip install '.[{extra}]'` in busylog's checkout"


class Warner:
    """Warns through the `busylog` logger, once for each cause."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def __call__(self, message: str, cause: Hashable = None) -> None:
        key = message if cause is None else cause
        if key not in self._given:
            self._given.add(key)
            logger.warning("busylog: %s", printable(message, keep="\n"))
