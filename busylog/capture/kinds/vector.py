from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any

from busylog.capture import scalars
from busylog.capture.checks import checked_name, checked_prefix
from busylog.capture.entries import Item
from busylog.capture.kinds.base import Capture, declare
from busylog.capture.kinds.metrics import Reducible, update_for
from busylog.errors import EventError
from busylog.journal.records import Scalars

_checked_names: deque[tuple[str, tuple[str, ...], list[str]]] = deque(maxlen=16)


class Vector(Reducible):
    """A tensor or array of one dimension, with a name for each element. Subscribers get it as `Metrics`."""

    names: Sequence[str]
    data: Any
    step: int | None = None


@declare(Vector)
def take(event: Vector, capture: Capture) -> None:
    from busylog.capture.arrays import Array

    producer, now, axis, weight = capture.producer, capture.time, event.axis, event.weight
    names, copies = _names(event), capture.copies
    copies.add(vector := Array(names[0] if names else "a vector", event.data))
    if vector.shape != (len(names),):
        raise EventError(f"a Vector with {len(names)} names has data of shape {vector.shape}")
    update = update_for(event, capture, step := producer.step_for(event.step, axis))
    if update is not None and not (type(weight) in (int, float) and 0 <= weight < 1e300):
        raise EventError(f"a Vector's weight must be a Python number from 0 up, not {weight!r:.60}")

    def named() -> Item:
        values = scalars.as_stored(dict(zip(names, vector.flat().tolist(), strict=True)))
        if update is None:
            return Scalars(now, axis, step, values)
        update.values, update.weights = values, weight
        return update

    if names:
        producer.put(named, scalars.EVENT_BYTES + scalars.VALUE_BYTES * len(names), copies, "the vector")
    producer.set_step(event.step, axis)


def _names(event: Vector) -> list[str]:
    """Checked once, as they are the same at every step."""
    if isinstance(event.names, str) or not isinstance(event.names, Iterable):
        raise EventError(f"a Vector needs a list of names, not {event.names!r:.60}")
    prefix, given = checked_prefix(event.prefix), tuple(event.names)
    for known_prefix, known, names in _checked_names.copy():
        if known == given and known_prefix == prefix:
            return names
    names = [prefix + checked_name(name) for name in given]
    if len(set(names)) < len(names):
        raise EventError(f"{Counter(names).most_common(1)[0][0]!r} is given twice in one event")
    _checked_names.appendleft((prefix, given, names))
    return names
