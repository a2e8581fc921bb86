"""The checks that every kind of event shares."""

import logging
import math
import numbers
import operator
from decimal import Decimal
from typing import Any

from busylog._base.text import utf8
from busylog.devices.finding import is_tensor
from busylog.errors import EventError

MAX_STEP = 2**63 - 1


def checked_name(name: object, what: str = "a name") -> str:
    if not isinstance(name, str) or not name:
        raise EventError(f"{what} must be a string that isn't empty, not {name!r:.80}")
    return utf8(name)


def checked_prefix(prefix: object) -> str:
    if prefix is None or prefix == "":
        return ""
    return checked_name(prefix, "a prefix").removesuffix("/") + "/"


def is_sparse(value: Any) -> bool:
    return is_tensor(value) and "sparse" in str(value.layout)


def real(value: Any) -> Any:
    """Returns a finite number of any type, also from a one-element host tensor or array. Otherwise None."""
    if type(value) is float:
        return value if math.isfinite(value) else None
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        value = value.item() if getattr(value, "is_cpu", True) else None
    if isinstance(value, Decimal):
        return value if value.is_finite() else None
    return value if isinstance(value, numbers.Real) and -math.inf < value < math.inf else None  # type: ignore[operator]


def whole(value: Any) -> int | None:
    """Returns an int if the value is a whole number of any type that `real` takes. Otherwise None."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if (number := real(value)) is not None:
        return int(number) if number == int(number) else None
    return operator.index(value) if hasattr(value, "__index__") and not hasattr(value, "shape") else None


def checked_step(step: Any) -> int:
    if is_tensor(step) and not step.is_cpu:
        raise EventError("a step can't be a device tensor, as reading it would wait for the device")
    if (number := whole(step)) is None:
        raise EventError(f"a step must be a whole number, not {step!r:.80}")
    if not 0 <= number <= MAX_STEP:
        raise EventError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


def checked_level(level: object) -> int:
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else whole(level)
    if number is None or not 0 <= number < 2**31:
        raise EventError(f"a level must be one of logging's, by name or by number, not {level!r:.80}")
    return number


def checked_time(given: Any) -> float:
    if (seconds := real(given)) is None:
        raise EventError(f"wall_time must be a number of seconds since the epoch, not {given!r:.80}")
    return float(seconds)
