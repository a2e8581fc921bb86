from busylog.capture.kinds.base import Capture, Event, declare
from busylog.errors import EventError


class _Options(Event, kw_only=True):
    axis: str = "step"
    after: float | None = None
    is_inferred: bool = False
    is_fresh: bool = False


class Rewind(_Options):
    """Tells a subscriber that part of the run was dropped. You can't emit one: call `Bus.rewind`.

    Read back:
        step: The first step that was dropped. After `Bus.load_state_dict`, the one that follows the
            checkpoint's.
        axis: The counter that `step` is on.
        after: After `Bus.load_state_dict` or an inferred restart, the wall time of the point gone back to.
            Everything emitted since then was dropped, on every axis. Otherwise None.
        is_inferred: True if no call asked for it, as a restarted job's steps went back.
        is_fresh: True if a new experiment has started from the beginning, so that nothing of earlier attempts
            is left, on any axis.
    """

    step: int


@declare(Rewind)
def take(event: Rewind, capture: Capture) -> None:
    raise EventError("a Rewind can't be emitted: call bus.rewind(step)")
