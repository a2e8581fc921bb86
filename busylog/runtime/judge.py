"""Tells from a new attempt's steps whether it continues its run, restarts it, or only adds to it.

A restart repeats a curve at its old pace, along with the curves that ran beside it. An evaluator that scores
old checkpoints repeats only some of those. In doubt, nothing is cut.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from busylog.journal.courses import Course, Courses
from busylog.journal.history import kept_in_place
from busylog.journal.index import Index
from busylog.journal.layouts import Layout, shown_axis
from busylog.journal.outline import Thing, thing_of
from busylog.journal.records import Row

_MUCH_OF_A_FINISHED_RUN, _MUCH_OF_ANOTHER_EXPERIMENT = 1 / 10, 1 / 2
_STEPS_TO_GO_ON, _ROWS_OF_A_WARM_UP = 20, 2000

Curve = tuple[str, str]
"""A counter and a name."""


class Restart(NamedTuple):
    """The attempt repeats this curve from `step` on."""

    counter: str
    name: str
    step: int
    last: int
    is_fresh: bool
    keeps_the_old_run: bool


class Judge:
    def __init__(self, courses: Courses) -> None:
        self._old = {
            (counter, name): course
            for counter, by_name in courses.by_counter.items()
            for name, course in by_name.items()
        }
        self._main = max(
            self._old, key=lambda each: (_has_own_counter(each), self._old[each].count), default=None
        )
        self._steps: dict[Curve, list[int]] = {}
        """The first few rising steps that this attempt has given each of the old curves."""
        self._companions = cache(self._find_companions)
        self._was_finished = courses.is_finished
        self._rows = 0
        self.first_steps: dict[Layout | Thing, int] = {}
        self.is_undecided = bool(self._old)
        self.has_other_hparams = False
        self.is_foreign = False
        """Whether the attempt has loaded another run's checkpoint."""
        self.has_gone_on = False
        """Whether the attempt has taken the run further, or has restarted it."""

    @property
    def had_trained(self) -> bool:
        return any(course.last > course.first for course in self._old.values())

    @property
    def has_gone_back(self) -> bool:
        return any(map(self._went_back, self._steps))

    def settle(self) -> None:
        self.is_undecided, self.has_gone_on = False, True

    def restart_shown_by(self, rows: Iterable[Row], of_subscribers: set[Layout]) -> Restart | None:
        """Notes the rows, until they show that the attempt restarts the run or goes on with it."""
        for row in rows:
            self._rows += 1
            self.first_steps.setdefault(row.layout, row.step)
            risen = [curve for curve in self._curves_in(row) if self._rises(curve, row.step)]
            if row.layout in of_subscribers or not risen:
                continue
            curve = max(risen, key=lambda each: self._old[each].count)
            if self._goes_on(curve):
                self.settle()
                return None
            if restart := self._restart_of(curve, row.step):
                return restart
        return None

    def _curves_in(self, row: Row) -> list[Curve]:
        curves = ((counter, name) for counter in {row.counter, row.axis} for name in row.layout.names[:8])
        return [curve for curve in curves if curve in self._old]

    def _rises(self, curve: Curve, step: int) -> bool:
        steps = self._steps.setdefault(curve, [])
        if steps and step <= steps[-1]:
            return False
        if len(steps) == 2 and steps[1] - steps[0] > 2 * (step - steps[1]):
            del steps[0]  # It stood apart, as a score before training does.
        if len(steps) < _STEPS_TO_GO_ON:
            steps.append(step)
        return True

    def _went_back(self, curve: Curve) -> bool:
        return curve in self._steps and self._steps[curve][0] <= self._old[curve].last

    def _find_companions(self, curve: Curve) -> list[Curve]:
        course = self._old[curve]
        return [each for each, other in self._old.items() if not other.has_laps and other.ran_beside(course)]

    def _goes_on(self, curve: Curve) -> bool:
        if self._went_back(curve):
            return False
        has_company = all(each in self._steps for each in self._companions(curve))
        needed = _STEPS_TO_GO_ON if not has_company else 3 if self.has_gone_back else 1
        return len(self._steps[curve]) >= needed

    def _restart_of(self, curve: Curve, newest: int) -> Restart | None:
        course, steps = self._old[curve], self._steps[curve]
        if len(steps) < 2 or not self._went_back(curve) or self._is_an_aside(curve):
            return None
        start, gap = steps[0], steps[1] - steps[0]
        has_old_pace = gap <= 2 * course.stride
        if not has_old_pace and len(steps) < 3:
            return None
        is_from_the_top = start - max(gap, course.stride) < course.first
        is_another = is_from_the_top and self.has_other_hparams
        is_fresh = self._is_major(course) and (
            self.is_foreign or (is_from_the_top and self._redid_all_before(course))
        )
        # An evaluation's curve is short, or comes after the training. So it must go on past its old end.
        is_trainings = is_fresh or (self._is_major(course) and course.began_at <= self._main_course.ended_at)
        if not self._is_training(curve, newest, is_paced=is_trainings and (has_old_pace or is_another)):
            return None
        if course.has_laps and not (is_fresh and (self._was_finished or is_another)):
            return None
        if is_from_the_top and not is_fresh and (self._was_finished or not self._is_major(course)):
            return None
        return Restart(*curve, start, course.last, is_fresh, is_fresh or self._is_much(course, start))

    @property
    def _main_course(self) -> Course:
        assert self._main is not None
        return self._old[self._main]

    def _is_major(self, course: Course) -> bool:
        return 4 * course.count >= self._main_course.count

    def _is_an_aside(self, curve: Curve) -> bool:
        """Whether the curve may go back while the training goes on, as a warm-up in each job does."""
        if self._main is not None and _has_own_counter(self._main):
            return not _has_own_counter(curve)
        is_a_prelude = self._old[curve].ended_at < self._main_course.began_at
        return is_a_prelude and not self.has_other_hparams and self._rows < _ROWS_OF_A_WARM_UP

    def _is_training(self, curve: Curve, newest: int, *, is_paced: bool) -> bool:
        """Whether the curves beside this one have gone back too, or it has outrun those that are missing."""
        course, start, missing = self._old[curve], self._steps[curve][0], []
        for each in self._companions(curve):
            other = self._old[each]
            if each not in self._steps:
                missing.append(other)
            elif not self._went_back(each):
                is_alike = each[0] == curve[0]
                had_points_there = (
                    other.last >= start if is_alike else course.share_from(start) * other.count > 2
                )
                if had_points_there:
                    return False
        has_outrun = newest > max(each.last for each in (course, *missing)) + course.stride
        return has_outrun or (is_paced and not missing)

    def _redid_all_before(self, course: Course) -> bool:
        phases = (
            each
            for each, other in self._old.items()
            if self._is_major(other) and other.ended_at < course.began_at
        )
        return all(map(self._went_back, phases))

    def _is_much(self, course: Course, step: int) -> bool:
        if self._was_finished:
            return course.share_from(step) > _MUCH_OF_A_FINISHED_RUN
        return self.has_other_hparams and course.share_from(step) > _MUCH_OF_ANOTHER_EXPERIMENT

    def fresh_start(self) -> Restart:
        assert self._main is not None
        return Restart(*self._main, 0, self._old[self._main].last, True, True)

    @property
    def is_at_the_beginning(self) -> bool:
        return any(steps[0] <= self._old[curve].first for curve, steps in self._steps.items())

    def restart_called_for(self, first_dropped: dict[str, int]) -> Restart | None:
        """Judges a rewind that the script asked for, given the first step that it drops on each counter."""
        if self._main is None or not self.is_undecided or (step := first_dropped.get(self._main[0])) is None:
            return None
        course = self._old[self._main]
        is_fresh = step <= (course.last if self.is_foreign else course.first)
        is_much = self._was_finished and self._is_much(course, step)
        return Restart(*self._main, step, course.last, is_fresh, is_much)


def _has_own_counter(curve: Curve) -> bool:
    """Such as a drop-in's rows. They are the script's own, so the bus's steps say nothing of them."""
    return shown_axis(curve[0]) != curve[0]


def first_repeated(
    path: Path, restart: Restart, first_steps: dict[Layout | Thing, int], stop: int
) -> tuple[int, float] | None:
    """The position and time of the first record that the restart does again.

    That is the curve's own point, or one just before it that the restart has logged too, such as a timer's
    or a table's.
    """
    outline = Index(path).outline()
    stretches = outline.stretches
    reaching = (
        at for at, each in enumerate(stretches) if each.steps.get(restart.counter, -1) >= restart.step
    )
    found: list[tuple[int, float]] = []
    sent: list[tuple[int, float]] = []  # Other ranks' rows, which may have come ahead of the writer's step.
    for first, records in kept_in_place(
        path, outline, stretches[max(next(reaching, 0) - 1, 0)].position, stop
    ):
        for position, record in enumerate(records, first):
            if record is None or record.guest is not None or record.step is None:
                continue
            layout = record.layout if type(record) is Row else None
            is_the_curves = (
                layout is not None and layout.counter == restart.counter and restart.name in layout.names
            )
            if is_the_curves and record.step >= restart.step:
                return min([*found, *sent, (position, record.time)])
            if record.step < restart.step and not record.rank:
                sent.clear()
            if is_the_curves:  # A reduced point is written late, so this goes by the time.
                found = [each for each in found if each[1] > record.time]
            elif (
                first_steps.get(record.layout if isinstance(record, Row) else thing_of(record)) == record.step
            ):
                (sent if record.rank and not layout else found).append((position, record.time))
    return None
