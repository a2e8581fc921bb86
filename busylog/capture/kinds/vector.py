from collections.abc import Iterable, Sequence
from typing import Any

from busylog.capture.entries import Item
from busylog.capture.kinds.base import Capture, declare
from busylog.capture.kinds.metrics import Reducible, update_for
from busylog.capture.names import EVENT_BYTES, KnownNames, Names, learn
from busylog.capture.weighted import is_plain_weight
from busylog.errors import EventError
from busylog.journal.layouts import DTYPES
from busylog.journal.records import Row


class Vector(Reducible):
    """A tensor or array of one dimension, with a name for each element. Subscribers get it as `Metrics`."""

    names: Sequence[str]
    data: Any
    step: int | None = None


@declare(Vector)
def take(event: Vector, capture: Capture) -> None:
    from busylog.capture.arrays import Array

    producer, now, axis, weight = capture.producer, capture.time, event.axis, event.weight
    names, copies = _names(event, producer.names), capture.copies
    copies.add(vector := Array(names.full[0] if names.full else "a vector", event.data))
    if vector.shape != (len(names.full),):
        raise EventError(f"a Vector with {len(names.full)} names has data of shape {vector.shape}")
    update = update_for(event, producer, now, step := producer.step_for(event.step, axis))
    if update is not None and not is_plain_weight(weight):
        raise EventError(f"a Vector's weight must be a Python number from 0 up, not {weight!r:.60}")

    def landed() -> Item:
        if update is not None:
            update.names, update.values, update.weights = names.full, vector.flat().tolist(), weight
            return update
        key = (axis, letter := vector.letter)
        layout = names.layouts.get(key) or names.add_layout(key, axis, letter * len(names.full))
        return Row(now, layout, step, vector.flat(DTYPES[letter]).tobytes())

    if names.full:  # Names that the bus has met before take no more memory.
        producer.put(landed, EVENT_BYTES if names.layouts else names.size, copies, "the vector")
    producer.set_step(event.step, axis)


def _names(event: Vector, known: KnownNames) -> Names:
    if isinstance(event.names, str) or not isinstance(event.names, Iterable):
        raise EventError(f"a Vector needs a list of names, not {event.names!r:.60}")
    key = (event.prefix, *event.names)
    try:
        return known[key]
    except (KeyError, TypeError):
        return learn(known, key[0], key[1:])
