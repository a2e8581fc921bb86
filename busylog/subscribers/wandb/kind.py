from collections.abc import Mapping
from typing import Any

from busylog._base import masking
from busylog.capture.checks import checked_name, checked_step
from busylog.capture.kinds.base import Capture, Event, Fields, declare
from busylog.capture.plain import MAX_HPARAMS, PlainCopier
from busylog.errors import EventError
from busylog.journal.layouts import SHOWN_AS

SCRIPT_ROWS = "wandb.log"
"""The counter of a W&B script's rows."""
SHOWN_AS[SCRIPT_ROWS] = "step"


class WandBCall(Event):
    """What a script asks of W&B alone, such as `define_metric`. The drop-in for `wandb` emits these.

    Only `WandB(scripted=True)` acts on them. It is read back with the same fields.

    Args:
        method: What is asked for. The page on the journal's format lists the methods.
        arguments: Plain data, by name.
        step: The script's row that it belongs to, or None if it concerns the whole run.
    """

    method: str
    arguments: Mapping[str, Any] = {}
    step: int | None = None


class _Stored(Fields):
    method: str
    arguments: dict[str, Any]
    step: int | None


@declare(WandBCall, _Stored)
def take(event: WandBCall, capture: Capture) -> None:
    copier, capture.copies.optional = PlainCopier(capture.copies), True
    arguments = copier.mapping(event.arguments)
    for path in copier.past_limits:
        raise EventError(f"{'/'.join(path)!r:.200} holds over {MAX_HPARAMS:,} values: log it as a table")
    method = checked_name(event.method, "a method")
    if event.step is None:
        capture.put(_Stored(method, masking.masked(arguments), None))
    else:
        step = checked_step(event.step)
        capture.put(_Stored(method, arguments, step), step=step, axis=SCRIPT_ROWS)
