import struct
from collections.abc import Mapping, Sequence
from functools import partial
from time import time
from typing import Any, get_args

from busylog.capture.checks import MAX_STEP, checked_prefix, checked_step, checked_time
from busylog.capture.copies import Copies
from busylog.capture.kinds.base import Capture, OnAxis, declare
from busylog.capture.names import EVENT_BYTES, Names
from busylog.capture.producer import Producer
from busylog.capture.scalars import packed, snapshot
from busylog.capture.weighted import UNWEIGHTED, put_update
from busylog.errors import EventError
from busylog.journal.records import Row, Span
from busylog.reduce.reducer import REDUCED, TRAINER
from busylog.reduce.sums import Reduction, checked_how
from busylog.reduce.windows import Update

_NOW = OnAxis().wall_time
_OF_A_STEP = frozenset(get_args(Reduction)) - {"rate"}


class Reducible(OnAxis, kw_only=True):
    reduce: Reduction | Mapping[str, Reduction] | None = None
    """Combines every value of a name at the step: over repeats, and over ranks."""
    weight: Any = UNWEIGHTED


class _Options(Reducible, kw_only=True):
    partial: bool = False
    """Set by the bus on values that were combined without some ranks."""
    note: str | None = None
    """Set by the bus on a tracker's averages, to the note given or else to an empty string."""
    span: Span | None = None
    """Set by the bus on a timer's values."""
    detail: bool = False
    """Set by the bus on a model watcher's values, which have a name for each layer."""


# Batches of these, if the collector tracked them, would set off full collections in the trainer.
class Metrics(_Options, gc=False):
    """Named scalars: Python or NumPy numbers, or tensors of one element on any device.

    Nested mappings and `prefix` are joined to names with a slash. None is skipped.
    """

    values: Mapping[str, Any]
    step: int | None = None


@declare(Metrics)
def take(event: Metrics, capture: Capture) -> None:
    put_metrics(capture.producer, event)


def put_metrics(producer: Producer, event: Metrics) -> None:
    """Each check is a quick test first, and a call only if that fails: a call costs a twentieth of it all."""
    if producer.state != "open" and not producer.admits():
        return
    now, axis, step = event.wall_time, event.axis, event.step
    now = time() if now is _NOW else checked_time(now)
    try:
        last = producer.steps[axis]
    except (KeyError, TypeError):
        last = producer.step_for(None, axis)
    if step is None:
        step = last
    elif type(step) is not int or not 0 <= step <= MAX_STEP:
        step = checked_step(step)
    if (event.reduce is not None or event.weight is not UNWEIGHTED) and (
        update := update_for(event, producer, now, step, last)
    ):
        put_update(producer, update, event.values, event.weight, event.prefix)
    else:
        names, values, layout, copies = snapshot(producer.names, event.values, event.prefix, axis)
        try:
            data = layout.pack(*values) if layout is not None and producer.name == TRAINER else None
        except struct.error:  # An integer has 64 bits or more.
            data = None
        if data is None or not producer.queue.offer(Row(now, layout, step, data), EVENT_BYTES + len(data)):  # type: ignore[arg-type]
            _put_in_full(producer, names, values, copies, now, step)
    if step < last:
        producer.move_to(step, axis)
    elif event.step is not None:
        producer.steps[axis] = step


def _put_in_full(
    producer: Producer, names: Names, values: Sequence[Any], copies: Copies | None, now: float, step: int
) -> None:
    """For names or types that are new, values on a device, a subscriber's event, or a filling queue."""
    if copies:
        copies.optional = True
        producer.put(partial(packed, names, values, now, step), names.size, copies)
    elif row := packed(names, values, now, step):
        producer.put(row, names.size)


def update_for(event: Reducible, producer: Producer, now: float, step: int, last: int) -> Update | None:
    """An update with no values yet, if the event asks for a reduction. `last` is the present step."""
    if (how := event.reduce) is None:
        if type(event.weight) is not int or event.weight != 1:
            raise EventError('a weight needs a reduction, such as reduce="mean"')
        return None
    if type(how) is not str or how not in _OF_A_STEP:
        how = checked_how(how, checked_prefix(event.prefix))
        if "rate" in ([how] if isinstance(how, str) else how.values()):
            raise EventError('a step has no duration, so reduce="rate" needs a tracker')
    producer.last_steps[REDUCED][axis := event.axis] = step
    highest = step if step >= last and not producer.peaks else max(step, producer.highest_step(axis))
    return Update(how, None, now, axis, step, highest)
