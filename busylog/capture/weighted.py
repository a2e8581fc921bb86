"""Checks and queues values that are to be reduced, with their weights."""

import math
from collections.abc import Mapping
from typing import Any

from busylog.capture.copies import Copies, Values
from busylog.capture.producer import Producer
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES, gather
from busylog.errors import EventError
from busylog.reduce.windows import Update


def put_update(
    producer: Producer, update: Update, source: object, weight: Any, copies: Copies, prefix: str = ""
) -> None:
    """Only a tracker's values and weights may be vectors."""
    values = update.values
    vectors: Values = {}
    weight_vectors: Values = {}
    gather(source, prefix, values, copies, vectors if update.window else None)
    if type(weight) in (int, float) and 0 <= weight < 1e300:
        update.weights = weight
    else:
        weights: Values = {}
        update.weights = weights
        update.shares_weight = not isinstance(weight, Mapping)
        given, prefix = ({"weight": weight}, "") if update.shares_weight else (weight, prefix)
        gather(given, prefix, weights, copies, weight_vectors if update.window else None)
        for name, number in weights.items():
            if number is not None and not 0 <= number < math.inf:
                raise EventError(f"a weight must be a finite number from 0 up, not {number} for {name!r}")
        if not update.shares_weight and values and weights and weights.keys().isdisjoint(values):
            raise EventError(
                f"the weights are for {sorted(weights)}, and none for the values {sorted(values)}"
            )
    if vectors or weight_vectors:
        _add_vectors(update, vectors, weight_vectors, copies)
    producer.put(update, EVENT_BYTES + VALUE_BYTES * len(values), copies, "the update")


def _add_vectors(update: Update, vectors: Values, weight_vectors: Values, copies: Copies) -> None:
    from busylog.capture.arrays import Array

    for name, data in weight_vectors.items():
        update.weights[name] = weight = Array(name, data)
        if weight.has_negatives_on_the_host:
            raise EventError(f"a weight must be a number from 0 up, and {name!r} has some below")
        copies.add(weight)
    for name, data in vectors.items():
        update.values[name] = vector = Array(name, data)
        key = "weight" if update.shares_weight else name
        weight = update.weights[key] if key in weight_vectors else vector
        if [n for n in weight.shape if n != 1] != [n for n in vector.shape if n != 1]:
            raise EventError(f"{name!r} has shape {vector.shape}, but its weight has shape {weight.shape}")
        copies.add(vector)
