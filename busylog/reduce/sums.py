"""Partial sums, in float64, that combine in any order."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast, get_args

from busylog.errors import EventError

Reduction = Literal["mean", "sum", "min", "max", "last", "rate"]
Sum = tuple[str, float, float]
"""The reduction, the value so far, and its weight. For "last", the greater weight wins, or else the later."""
Sums = dict[str, Sum]
How = Reduction | Mapping[str, Reduction]

_REDUCTIONS = get_args(Reduction)


def checked_how(how: Any, prefix: str = "") -> How:
    for reduction in how.values() if isinstance(how, Mapping) else [how]:
        if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
            raise EventError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduction!r:.80}")
    return {f"{prefix}{name}": how[name] for name in how} if isinstance(how, Mapping) else cast(How, how)


def of_update(values: Mapping[str, Any], weights: Any, how: How) -> Sums:
    """`weights` is a dict by name, or one for all. Outside a mean, it only matters whether one is 0."""
    sums: Sums = {}
    for name, value in values.items():
        weight = weights.get(name, 1) if type(weights) is dict else weights
        reduction = how if isinstance(how, str) else how.get(name, "mean")
        if not (isinstance(value, int | float) and isinstance(weight, int | float)):
            if found := _of_vector(reduction, value, weight):
                sums[name] = found
        elif weight and reduction == "mean":
            sums[name] = (reduction, float(value) * weight, float(weight))
        elif weight:
            sums[name] = (reduction, float(value), 0.0)
    return sums


def _of_vector(reduction: str, value: Any, weight: Any) -> Sum | None:
    import numpy as np

    values, weights = np.broadcast_arrays(np.asarray(value, np.float64), np.asarray(weight, np.float64))
    counts = weights != 0
    values, weights = values[counts], weights[counts]
    if not values.size:
        return None
    with np.errstate(all="ignore"):
        if reduction == "mean":
            return reduction, float((values * weights).sum()), float(weights.sum())
        if not np.ndim(value):  # A scalar beside a vector of weights counts once.
            return reduction, float(value), 0.0
        pick: Any = {"min": np.min, "max": np.max, "last": lambda kept: kept[-1]}.get(reduction, np.sum)
        return reduction, float(pick(values)), 0.0


def merge(into: Sums, more: Sums, warn: Callable[[str], None]) -> None:
    for name, new in more.items():
        old = into.get(name)
        if old is None:
            into[name] = new
            continue
        reduction, value, weight = old
        if reduction != new[0]:
            warn(
                f"{name!r} is reduced by both {reduction} and {new[0]}; the values for {new[0]} were left out"
            )
        elif reduction == "mean" or reduction == "sum" or reduction == "rate":
            into[name] = (reduction, value + new[1], weight + new[2])
        elif reduction == "last":
            into[name] = new if new[2] >= weight else old
        elif math.isnan(new[1]) or (new[1] < value if reduction == "min" else new[1] > value):
            into[name] = new


def ranked(sums: Sums, rank: int) -> Sums:
    """Makes the lowest rank's value the last, whatever order the ranks report in."""
    return {
        name: (how, value, -float(rank) if how == "last" else w) for name, (how, value, w) in sums.items()
    }


def finish(sums: Sums, seconds: float) -> dict[str, float]:
    results = {}
    for name, (reduction, value, weight) in sums.items():
        divisor = weight if reduction == "mean" else seconds if reduction == "rate" else 1
        if divisor:
            results[name] = value / divisor
    return results
