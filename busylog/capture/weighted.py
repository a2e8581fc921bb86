"""Checks the weights of values that are to be reduced."""

import math
from collections.abc import Mapping
from types import NoneType
from typing import Any

from busylog.capture.producer import Producer
from busylog.capture.readings import Reading, read
from busylog.capture.scalars import host_number, is_masked
from busylog.devices.finding import is_tensor
from busylog.errors import EventError
from busylog.reduce.windows import Update

UNWEIGHTED = 1


def put_update(producer: Producer, update: Update, given: object, weight: Any, prefix: object = None) -> None:
    is_tracked = update.window is not None  # Only a tracker's values and weights may be vectors.
    axis = "" if is_tracked else update.axis  # So a plan that takes vectors never serves another call.
    reading = read(producer.plans, producer.name, given, prefix, axis, is_tracked)
    reading.update = update
    if weight is UNWEIGHTED or is_plain_weight(weight):
        update.weights = weight
    else:
        is_shared = not isinstance(weight, Mapping)
        by_name, prefix = ({"weight": weight}, None) if is_shared else (weight, prefix)
        weights = read(producer.plans, producer.name, by_name, prefix, axis, is_tracked)
        if weights.plan.has_gaps and NoneType in map(type, weights.values):
            weights = read(producer.plans, producer.name, _masked_as_zero(by_name), prefix, axis, is_tracked)
        _check_weights(reading, weights, is_shared)
        update.weight_names = None if is_shared else weights.plan.names
        reading.weights, reading.size = weights, reading.size + weights.size
        reading.has_copies |= weights.has_copies
    producer.queue.add(reading, "the update")


def _masked_as_zero(weight: Any) -> Any:
    """A masked weight leaves its value out, as in `np.ma.average`. None would weigh 1."""
    if isinstance(weight, Mapping):
        return {key: _masked_as_zero(each) for key, each in weight.items()}
    return 0 if is_masked(weight) else weight


def is_plain_weight(weight: Any) -> bool:
    return (type(weight) is int or type(weight) is float) and 0 <= weight < 1e300


def _check_weights(values: Reading, weights: Reading, is_shared: bool) -> None:
    names = values.plan.names
    by_name: dict[str, Any] = dict(zip(weights.plan.names, weights.values, strict=True))
    for name, each in by_name.items():
        if hasattr(each, "has_negatives_on_the_host"):
            if each.has_negatives_on_the_host:
                raise EventError(f"a weight must be a number from 0 up, and {name!r} has some below")
        elif each is not None and not is_tensor(each):
            number = host_number(name, each)
            if not 0 <= number < math.inf:
                raise EventError(f"a weight must be a finite number from 0 up, not {number} for {name!r}")
    if not is_shared and _has_any(values) and _has_any(weights) and by_name.keys().isdisjoint(names):
        raise EventError(f"the weights are for {sorted(by_name)}, and none for the values {sorted(names)}")
    if values.plan.arrays and weights.plan.arrays:
        for name, value in zip(names, values.values, strict=True):
            each = by_name.get("weight" if is_shared else name)
            if _sizes(value) and _sizes(each) and _sizes(value) != _sizes(each):
                raise EventError(f"{name!r} has shape {value.shape}, but its weight has shape {each.shape}")  # type: ignore[union-attr]


def _has_any(reading: Reading) -> bool:
    return any(value is not None for value in reading.values)


def _sizes(value: Any) -> list[int]:
    return [size for size in getattr(value, "shape", ()) if size != 1]
