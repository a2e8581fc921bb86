"""How each of the owner's curves has run so far. The next attempt's steps are judged against this."""

from collections.abc import Mapping, Sequence
from operator import ne
from typing import Any

import msgspec

from busylog.journal.layouts import Layout
from busylog.journal.records import Closed, Note, Opened, Rewound, Row

_NAMES_A_LAYOUT, _MOST_NAMES = 8, 1000


class Course(msgspec.Struct, array_like=True):
    first: int
    last: int
    began_at: int
    ended_at: int = 0
    """These two are positions in the journal."""
    count: int = 0
    """How often its step has changed."""
    has_laps: bool = False
    """Whether its steps went back within an attempt, as a counter of each epoch's batches does."""
    newest: int = -1
    """Its latest step in the present attempt."""

    @property
    def stride(self) -> float:
        return (self.last - self.first) / max(self.count - 1, 1)

    def share_from(self, step: int) -> float:
        return (self.last - step + 1) / (self.last - self.first + 1)

    def ran_beside(self, other: "Course") -> bool:
        """Whether it was logged through most of the other's time, and about as often or more."""
        overlap = min(self.ended_at, other.ended_at) - max(self.began_at, other.began_at)
        return 2 * overlap >= other.ended_at - other.began_at and 2 * self.count >= other.count

    def end_at(self, last: int) -> None:
        self.count = max(round(self.count * (1 - self.share_from(last + 1))), 1)
        self.last = last


class Courses(msgspec.Struct):
    by_counter: dict[str, dict[str, Course]] = {}
    """A sample of the names, as a few are enough. Timers and watchers are left out."""
    is_finished: bool = False
    """Whether the run has finished, and no curve has grown or been cut since."""
    false_starts: list[str] = []
    """The sessions since a curve last grew or was cut, if they were killed before they could conclude."""
    latest: str = ""

    def add(
        self, first: int, records: list[Any], places: Mapping[Layout, Sequence[int]], has_guests: bool
    ) -> None:
        found: dict[tuple[str, str], list[Sequence[int]]] = {}
        for layout, every in places.items():
            own = [at for at in every if records[at].guest is None] if has_guests else every
            if own and not (records[own[0]].detail or records[own[0]].span):
                for name in layout.names[:_NAMES_A_LAYOUT]:
                    found.setdefault((layout.counter, name), []).append(own)
        for (counter, name), groups in found.items():
            own = groups[0] if len(groups) == 1 else sorted(at for group in groups for at in group)
            steps, courses = [records[at].step for at in own], self.by_counter.setdefault(counter, {})
            if name in courses or len(courses) < _MOST_NAMES:
                course = courses.setdefault(name, Course(steps[0], steps[0], first + own[0]))
                course.ended_at = first + own[-1]
                self._extend(course, steps)

    def _extend(self, course: Course, steps: list[int]) -> None:
        if max(steps) > course.last:
            self._note_change()
        course.first, course.last = min(course.first, *steps), max(course.last, *steps)
        course.count += sum(map(ne, steps, [course.newest, *steps]))
        course.has_laps |= steps != sorted(steps) or steps[0] < course.newest
        course.newest = steps[-1]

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
        """Only an estimate. A curve that is taken to reach too far costs a search that finds nothing."""
        self._note_change()
        lasts = dict.fromkeys(rewind.counters, rewind.step - 1) if rewind.to is None else rewind.steps
        for counter, courses in self.by_counter.items():
            for name, course in list(courses.items()):
                if rewind.to is not None and course.ended_at < rewind.to:
                    continue
                last = lasts.get(counter, course.last)
                is_gone = last < course.first if rewind.to is None else course.began_at >= rewind.to
                if is_gone or rewind.is_fresh:
                    del courses[name]
                elif course.first <= last < course.last:
                    course.end_at(last)
