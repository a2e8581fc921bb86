from collections.abc import Mapping
from time import time
from typing import Any, get_args

from busylog.capture.checks import MAX_STEP, checked_prefix, checked_step, checked_time
from busylog.capture.kinds.base import Capture, OnAxis, declare
from busylog.capture.producer import Producer
from busylog.capture.readings import read
from busylog.capture.weighted import UNWEIGHTED, put_update
from busylog.errors import EventError
from busylog.journal.records import Span
from busylog.reduce.reducer import REDUCED
from busylog.reduce.sums import Reduction, checked_how
from busylog.reduce.windows import Update

_OF_A_STEP = frozenset(get_args(Reduction)) - {"rate"}


class Reducible(OnAxis, kw_only=True):
    reduce: Reduction | Mapping[str, Reduction] | None = None
    weight: Any = UNWEIGHTED


class _Options(Reducible, kw_only=True):
    partial: bool = False
    note: str | None = None
    span: Span | None = None
    detail: bool = False


# gc=False, or large batches of these would set off full garbage collections in the trainer.
class Metrics(_Options, gc=False):
    """Named scalars.

    Args:
        values: By name: Python or NumPy numbers, or tensors of one element on any device. A nested mapping's
            keys are joined with a slash, and None is skipped.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before each name, with a slash.
        reduce: "mean", "sum", "min", "max" or "last", or a mapping of those by name. It combines all the
            values of a name at this step, over repeats and over ranks.
        weight: For a mean: a number, a tensor, or a mapping by name.

    Read back:
        values: A flat dict of Python numbers, by full name.
        step: The step, filled in.
        axis: The step's axis.
        partial: True if the values were combined without some ranks, or the job ended in their step.
        note: For a tracker's averages, its note or an empty string. Otherwise None.
        span: For a timer's values, a `Span`. Otherwise None.
        detail: True for a watcher's values, which have a name for each layer.
    """

    values: Mapping[str, Any]
    step: int | None = None


@declare(Metrics)
def take(event: Metrics, capture: Capture) -> None:
    put_metrics(capture.producer, event)


def put_metrics(producer: Producer, event: Metrics) -> None:
    """The hot path. Each check is inlined, and calls a function only if it fails, as one call adds 5%."""
    if producer.state != "open" and not producer.admits():
        return
    now, axis, step = event.wall_time, event.axis, event.step
    now = time() if now is None else checked_time(now)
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
        reading = read(producer.plans, producer.name, event.values, event.prefix, axis)
        reading.time, reading.step = now, step
        if event.script_row is not None:
            reading.script_row = checked_step(event.script_row)
        producer.queue.add(reading)
    if step < last:
        producer.move_to(step, axis)
    elif event.step is not None:
        producer.steps[axis] = step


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
