"""How each of the owner's curves has run along its axis. The next attempt's steps are judged against this."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from busylog.journal.layouts import Layout
from busylog.journal.records import Closed, Note, Opened, Rewound, Row

_NAMES_A_LAYOUT, _MOST_NAMES = 8, 1000


class Course(msgspec.Struct, array_like=True):
    first: int
    last: int
    count: int = 0
    has_laps: bool = False
    """Whether its steps went back within an attempt, as a counter of each epoch's batches does."""
    newest: int = -1
    """Its latest step in the present attempt."""

    @property
    def stride(self) -> float:
        return (self.last - self.first) / max(self.count - 1, 1)

    def end_at(self, last: int) -> None:
        self.count = max(self.count * (last - self.first + 1) // (self.last - self.first + 1), 1)
        self.last = last


class Courses(msgspec.Struct):
    by_counter: dict[str, dict[str, Course]] = {}
    """A sample of the names, as a few are enough."""
    is_finished: bool = False
    """Whether the run has finished, and no curve has grown or been cut since."""
    false_starts: list[str] = []
    """The sessions since a curve last grew or was cut, if they were killed before they could conclude."""
    latest: str = ""

    def add(self, records: list[Any], places: Mapping[Layout, Sequence[int]], has_guests: bool) -> None:
        newest: list[tuple[int, int, Course]] = []
        for layout, found in places.items():
            own = [at for at in found if records[at].guest is None] if has_guests else found
            if not own or records[own[0]].detail:
                continue
            steps = [records[at].step for at in own]
            ordered = sorted(steps)
            courses = self.by_counter.setdefault(layout.counter, {})
            for name in layout.names[:_NAMES_A_LAYOUT]:
                if name not in courses and len(courses) >= _MOST_NAMES:
                    continue
                course = courses.setdefault(name, Course(ordered[0], ordered[0]))
                if ordered[-1] > course.last:
                    self._note_change()
                course.first, course.last = min(course.first, ordered[0]), max(course.last, ordered[-1])
                course.count += len(steps)
                course.has_laps |= steps != ordered or steps[0] < course.newest
                newest.append((own[-1], steps[-1], course))
        for _, step, course in sorted(newest, key=lambda each: each[0]):
            course.newest = step

    def note(self, note: Note) -> None:
        if isinstance(note, Closed) and note.status != "crashed":
            self.is_finished = (note.run_status or note.status) == "finished"
            self.false_starts = [session for session in self.false_starts if session != self.latest]
        elif isinstance(note, Opened):
            self.latest = note.session
            self.false_starts += [note.session] if any(self.by_counter.values()) else []
        elif isinstance(note, Rewound):
            self._cut(note)
        if isinstance(note, Opened | Rewound):
            for courses in self.by_counter.values():
                for course in courses.values():
                    course.newest = -1

    def _note_change(self) -> None:
        self.is_finished, self.false_starts = False, []

    def repeats(self, row: Row) -> bool:
        """Whether the row is at a step that one of its curves has passed."""
        courses = self.by_counter.get(row.counter, {})
        curves = (courses[name] for name in courses.keys() & row.layout.names)
        return any(curve.first < curve.last and row.step <= curve.last for curve in curves)

    def _cut(self, rewind: Rewound) -> None:
        self._note_change()
        if rewind.is_fresh:
            self.by_counter = {}
        for counter, courses in self.by_counter.items():
            if rewind.to is not None:
                last = rewind.steps.get(counter, rewind.step - 1 if counter == "step" else -1)
            elif counter in rewind.counters:
                last = rewind.step - 1
            else:
                continue
            for name, course in list(courses.items()):
                if course.first > last:
                    del courses[name]
                elif course.last > last:
                    course.end_at(last)
