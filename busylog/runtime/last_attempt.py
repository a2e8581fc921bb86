"""Compares the checkpoint that a resumed run loads with the end of its journal."""

from collections import defaultdict
from itertools import product

from busylog._base.warner import Warner
from busylog.journal.history import kept_records
from busylog.journal.layouts import shown_axis
from busylog.journal.records import Closed, Marked, Opened, Record, Rewound, Row
from busylog.journal.writer import JournalWriter
from busylog.reduce.reducer import REDUCED, TRACKED

_RECENT_BYTES = 1 << 20

EVENTS = "events"
LastSteps = dict[str, dict[str, int]]
"""The last step by sort of value, then by axis. The sorts are `EVENTS` (all), `REDUCED` and `TRACKED`."""


class LastAttempt:
    def __init__(self, writer: JournalWriter | None, warn: Warner) -> None:
        self._warn, self._notes = warn, list(writer.outline.notes) if writer else []
        self._steps: LastSteps = defaultdict(dict)
        self._start = writer.outline.position_of_last(_RECENT_BYTES) if writer else 0
        if writer and self._notes:
            for records in kept_records(writer.path, writer.outline, self._start):
                self._note([record for record in records if record.guest is None])

    def _note(self, records: list[Record]) -> None:
        for record in records:
            sorts = [EVENTS]
            if isinstance(record, Row) and record.reduced:
                sorts.append(REDUCED if record.note is None else TRACKED)
            if (counter := record.counter) is not None and record.step is not None:
                for sort, axis in product(sorts, (counter, shown_axis(counter))):
                    self._steps[sort][axis] = max(record.step, self._steps[sort].get(axis, 0))

    def warn_of_holes(self, mark: Marked, expected: LastSteps) -> None:
        """Warns if the checkpoint's job was killed before it had written all the earlier events."""
        notes = [note for _, note in self._notes]
        since = notes[notes.index(mark) :] if mark in notes else []
        ending = next((note for note in since if isinstance(note, Opened | Closed)), None)
        has_closed = isinstance(ending, Closed) and ending.status != "crashed"
        if has_closed or any(isinstance(note, Rewound) for note in since):
            return
        holes = []
        for sort, steps in expected.items():
            for axis, step in steps.items() if not since or sort != EVENTS else ():
                found = self._steps[sort].get(axis)
                if found is None and not self._start and (step or sort != EVENTS):
                    holes.append(f"{sort} up to {axis} {step:,}")
                elif found is not None and found < step:
                    holes.append(f"{sort} from {axis} {found + 1:,} to {step:,}")
        if holes:
            self._warn(
                "the last job was killed before it had written all that led up to this checkpoint, so the "
                f"run lacks {', and '.join(holes)}. Call bus.flush() between state_dict() and saving it"
            )
