"""What the capture of every kind of event shares: the queue, the steps, and the common checks."""

import logging
import math
import numbers
import operator
from collections.abc import Callable
from time import time
from typing import Any

import msgspec

from busylog.capture.inbox import Inbox
from busylog.capture.scalars import checked_name, checked_prefix
from busylog.devices.finding import is_tensor
from busylog.errors import EventError
from busylog.reduce.ranks import Ranks

MAX_STEP = 2**63 - 1
MAX_AXIS_BYTES = 64


def encoded(fields: msgspec.Struct) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(fields))


def full_name(event: Any) -> str:
    return checked_prefix(event.prefix) + checked_name(event.name)


def checked_step(step: Any) -> int:
    if is_tensor(step) and not step.is_cpu:
        raise EventError("a step can't be a device tensor, as reading it would wait for the device")
    try:
        number = int(step) if isinstance(step, float) and step.is_integer() else int(operator.index(step))
    except TypeError:
        raise EventError(f"a step must be a whole number, not {step!r:.80}") from None
    if not 0 <= number <= MAX_STEP:
        raise EventError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


def checked_level(level: object) -> int:
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int) or not 0 <= number < 2**31:
        raise EventError(f"a level must be one of logging's, by name or by number, not {level!r:.80}")
    return int(number)


def checked_time(given: Any) -> float:
    if not isinstance(given, numbers.Real) or not math.isfinite(given):
        raise EventError(f"wall_time must be a number of seconds since the epoch, not {given!r:.80}")
    return float(given) or time()


class Context:
    def __init__(self, inbox: Inbox, session: str, ranks: Ranks) -> None:
        self.inbox, self.session, self.ranks = inbox, session, ranks
        self.steps = inbox.steps
        self._peaks: dict[str, int] = {}
        """Where steps stood before they went back."""
        self.lowest_level_sent = logging.WARNING
        """Of the log lines that a rank sends to the writer."""
        self.before_line: Callable[[], None] = lambda: None
        """Called before each event that becomes a line of text."""

    def highest_step(self, axis: str) -> int:
        return max(self.steps[axis], self._peaks.get(axis, 0))

    def check_axis(self, axis: str) -> None:
        if type(axis) is str and axis in self.steps:
            return
        if checked_name(axis, "an axis") != axis or len(axis.encode()) > MAX_AXIS_BYTES:
            raise EventError(
                f"an axis needs a name of at most {MAX_AXIS_BYTES} bytes of UTF-8, not {axis!r:.80}"
            )
        self.steps.setdefault(str.__str__(axis), 0)

    def resolve_step(self, step: object, axis: str) -> int:
        if axis != "step":
            self.check_axis(axis)
        if step is None:
            return self.steps[axis]
        number = step if type(step) is int and 0 <= step <= MAX_STEP else checked_step(step)
        if number < self.steps[axis]:
            self._peaks[axis] = self.highest_step(axis)
        self.steps[axis] = number
        return number
