"""The run as it stands once its rewinds are applied. A rewind erases nothing; it is applied on reading."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from busylog.journal import format
from busylog.journal.reader import OnDamage, Outline, scan
from busylog.journal.records import Data, Marked, Opened, Record, Rewound, Scalars


class Limits(NamedTuple):
    """What is dropped from one stretch of a journal."""

    steps: dict[str, int]
    """The first dropped step on each axis."""
    undone_by: Rewound | None = None
    """If given, everything is dropped but reduced values from before its mark, which were only late."""

    def keep(self, record: Record) -> bool:
        if isinstance(record, Data) and record.kind in ("Log", "Alert"):
            return True  # Why the last attempt failed is worth keeping.
        if self.undone_by and not (isinstance(record, Scalars) and _came_before(record, self.undone_by)):
            return False
        return record.axis not in self.steps or record.step is None or record.step < self.steps[record.axis]


def _came_before(record: Scalars, rewind: Rewound) -> bool:
    if rewind.mark is None:  # The checkpoint is from version 0.1.0, which noted only times.
        return record.reduced and record.time <= (rewind.after or 0)
    session, number = record.before_mark or ("", 0)
    return session == rewind.mark[0] and number <= rewind.mark[1]


NO_LIMITS = Limits({})


class Cuts:
    """What a journal's rewinds drop."""

    def __init__(self, rewinds: Sequence[tuple[int, Rewound]]) -> None:
        # From the last stretch to the first, each with the position where it ends.
        stretches: list[tuple[float, Limits]] = [(math.inf, NO_LIMITS)]
        steps: dict[str, int] = {}
        for position, rewind in reversed(rewinds):
            if position >= stretches[-1][0]:
                continue  # A later rewind went back to before this one, and so undid it.
            if rewind.to is None:
                steps = {**steps, rewind.axis: min(rewind.step, steps.get(rewind.axis, rewind.step))}
                stretches.append((position, Limits(steps)))
            else:
                stretches.append((position, Limits(steps, rewind)))
                stretches.append((min(rewind.to, position), Limits(steps)))
        self._stops = [stop for stop, _ in reversed(stretches)]
        self._limits = [limits for _, limits in reversed(stretches)]

    def limits_at(self, position: int) -> Limits:
        """These hold for a whole frame, as rewinds and marks fall between frames."""
        return self._limits[bisect_right(self._stops, position)]


def kept_records(
    path: Path,
    outline: Outline,
    start: int = 0,
    stop: float = math.inf,
    on_damage: OnDamage = lambda start, stop: None,
) -> Iterator[list[Record]]:
    """Batches of the records from `start` to `stop` that the rewinds before `stop` left."""
    stop = min(stop, outline.end)
    cuts = Cuts([(position, rewind) for position, rewind in outline.all(Rewound) if position < stop])
    for offset, following, frame in scan(path, outline.offset_before(start), on_damage=on_damage):
        if frame.first >= stop:
            return
        limits = cuts.limits_at(frame.first)
        if frame.is_note or frame.end <= start:
            continue
        try:
            records = format.decode_records(frame.payload)
        except format.UNREADABLE:
            on_damage(offset, following)
            continue
        records = records[max(start - frame.first, 0) : int(stop) - frame.first]
        yield records if limits == NO_LIMITS else list(filter(limits.keep, records))


def position_of(mark: Marked, session_start: int | None, outline: Outline) -> int | None:
    """Where a checkpoint's mark stands, or would stand had its job lived to write it."""
    in_session = False
    for position, note in outline.notes:
        if isinstance(note, Marked) and note.session == mark.session and note.number >= mark.number:
            return position
        if isinstance(note, Opened):
            if in_session:
                return position
            in_session = note.session == mark.session
    opened = outline.all(Opened)  # The job died before it wrote anything, so take the next one's start.
    if session_start is None:  # Version 0.1.0 again.
        return next((position for position, note in opened if note.time > mark.time), None)
    return next((position for position, _ in opened if position >= session_start), None)
