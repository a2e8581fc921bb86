from collections.abc import Mapping
from typing import Any

from busylog._base.masking import masked_text
from busylog.capture import scalars
from busylog.capture.checks import checked_name, checked_step
from busylog.capture.kinds.base import Capture, Event, Fields, declare, line_text


class _Options(Event, kw_only=True):
    epoch: int | None = None
    values: Mapping[str, Any] | None = None
    suffix: str = ""
    done: bool = False


class Progress(_Options):
    """How far a phase of the work has got, for the console and `log.txt`.

    It is read back with the same fields, and `values` as a flat dict of numbers and strings.

    Args:
        phase: Such as "train".
        step: The phase's own count. It lies on no axis.
        total: The count at which the phase ends, if that is known.
        epoch: Shown after the phase's name.
        values: Scalars on any device, or strings, by name. They are shown, but not charted.
        suffix: Text to follow the phase's name, such as "(EMA)".
        done: Ends a phase that has no total, or stops short of it.
    """

    phase: str
    step: int
    total: int | None = None


class _Stored(Fields):
    phase: str
    step: int
    total: int | None
    epoch: int | None
    values: dict[str, int | float | str]
    suffix: str
    done: bool


@declare(Progress, _Stored)
def take(event: Progress, capture: Capture) -> None:
    phase, step = checked_name(event.phase, "a phase"), checked_step(event.step)
    total, epoch = (None if given is None else checked_step(given) for given in (event.total, event.epoch))
    # This is called at each step, so the usual plain word and empty suffix skip the masker.
    phase, suffix = phase if phase.isalpha() else masked_text(phase), str(event.suffix)
    fields = _Stored(phase, step, total, epoch, {}, suffix and line_text(suffix), bool(event.done))
    scalars.gather(event.values or {}, fields.values, capture.copies)
    for name, value in fields.values.items():
        if type(value) is str:
            fields.values[name] = masked_text(value, name)
    capture.copies.optional = True
    capture.put(fields)
