"""Checks and queues values that are to be reduced, with their weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from busylog.capture.copies import Copies
from busylog.capture.producer import Producer
from busylog.capture.scalars import host_number, snapshot
from busylog.errors import EventError
from busylog.reduce.windows import Update

UNWEIGHTED = 1


def put_update(
    producer: Producer, update: Update, source: object, weight: Any, prefix: object = None
) -> None:
    """Only a tracker's values and weights may be vectors."""
    names, update.values, _, copies = snapshot(producer.names, source, prefix, "", update.window is not None)
    update.names, update.size, update.source = names.full, names.size, producer.name
    if weight is UNWEIGHTED or is_plain_weight(weight):
        update.weights = weight
    else:
        copies = _add_weights(producer, update, weight, prefix, copies)
    if copies or not producer.queue.offer(update, names.size):
        producer.put(update, names.size, copies, "the update")


def is_plain_weight(weight: Any) -> bool:
    return (type(weight) is int or type(weight) is float) and 0 <= weight < 1e300


def _add_weights(
    producer: Producer, update: Update, weight: Any, prefix: object, copies: Copies | None
) -> Copies | None:
    is_shared = not isinstance(weight, Mapping)
    given, prefix = ({"weight": weight}, None) if is_shared else (weight, prefix)
    names, weights, _, more = snapshot(producer.names, given, prefix, "", update.window is not None)
    update.weights, update.weight_names = weights, None if is_shared else names.full
    by_name = dict(zip(names.full, weights, strict=True))
    for name, each in by_name.items():
        if hasattr(each, "has_negatives_on_the_host"):
            if each.has_negatives_on_the_host:
                raise EventError(f"a weight must be a number from 0 up, and {name!r} has some below")
        elif each is not None and not 0 <= (each := host_number(name, each)) < math.inf:
            raise EventError(f"a weight must be a finite number from 0 up, not {each} for {name!r}")
    has_both = _has_any(update.values, copies) and _has_any(weights, more)
    if not is_shared and has_both and by_name.keys().isdisjoint(update.names):
        raise EventError(
            f"the weights are for {sorted(by_name)}, and none for the values {sorted(update.names)}"
        )
    for name, value in zip(update.names, update.values, strict=True) if more and copies else ():
        each = by_name.get("weight" if is_shared else name)
        if _sizes(value) and _sizes(each) and _sizes(value) != _sizes(each):
            raise EventError(f"{name!r} has shape {value.shape}, but its weight has shape {each.shape}")  # type: ignore[union-attr]
    return copies.beside(more) if copies and more else copies or more


def _has_any(values: Sequence[Any], copies: Copies | None) -> bool:
    return copies is not None or any(value is not None for value in values)


def _sizes(value: Any) -> list[int]:
    return [size for size in getattr(value, "shape", ()) if size != 1]
