"""Partial sums, in float64, that combine in any order.

Names that come together stay together, as a group that is added up a row at a time. A group is split into
single names once some of them come without the rest.
"""

import math
import operator
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, cast, get_args

from busylog.errors import EventError

Reduction = Literal["mean", "sum", "min", "max", "last", "rate"]
Group = tuple[str, ...]
"""The name of a reduction, followed by the names of the metrics that it applies to."""
Sum = tuple[list[float], float]
"""A group's values so far, and their weight. For "last", the greater weight wins, then the later sum."""
Sums = dict[Group, Sum]
"""No name is in two groups. Sums are replaced and never changed, so a shallow copy is safe."""
How = Reduction | Mapping[str, Reduction]

_REDUCTIONS = get_args(Reduction)
_COMBINE: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(("mean", "sum", "rate"), operator.add),
    "min": lambda old, new: new if new < old or math.isnan(new) else old,
    "max": lambda old, new: new if new > old or math.isnan(new) else old,
}


def checked_how(how: Any, prefix: str = "") -> How:
    for reduction in how.values() if isinstance(how, Mapping) else [how]:
        if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
            raise EventError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduction!r:.80}")
    return {f"{prefix}{name}": how[name] for name in how} if isinstance(how, Mapping) else cast(How, how)


def of_update(names: Sequence[str], values: Sequence[Any], weights: Any, how: How) -> Sums:
    """`weights` is a dict by name, or one weight for all. Only a mean uses more than whether it is 0."""
    if isinstance(how, str) and type(weights) in (int, float) and set(map(type, values)) == {float}:
        return _of_floats(names, values, weights, how)  # The usual case, and much quicker.
    terms = []
    for name, value in zip(names, values, strict=True):
        weight = weights.get(name, 1) if type(weights) is dict else weights
        reduction = how if isinstance(how, str) else how.get(name, "mean")
        if value is not None and (term := _term(reduction, value, 1 if weight is None else weight)):
            terms.append((name, reduction, *term))
    sums: Sums = {}
    for (reduction, weight), alike in groupby(terms, lambda term: (term[1], term[3])):
        names, _, values, _ = zip(*alike, strict=True)
        sums[reduction, *names] = (list(values), weight)
    return sums


def _of_floats(names: Sequence[str], values: Sequence[float], weight: float, how: str) -> Sums:
    if not weight:
        return {}
    scaled = list(values) if how != "mean" or weight == 1 else [value * weight for value in values]
    return {(how, *names): (scaled, float(weight) if how == "mean" else 0.0)}


def _term(reduction: str, value: Any, weight: Any) -> tuple[float, float] | None:
    if hasattr(value, "snapshot") or hasattr(weight, "snapshot"):
        return _of_vector(reduction, value, weight)
    if not weight:
        return None
    return (_float(value) * float(weight), float(weight)) if reduction == "mean" else (_float(value), 0.0)


def _float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _of_vector(reduction: str, value: Any, weight: Any) -> tuple[float, float] | None:
    import numpy as np

    values, weights = np.broadcast_arrays(np.asarray(value, np.float64), np.asarray(weight, np.float64))
    counts = weights != 0
    if getattr(value, "mask", None) is not None:
        counts &= ~value.mask
    values, weights = values[counts], weights[counts]
    if not values.size:
        return None
    with np.errstate(all="ignore"):
        if reduction == "mean":
            return float((values * weights).sum()), float(weights.sum())
        if not np.ndim(value):  # A scalar beside a vector of weights counts once.
            return float(value), 0.0
        pick: Any = {"min": np.min, "max": np.max, "last": lambda kept: kept[-1]}.get(reduction, np.sum)
        return float(pick(values)), 0.0


def merge(into: Sums, more: Sums, warn: Callable[[str], None], seen: KeysView[str] | None = None) -> None:
    """Adds `more` to `into`. `seen` must include every name in `into`, and saves searching the groups."""
    for group, new in more.items():
        if (old := into.get(group)) is None and seen is not None and seen.isdisjoint(group[1:]):
            into[group] = new
        elif old is None:
            _add_group(into, group, new, warn)
        elif combine := _COMBINE.get(group[0]):
            into[group] = (list(map(combine, old[0], new[0])), old[1] + new[1])
        elif new[1] >= old[1]:
            into[group] = new


def _add_group(into: Sums, group: Group, new: Sum, warn: Callable[[str], None]) -> None:
    singles = dict(_singles(group, new))
    if singles.keys() <= into.keys():  # The group has been split already.
        merge(into, singles, warn)
    elif not (shared := split(into, set(group[1:]))):
        into[group] = new
    else:
        for (reduction, name), each in singles.items():
            if name not in shared:
                into[reduction, name] = each
            elif shared[name] == reduction:
                merge(into, {(reduction, name): each}, warn)
            else:
                warn(
                    f"{name!r} is reduced by both {shared[name]} and {reduction}; the values for "
                    f"{reduction} were left out"
                )


def _singles(group: Group, whole: Sum) -> Iterator[tuple[Group, Sum]]:
    return (((group[0], name), ([value], whole[1])) for name, value in zip(group[1:], whole[0], strict=True))


def split(sums: Sums, names: set[str]) -> dict[str, str]:
    """Splits each group that has any of `names` into single names. Returns those names' reductions."""
    if touched := {group for group in sums if not names.isdisjoint(group[1:])}:
        before = sums.copy()
        sums.clear()
        for group, whole in before.items():
            sums.update(_singles(group, whole) if group in touched else [(group, whole)])
    return {name: group[0] for group in touched for name in group[1:] if name in names}


def take(sums: Sums, names: set[str]) -> Sums:
    """Removes these names' sums, and returns them."""
    reductions = split(sums, names)
    return {group: sums.pop(group) for group in list(sums) if group[1] in reductions}


def names_in(sums: Sums) -> list[str]:
    return [name for group in sums for name in group[1:]]


def ranked(sums: Sums, rank: int) -> Sums:
    """Weights "last" values so that the lowest rank's wins, whatever order the ranks report in."""
    return {group: (each[0], -float(rank)) if group[0] == "last" else each for group, each in sums.items()}


def finish(sums: Sums, seconds: float) -> dict[str, float]:
    results: dict[str, float] = {}
    for (reduction, *names), (values, weight) in sums.items():
        if divisor := weight if reduction == "mean" else seconds if reduction == "rate" else 1:
            results.update(zip(names, [value / divisor for value in values], strict=True))
    return results
