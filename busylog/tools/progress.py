"""How far a job has got, by its own `Progress` events."""

from typing import Any, NamedTuple

from busylog.tools.catalog import Entry

_PARTS = 8


class Way(NamedTuple):
    share: float
    epoch: int | None
    """If there is one, the share and the time are those of this epoch."""
    seconds_left: float | None


def way_of(entry: Entry) -> Way | None:
    """Of the phases that are under way, the one that began first, as a validation lies within a training."""
    if entry.status == "finished" or not entry.has_logged("Progress"):
        return None
    phases: dict[tuple[str, str], list[Any]] = {}
    began = max((each.start for each in entry.run.attempts), default=0) if entry.run else 0
    for event in entry.things.newest("Progress", _PARTS):
        earlier = phases.setdefault((event.phase, event.suffix), [])
        if earlier and (event.step < earlier[-1].step or earlier[-1].wall_time < began <= event.wall_time):
            earlier.clear()
        earlier.append(event)
    known = [each for each in phases.values() if each[-1].total]
    if not (
        going := [each for each in known if not each[-1].done and each[-1].step < each[-1].total] or known
    ):
        return None
    first, last = going[0][0], going[0][-1]
    left = None
    if entry.status == "running" and last.step > first.step and last.wall_time >= began:
        pace = (last.wall_time - first.wall_time) / (last.step - first.step)
        left = pace * max(last.total - last.step, 0)
    return Way(min(last.step / last.total, 1), last.epoch, left)
