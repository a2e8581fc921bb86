from collections.abc import Mapping
from typing import Any, get_args

from busylog.capture.checks import checked_prefix
from busylog.capture.entries import Numbers
from busylog.capture.kinds.base import Capture, OnAxis, declare
from busylog.capture.producer import Producer
from busylog.capture.scalars import snapshot
from busylog.capture.weighted import put_update
from busylog.errors import EventError
from busylog.journal.records import Span
from busylog.reduce.reducer import REDUCED
from busylog.reduce.sums import Reduction, checked_how
from busylog.reduce.windows import Update

UNWEIGHTED = 1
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


# Batches of these, if the collector tracked them, would set off full collections in the trainer.
class Metrics(_Options, gc=False):
    """Named scalars: Python or NumPy numbers, or tensors of one element on any device.

    Nested mappings and `prefix` are joined to names with a slash. None is skipped.
    """

    values: Mapping[str, Any]
    step: int | None = None


@declare(Metrics)
def take(event: Metrics, capture: Capture) -> None:
    put_metrics(capture.producer, event, capture.time)


def put_metrics(producer: Producer, event: Metrics, now: float) -> None:
    axis = event.axis
    step = producer.step_for(event.step, axis)
    if (event.reduce is not None or event.weight is not UNWEIGHTED) and (
        update := update_for(event, producer, now, step)
    ):
        put_update(producer, update, event.values, event.weight, event.prefix)
    else:
        names, values, copies = snapshot(producer.names, event.values, event.prefix)
        if copies:
            copies.optional = True
        if values:
            producer.queue.put_numbers(
                Numbers(names.size, producer.name, names, values, now, axis, step), copies
            )
    if event.step is not None:
        producer.move_to(step, axis)


def update_for(event: Reducible, producer: Producer, now: float, step: int) -> Update | None:
    """An update with no values yet, if the event asks for a reduction."""
    if (how := event.reduce) is None:
        if type(event.weight) is not int or event.weight != 1:
            raise EventError('a weight needs a reduction, such as reduce="mean"')
        return None
    if type(how) is not str or how not in _OF_A_STEP:
        how = checked_how(how, checked_prefix(event.prefix))
        if "rate" in ([how] if isinstance(how, str) else how.values()):
            raise EventError('a step has no duration, so reduce="rate" needs a tracker')
    producer.last_steps[REDUCED][axis := event.axis] = step
    highest = producer.highest_step(axis)
    return Update(how, None, now, axis, step, step if step > highest else highest)
