"""Tells from a new attempt's steps whether it continues its run, restarts it, or only adds to it.

One axis leads: a W&B script's rows, or else "step", or else the one with the most points. Only the names that
the run logged often can show a restart, as a few scores at old steps are no training. In doubt, nothing is
cut.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from busylog._base.memo import Memo
from busylog.journal.courses import Course, Courses
from busylog.journal.layouts import SCRIPT_ROWS, Layout
from busylog.journal.records import Row

_OFTEN = 1 / 4
_WORTH_KEEPING = 1 / 10
_ROWS_TO_GO_ON = 20


class Cut(NamedTuple):
    counter: str
    step: int
    last: int
    """The last step that it drops."""


@dataclass
class _Axis:
    counter: str
    courses: dict[str, Course]
    steps: dict[str, list[int]] = field(default_factory=dict)
    """By name, the first few rising steps of this attempt."""
    rows_beyond: int = 0
    lowest: int | None = None

    def __post_init__(self) -> None:
        most = max(course.count for course in self.courses.values())
        self.often = {name: each for name, each in self.courses.items() if each.count >= _OFTEN * most}
        self.first = min(course.first for course in self.often.values())
        self.last = max(course.last for course in self.often.values())
        self.has_laps = any(course.has_laps for course in self.often.values())

    def went_back(self) -> list[str]:
        return [
            name
            for name, steps in self.steps.items()
            if name in self.often and steps[0] <= self.often[name].last
        ]

    def restart_shown_by(self, name: str, row: Row) -> int | None:
        """Notes a row. Gives the step from which the attempt repeats the run, once its pace shows that."""
        course, steps = self.courses[name], self.steps.setdefault(name, [])
        if steps and row.step <= steps[-1]:
            return None
        steps.append(row.step)
        if len(steps) == 3 and steps[1] - steps[0] > 2 * (steps[2] - steps[1]):
            del steps[0]  # It stood apart, as a score before training does.
        del steps[3:]
        # A timer waits for one more step. It may count from 0 where the loss counts from 1.
        has_old_pace = len(steps) == 2 and steps[1] - steps[0] <= 2 * course.stride and row.span is None
        if steps[0] > course.last or not (has_old_pace or len(steps) == 3):
            return None
        if name not in self.often and row.step <= self.last:
            return None
        previous = steps[0] - (steps[1] - steps[0])
        repeated = (
            each[0] for other, each in self.steps.items() if previous < each[0] <= self.courses[other].last
        )
        return min(repeated)

    def goes_on_at(self, step: int, is_often: bool) -> bool:
        self.lowest = step if self.lowest is None else min(self.lowest, step)
        if step <= self.last or not (is_often or step > self.lowest):
            return False
        self.rows_beyond += 1
        return not self.went_back() or self.rows_beyond > _ROWS_TO_GO_ON


class Judge:
    def __init__(self, courses: Courses) -> None:
        self.was_finished = courses.is_finished
        self._axes = {counter: _Axis(counter, each) for counter, each in courses.by_counter.items() if each}
        by_size = sorted(self._axes, key=lambda each: -max(c.count for c in self._axes[each].often.values()))
        self.lead = next(
            (self._axes[each] for each in (SCRIPT_ROWS, "step", *by_size) if each in self._axes), None
        )
        self.undecided = set(self._axes)
        self.is_foreign = False
        """Whether the attempt has loaded another run's checkpoint."""
        self.has_gone_on = self._has_restarted = False
        """Whether the attempt has taken the run further, and whether it went back first."""
        self._names: Memo[Layout, str] = Memo()

    @property
    def is_lead_undecided(self) -> bool:
        return self.lead is not None and self.lead.counter in self.undecided

    @property
    def has_gone_back(self) -> bool:
        """Whether a step on the leading axis went back, which a restart may yet follow."""
        return self.lead is not None and self.is_lead_undecided and bool(self.lead.went_back())

    @property
    def is_at_the_beginning(self) -> bool:
        lead = self.lead
        return lead is not None and any(lead.steps[name][0] <= lead.first for name in lead.went_back())

    def is_fresh(self, counters: Iterable[str], step: int) -> bool:
        if (lead := self.lead) is None or not self.is_lead_undecided or lead.counter not in counters:
            return False
        return step <= (lead.last if self.is_foreign else lead.first)

    def is_worth_keeping(self, counters: Iterable[str], step: int) -> bool:
        """Whether a cut from `step` on would take much of a run that has finished."""
        if (lead := self.lead) is None or not self.is_lead_undecided or lead.counter not in counters:
            return False
        return self.was_finished and lead.last - step + 1 > _WORTH_KEEPING * (lead.last - lead.first + 1)

    def settle(self, counters: Iterable[str] | None = None) -> None:
        """Notes that these axes, or all, have been cut."""
        self.undecided.difference_update(self._axes if counters is None else counters)
        self.has_gone_on = self._has_restarted = True

    def cuts_for(self, rows: Iterable[Row], is_other_experiment: bool) -> Iterator[Cut]:
        """Stops once the leading axis is decided. The rows must then be given again, for the other axes."""
        for row in rows:
            # Version 0.2.0 stored a W&B script's rows among the bus's steps.
            axis = self._axes.get(row.counter) or self._axes.get(row.axis)
            if axis is None or axis.counter not in self.undecided:
                continue
            name = self._name_in(row.layout, axis)
            if axis is not self.lead and self.is_lead_undecided:
                self.has_gone_on |= name in axis.often and row.step > axis.last
                continue
            step = self._restart_at(axis, name, row) if name else None
            if step is not None and self._may_cut(axis, step, is_other_experiment):
                yield Cut(axis.counter, step, axis.last)
            elif step is not None or axis.goes_on_at(row.step, name in axis.often):
                self.undecided.remove(axis.counter)
                self.has_gone_on = True
            if axis is self.lead and not self.is_lead_undecided:
                return

    def _restart_at(self, axis: _Axis, name: str, row: Row) -> int | None:
        if self._has_restarted and name in axis.often and row.step <= axis.often[name].last:
            return row.step
        return axis.restart_shown_by(name, row)

    def _may_cut(self, axis: _Axis, step: int, is_other_experiment: bool) -> bool:
        if axis is not self.lead:  # It may be a counter that starts again in each attempt.
            return not axis.has_laps and (step > axis.first or axis.first == axis.last)
        return not axis.has_laps or (step <= axis.first and (self.was_finished or is_other_experiment))

    def _name_in(self, layout: Layout, axis: _Axis) -> str:
        """The one of its names that the run logged most, or "" if it has none of the run's."""
        if (name := self._names.get(layout)) is None:
            known = [each for each in layout.names if each in axis.courses]
            name = max(known, key=lambda each: axis.courses[each].count, default="")
            self._names.keep(layout, name, layout.names)
        return name
