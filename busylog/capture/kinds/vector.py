from collections.abc import Iterable, Sequence
from typing import Any

from busylog.capture.checks import real
from busylog.capture.entries import Item
from busylog.capture.kinds.base import Capture, declare
from busylog.capture.kinds.metrics import Metrics, Reducible, put_metrics, update_for
from busylog.capture.names import EVENT_BYTES
from busylog.capture.scalars import is_masked
from busylog.capture.weighted import is_plain_weight
from busylog.errors import EventError
from busylog.journal.layouts import DTYPES, layout_of
from busylog.journal.records import Row


class Vector(Reducible):
    """Many scalars in one tensor, which takes one copy however long it is. It is read back as `Metrics`.

    Args:
        names: A name for each element.
        data: A tensor on any device, or an array, of one dimension. Masked elements are skipped.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before each name, with a slash.
        reduce: As for `Metrics`.
        weight: For a mean: a number on the host.
    """

    names: Sequence[str]
    data: Any
    step: int | None = None


@declare(Vector)
def take(event: Vector, capture: Capture) -> None:
    from busylog.capture.arrays import Array

    producer, now, axis, weight = capture.producer, capture.time, event.axis, event.weight
    step, last = producer.step_for(event.step, axis), producer.step_for(None, axis)
    if isinstance(event.names, str) or not isinstance(event.names, Iterable):
        raise EventError(f"a Vector needs a list of names, not {event.names!r:.60}")
    keys = event.names if type(event.names) is list else list(event.names)
    names = producer.names.find(keys, event.prefix, axis)
    copies = capture.copies
    vector = Array(names.full[0] if names.count else "a vector", event.data)
    if vector.shape != (names.count,):
        raise EventError(f"a Vector with {names.count} names has data of shape {vector.shape}")
    update = update_for(event, producer, now, step, last)
    if update is not None and not is_plain_weight(weight):
        number = 0 if is_masked(weight) else real(weight)
        weight = None if number is None else float(number)
        if not is_plain_weight(weight):
            raise EventError(
                f"a Vector's weight must be a number from 0 up, on the host, not {event.weight!r:.60}"
            )
    if vector.mask is not None:  # Its names vary from step to step, as those of a `Metrics` may.
        vector.snapshot(copies)
        cells = zip(names.keys, vector.flat().tolist(), vector.mask, strict=True)
        values = {key: None if is_hidden else number for key, number, is_hidden in cells}
        options: Any = {"axis": axis, "prefix": event.prefix, "reduce": event.reduce, "weight": weight}
        return put_metrics(producer, Metrics(values, event.step, wall_time=event.wall_time, **options))

    def landed() -> Item:
        if update is not None:
            update.names, update.values, update.weights = names.full, vector.flat().tolist(), weight
            return update
        letter, layout = names.usual
        if letter != vector.letter or layout is None:
            layout = layout_of(axis, names.full, vector.letter * names.count)
            names.usual = (vector.letter, layout)
        return Row(now, layout, step, vector.flat(DTYPES[vector.letter]).tobytes())

    size = EVENT_BYTES if names.usual[1] else names.size  # Names that have a layout take no more memory.
    if names.count and vector.is_on_host:
        vector.snapshot(copies)
        producer.put(landed(), size + (4 if update else 1) * vector.size, None, "the vector")
    elif names.count:
        copies.add(vector)
        producer.put(landed, size, copies, "the vector")
    producer.set_step(event.step, axis)
