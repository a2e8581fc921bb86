from collections.abc import Mapping
from typing import Any

from busylog.capture import scalars
from busylog.capture.checks import checked_prefix
from busylog.capture.copies import Values
from busylog.capture.kinds.base import Capture, OnAxis, declare
from busylog.capture.weighted import put_update
from busylog.errors import EventError
from busylog.journal.records import Scalars, Span
from busylog.reduce.reducer import REDUCED, TRAINER
from busylog.reduce.sums import Reduction, checked_how
from busylog.reduce.windows import Update

UNWEIGHTED = 1
_MOST_PLAIN_NAMES, _LONGEST_PLAIN_NAME = 100_000, 200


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
    producer, axis, copies = capture.producer, event.axis, capture.copies
    step = producer.step_for(event.step, axis)
    prefix = "" if event.prefix is None else checked_prefix(event.prefix)
    is_simple = event.reduce is None and event.weight is UNWEIGHTED
    if not is_simple and (update := update_for(event, capture, step)):
        put_update(producer, update, event.values, event.weight, copies, prefix)
    else:
        values: Values = {}
        is_plain, copies.optional = scalars.gather(event.values, prefix, values, copies), True
        if not prefix and producer.name == TRAINER:
            _remember(producer.plain_names, values, is_plain)
        if values:
            producer.put(Scalars(capture.time, axis, step, values), scalars.size_of(values), copies)
    if event.step is not None:
        producer.move_to(step, axis)


def _remember(plain_names: set[str], values: Values, is_plain: bool) -> None:
    """Next time, `emit` takes Python numbers under these names by its quick path."""
    if not is_plain:
        if plain_names:
            plain_names.difference_update(values)
    elif not plain_names.issuperset(values):
        if len(plain_names) > _MOST_PLAIN_NAMES:
            plain_names.clear()
        plain_names.update(name for name in values if len(name) <= _LONGEST_PLAIN_NAME)


def update_for(event: Reducible, capture: Capture, step: int) -> Update | None:
    """An update with no values yet, if the event asks for a reduction."""
    if event.reduce is None:
        if type(event.weight) is not int or event.weight != 1:
            raise EventError('a weight needs a reduction, such as reduce="mean"')
        return None
    how = checked_how(event.reduce, checked_prefix(event.prefix))
    if "rate" in ([how] if isinstance(how, str) else how.values()):
        raise EventError('a step has no duration, so reduce="rate" needs a tracker')
    capture.producer.last_steps[REDUCED][event.axis] = step
    highest = max(step, capture.producer.highest_step(event.axis))
    return Update(how, time=capture.time, axis=event.axis, step=step, highest=highest)
