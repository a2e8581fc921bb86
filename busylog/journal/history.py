"""The run as it stands once its rewinds are applied. A rewind erases nothing; it is applied on reading."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path

from busylog.journal import format
from busylog.journal.reader import OnDamage, Outline, scan
from busylog.journal.records import Marked, Opened, Record, Rewound
from busylog.journal.restore import UNREADABLE

Limits = dict[str, int]
"""The first dropped step on each axis."""


class Cuts:
    """What a journal's rewinds drop."""

    def __init__(self, rewinds: Sequence[tuple[int, Rewound]]) -> None:
        # Stretches of positions, from the last to the first, each with its limits. None drops it all.
        stretches: list[tuple[float, Limits | None]] = [(math.inf, {})]
        limits: Limits = {}
        for position, rewind in reversed(rewinds):
            if position >= stretches[-1][0]:
                continue  # A later rewind went back to before this one, and so undid it.
            if rewind.to is None:
                limits = {**limits, rewind.axis: min(rewind.step, limits.get(rewind.axis, rewind.step))}
                stretches.append((position, limits))
            else:
                stretches += [(position, None), (min(rewind.to, position), limits)]
        self._stops = [stop for stop, _ in reversed(stretches)]
        self._limits = [limits for _, limits in reversed(stretches)]

    def limits_at(self, position: int) -> Limits | None:
        """These hold for a whole frame, as rewinds and marks fall between frames."""
        return self._limits[bisect_right(self._stops, position)]


def survives(record: Record, limits: Limits | None) -> bool:
    if limits is None:
        return False
    return record.axis not in limits or record.step is None or record.step < limits[record.axis]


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
        if frame.is_note or frame.end <= start or limits is None:
            continue
        try:
            records = format.decode_records(frame.payload)
        except UNREADABLE:
            on_damage(offset, following)
            continue
        records = records[max(start - frame.first, 0) : int(stop) - frame.first]
        yield [record for record in records if survives(record, limits)] if limits else records


def position_of(mark: Marked, outline: Outline) -> int | None:
    """Where a checkpoint's mark stands, or would stand had its job lived to write it."""
    in_session = False
    for position, note in outline.notes:
        if isinstance(note, Marked) and note.session == mark.session and note.number >= mark.number:
            return position
        if isinstance(note, Opened):
            if in_session:
                return position
            in_session = note.session == mark.session
    return next((position for position, opened in outline.all(Opened) if opened.time > mark.time), None)
