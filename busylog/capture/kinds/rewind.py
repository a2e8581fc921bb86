from busylog.capture.kinds.base import Capture, Event, declare
from busylog.errors import EventError


class _Options(Event, kw_only=True):
    axis: str = "step"
    after: float | None = None


class Rewind(_Options):
    """Tells a subscriber that `step` and all later steps on `axis` were dropped.

    After `Bus.load_state_dict`, `after` is the checkpoint's wall time: everything emitted since then was
    dropped, on every axis, and `step` is the one that follows the checkpoint's.
    """

    step: int


@declare(Rewind)
def take(event: Rewind, capture: Capture) -> None:
    raise EventError("a Rewind can't be emitted: call bus.rewind(step)")
