"""The run as it stands once its rewinds are applied. A rewind erases nothing; it is applied on reading."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from busylog.journal import format
from busylog.journal.format import Frame
from busylog.journal.outline import Outline
from busylog.journal.reader import OnDamage, Scanner, ignore
from busylog.journal.records import Data, Marked, Note, Opened, Record, Rewound, Row, has_results

_BATCH_BYTES = 1 << 17


class Limits(NamedTuple):
    """What is dropped from one span of a journal."""

    steps: dict[str, int]
    """The first dropped step on each axis."""
    guest_steps: dict[str, int]
    undone_by: Rewound | None = None
    """The rewind that undid this span, if any. Only log lines, alerts and what `_survives` are kept."""
    drops_results: bool = False
    drops_all: bool = False
    drops_guests_before: float = 0.0

    @staticmethod
    def of(rewind: Rewound) -> "Limits":
        """What the rewind drops of the records just before it."""
        return NO_LIMITS.cut_by(rewind) if rewind.to is None else NO_LIMITS._replace(undone_by=rewind)

    def keep(self, record: Record) -> bool:
        if self.drops_all or (self.drops_results and has_results(record)):
            return False
        if record.guest is not None and record.time < self.drops_guests_before:
            return False
        if record.traits.outlasts_rewinds:
            return True  # Why the last attempt failed is worth keeping.
        if self.undone_by and not _survives(record, self.undone_by):
            return False
        steps, counter = self.steps if record.guest is None else self.guest_steps, record.counter
        return counter not in steps or record.step is None or record.step < steps[counter]

    def cut_by(self, rewind: Rewound) -> "Limits":
        def lowered(steps: dict[str, int], step: int) -> dict[str, int]:
            return steps | {counter: min(step, steps.get(counter, step)) for counter in rewind.counters}

        if rewind.restarted_at:  # A fresh start. What guests logged before it belongs to the earlier run.
            return self._replace(
                steps=lowered(self.steps, rewind.step), drops_guests_before=rewind.restarted_at
            )
        of_guests = rewind.guest_steps.get(rewind.axis, rewind.step - 1) + 1
        return self._replace(
            steps=lowered(self.steps, rewind.step), guest_steps=lowered(self.guest_steps, of_guests)
        )


def _survives(record: Record, rewind: Rewound) -> bool:
    if record.guest is not None and record.time >= (rewind.restarted_at or math.inf):
        return True
    is_sent = type(record) is Data and record.rank != 0 and record.axis is not None
    is_added = any(start <= record.time <= end for start, end in rewind.additions)
    if record.guest is not None or is_sent or is_added:
        # It came at a pace of its own, so only its step counts.
        steps = rewind.steps if is_sent and record.guest is None else rewind.steps | rewind.guest_steps
        return record.counter not in steps or (record.step or 0) <= steps[record.counter]
    if not isinstance(record, Row):
        return rewind.is_inferred and record.counter is None and not has_results(record)
    if rewind.mark is None:  # Then only the time tells whether a row that was written late is from before.
        return (record.reduced or record.detail) and record.time < (rewind.after or 0)
    session, number = record.before_mark or ("", 0)
    return session == rewind.mark[0] and number <= rewind.mark[1]


NO_LIMITS = Limits({}, {})
_NOTHING = NO_LIMITS._replace(drops_all=True)


class Cuts:
    """What a journal's rewinds drop."""

    def __init__(self, rewinds: Sequence[tuple[int, Rewound]]) -> None:
        # From the last span to the first, each with the position where it ends.
        spans: list[tuple[float, Limits]] = [(math.inf, NO_LIMITS)]
        limits = NO_LIMITS
        self.beginning = 0
        """The position before which everything belongs to an earlier run."""
        self.end = max((position + 1 for position, _ in rewinds), default=0)
        for position, rewind in reversed(rewinds):
            if position >= spans[-1][0]:
                continue  # A later rewind went back to before this one, and so undid it.
            if rewind.run_id and not rewind.is_fresh:
                limits = limits._replace(drops_results=True)
            if rewind.to is None:
                spans.append((position, limits := limits.cut_by(rewind)))
            else:
                spans.append((position, limits._replace(undone_by=rewind)))
            if rewind.purges_until is not None:
                spans.append((min(rewind.purges_until, position), _NOTHING))
            if rewind.to is not None:
                spans.append((min(rewind.to, spans[-1][0]), limits))
            elif rewind.is_fresh:
                self.beginning = int(spans[-1][0])
                break
        self._stops = [stop for stop, _ in reversed(spans)]
        self._limits = [limits for _, limits in reversed(spans)]

    def limits_at(self, position: int) -> Limits:
        return self._limits[bisect_right(self._stops, position)]

    def spare(self, start: int, stop: int, steps: dict[str, int]) -> bool:
        """Whether nothing is dropped between these positions, given the highest steps there."""
        spans = self._limits[bisect_right(self._stops, start) : bisect_right(self._stops, stop - 1) + 1]
        return all(
            not (each.drops_all or each.undone_by or each.drops_guests_before)
            and all(
                steps.get(axis, -1) < step for axis, step in (*each.steps.items(), *each.guest_steps.items())
            )
            for each in spans
        )

    def kept(self, placed: list[tuple[int, Data]]) -> list[Data]:
        return [record for position, record in placed if self.limits_at(position).keep(record)]

    def applied(self, first: int, records: list[Any]) -> list[Any]:
        """Replaces each dropped record with None. `first` is the position of `records[0]`."""
        at = 0
        while at < len(records):
            index = bisect_right(self._stops, first + at)
            stop, limits = int(min(self._stops[index] - first, len(records))), self._limits[index]
            if limits != NO_LIMITS:
                records[at:stop] = [each if limits.keep(each) else None for each in records[at:stop]]
            at = stop
        return records


def kept_in_place(
    path: Path,
    outline: Outline,
    start: int = 0,
    stop: float = math.inf,
    on_damage: OnDamage = ignore,
    until: float = math.inf,
) -> Iterator[tuple[int, list[Record | None]]]:
    """Yields the records from `start` to `stop` in batches, as (first position, records).

    None stands for a record that the rewinds before `stop` dropped. `until` ends the reading sooner.
    """
    if start >= (stop := int(min(stop, outline.end))):
        return
    cuts = Cuts([(position, rewind) for position, rewind in outline.all(Rewound) if position < stop])
    start, stop = max(start, cuts.beginning), int(min(stop, until))
    batch: list[Any] = []
    first = end = full_at = 0

    def finished() -> tuple[int, list[Record | None]]:
        records = batch[max(start - first, 0) : stop - first]
        return max(first, start), cuts.applied(max(first, start), records)

    for offset, frame, records in _decoded(path, outline, start, stop, on_damage):
        if frame.first != end or offset >= full_at:
            if batch:
                yield finished()
            batch, first, full_at = [], frame.first, offset + _BATCH_BYTES
        batch += records
        end = frame.end
    if batch:
        yield finished()


def _decoded(
    path: Path, outline: Outline, start: int, stop: int, on_damage: OnDamage, joined: bool = True
) -> Iterator[tuple[int, Frame, list[Record]]]:
    """Yields the frames that have events from `start` to `stop`, each with its offset and its records."""
    for offset, following, frame in Scanner(path, outline.offset_before(start), on_damage).frames(
        joined=joined
    ):
        if frame.first >= stop:
            break
        if frame.kind != format.EVENTS or frame.end <= start:
            continue
        if (records := format.records_of(frame)) is not None:
            yield offset, frame, records
        elif joined:  # Read them one by one, so that a bad frame costs only itself.
            yield from _decoded(path, outline, max(frame.first, start), stop, on_damage, joined=False)
            return
        else:
            on_damage(offset, following)


def kept_records(
    path: Path, outline: Outline, start: int = 0, on_damage: OnDamage = ignore
) -> Iterator[list[Record]]:
    for _, records in kept_in_place(path, outline, start, on_damage=on_damage):
        yield list(filter(None, records))


def position_of(mark: Marked, session_start: float, outline: Outline) -> int | None:
    """Returns the position of a checkpoint's mark, or where it would be had the job lived to write it."""
    # A mark is written again after a rewind that was inferred later, so that it doesn't undo that rewind.
    for position, marked in reversed(outline.all(Marked)):
        if (marked.session, marked.number) == (mark.session, mark.number):
            return position
    in_session = False
    for position, note in outline.notes:
        if isinstance(note, Marked) and note.session == mark.session and note.number >= mark.number:
            return position
        if isinstance(note, Opened):
            if in_session:
                return position
            in_session = note.session == mark.session
    # The attempt wrote nothing or is the last, so look for the start of a later one.
    return next((position for position, _ in outline.all(Opened) if position >= session_start), None)


def own_notes(outline: Outline) -> list[tuple[int, Note]]:
    """The notes from the attempt that began the folder's present run."""
    beginning = Cuts(outline.all(Rewound)).beginning
    first = 0
    for at, (_, note) in enumerate(outline.notes):
        if isinstance(note, Opened):
            first = at
        elif isinstance(note, Rewound) and note.is_fresh and note.purges_until == beginning:
            return outline.notes[first:]
    return outline.notes
