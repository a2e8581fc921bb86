"""The checks that every kind of event shares."""

import logging
import math
import numbers
import operator
import time
from typing import Any

from busylog.devices.finding import is_tensor
from busylog.errors import EventError
from busylog.text import utf8

MAX_STEP = 2**63 - 1


def checked_name(name: object, what: str = "a name") -> str:
    if not isinstance(name, str) or not name:
        raise EventError(f"{what} must be a string that isn't empty, not {name!r:.80}")
    return utf8(name)


def checked_prefix(prefix: object) -> str:
    if prefix is None or prefix == "":
        return ""
    return checked_name(prefix, "a prefix").removesuffix("/") + "/"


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
    is_left_out = given == 0 and math.copysign(1, given) > 0  # So -0.0 stands for the epoch itself.
    return time.time() if is_left_out else float(given)
