"""One folder, one history: acts on what a new attempt turns out to be. It runs on the bus's thread.

A restart becomes a rewind. The attempt has logged a step or two by then, so those are written again after it.
If the rewind makes way for another experiment, the old run is first copied to a folder of its own.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from secrets import token_hex
from time import monotonic, time
from typing import Any

from busylog._base.failures import Failure
from busylog._base.text import printable, utf8
from busylog._base.threads import Lane, Wakeup
from busylog._base.warner import Warner
from busylog.delivery.live_journal import LiveJournal
from busylog.journal.courses import Courses
from busylog.journal.history import Cuts, Limits
from busylog.journal.layouts import Layout, shown_axis
from busylog.journal.outline import thing_of
from busylog.journal.records import Closed, Data, Marked, Opened, Record, Rewound, Row, StartedFrom, Status
from busylog.reading.run import last_opening, last_status, settings_as_text
from busylog.runtime.copies import keep_earlier
from busylog.runtime.judge import Judge, Restart, first_repeated

_MOST_REMEMBERED = 100_000
_ROWS_THAT_ONLY_ADD, _MOST_ROWS_HELD, _LONGEST_HOLD_SECONDS = 100, 5000, 600.0


class Continuity:
    def __init__(
        self, journal: LiveJournal, session: str, warn: Warner, lane: Lane, *, is_owner: bool
    ) -> None:
        outline = journal.outline
        self._journal, self._session, self._warn, self._lane = journal, session, warn, lane
        self.judge = Judge(outline.courses if is_owner else Courses())
        self._start, self._began, self._opened_at = journal.end, monotonic(), time()
        self.problem: str | None = None
        self.old_status = last_status(outline) if is_owner and last_opening(outline) else None
        self._old_hparams = settings_as_text(Cuts(outline.all(Rewound)).kept(outline.hparams))
        self._rows = 0
        self._written: list[Record | Marked] = []
        """What a rewind may have to write again."""
        self.of_subscribers: set[Layout] = set()
        self._restart: Restart | None = None
        self._is_due = False
        """Whether the restart was inferred, and its rewind is yet to be written."""
        self._asked = Wakeup()
        self.is_preparing = self.is_busy = False
        """The queue waits while a rewind is being prepared. The earlier run's files come after that."""
        self._repeats_from: tuple[int, float] | None = None
        self._kept_as: Path | None = None

    @property
    def is_watching(self) -> bool:
        return self.judge.is_undecided or self._is_due or self.is_yet_to_begin()

    def is_yet_to_begin(self) -> bool:
        """Whether the run had an earlier attempt, and this one has logged no metrics."""
        return self.old_status is not None and not self._rows

    def holds_back(self, *, is_awaited: bool) -> bool:
        """Whether a service must wait, so that the old run there gets nothing of another experiment."""
        judge = self.judge
        if self.is_preparing or self._is_due:
            return True
        if not judge.is_undecided:
            return False
        if judge.has_other_hparams or judge.has_gone_back:
            return self._rows < _MOST_ROWS_HELD and (judge.has_gone_back or not self._rows or not is_awaited)
        is_early = self._rows < _ROWS_THAT_ONLY_ADD and monotonic() < self._began + _LONGEST_HOLD_SECONDS
        return is_early and not is_awaited

    # What the attempt logs.

    def look_at(self, records: list[Any]) -> None:
        """Call this before they are written."""
        judge, old = self.judge, self._old_hparams
        judge.has_other_hparams |= any(
            old.get(name, new) != new for name, new in settings_as_text(records).items()
        )
        for each in records:
            if type(each) is Data and each.guest is None and each.step is not None:
                judge.first_steps.setdefault(thing_of(each), each.step)
        rows = [each for each in records if type(each) is Row and each.guest is None and not each.detail]
        self._rows += sum(row.layout not in self.of_subscribers for row in rows)
        if (
            judge.is_undecided
            and not self._restart
            and (restart := judge.restart_shown_by(rows, self.of_subscribers))
        ):
            self._infer(restart)

    def _infer(self, restart: Restart) -> None:
        self._is_due = True
        self._prepare(restart)

    def remember(self, written: list[Record] | list[Marked]) -> None:
        if len(self._written) > _MOST_REMEMBERED and not self._is_due:
            self.judge.is_undecided = False
        if self.judge.is_undecided or self._is_due:
            self._written += written
        else:
            self._written.clear()

    def rewind_if_due(self, append: Callable[[list[Record]], None]) -> None:
        if not self._is_due or self.is_preparing or (restart := self._restart) is None:
            return
        self._is_due = False
        self.judge.settle()
        rewind, axis = (
            Rewound(time(), restart.counter, restart.step, is_inferred=True),
            shown_axis(restart.counter),
        )
        rewind.restarted_at = self._opened_at
        if self._repeats_from:
            rewind.to, rewind.after = self._repeats_from
            rewind.steps = {restart.counter: restart.step - 1}
            rewind.guest_steps = {axis: restart.step}  # A checkpoint is often named after the next step.
            rewind.additions = self._additions_since(rewind.to)
        if restart.keeps_the_old_run and not self._kept_as:
            self.problem = (
                "the folder's earlier run was not set apart, so this job's points follow that run's"
            )
            return
        if not (restart.is_fresh or self._repeats_from):
            return
        if restart.keeps_the_old_run:
            self._warn(self._split(rewind, is_fresh=restart.is_fresh))
        else:
            self._warn(
                f"this job restarted at {axis} {restart.step:,}, so it replaces what the run had from there "
                f"to {axis} {restart.last:,}"
            )
        self._journal.append_note(rewind)
        self._write_again(rewind, append)

    def _additions_since(self, position: int) -> list[tuple[float, float]]:
        ends = [
            note
            for at, note in self._journal.outline.notes
            if at >= position and isinstance(note, Opened | Closed)
        ]
        return [
            (opened.time, closed.time)
            for opened, closed in pairwise(ends)
            if isinstance(closed, Closed) and closed.status == "finished" and closed.run_status
        ]

    def _write_again(self, rewind: Rewound, append: Callable[[list[Record]], None]) -> None:
        limits = Limits.of(rewind)
        for is_mark, group in groupby(self._written, lambda each: type(each) is Marked):
            some: list[Any] = list(group)
            if is_mark:
                for mark in some:
                    self._journal.append_note(mark)
            elif dropped := [record for record in some if not limits.keep(record)]:
                append(dropped)

    # What the script says.

    def waits_before(self, rewind: Rewound) -> bool:
        """Prepares a rewind that was called for. It has to wait while the old run is being copied."""
        if rewind.mark and rewind.mark[0] == self._session:  # It only undoes a part of this attempt.
            numbers = [each.number if type(each) is Marked else None for each in self._written]
            if rewind.mark[1] in numbers:
                del self._written[numbers.index(rewind.mark[1]) + 1 :]
            return False
        if (restart := self._called_for(rewind)) and not self._restart:
            self._prepare(restart)
        if self.is_preparing:
            return True
        if restart and self._kept_as:  # It was asked for, so it is no cause for a warning.
            news = self._split(rewind, is_fresh=restart.is_fresh)
            self._warn.aside(partial(print, file=sys.stderr), printable(news[0].upper() + news[1:]))
        self.judge.settle()
        return False

    def _called_for(self, rewind: Rewound) -> Restart | None:
        """Returns None unless the old run is to be kept."""
        if rewind.to is None:
            restart = self.judge.restart_called_for(dict.fromkeys(rewind.counters, rewind.step))
        else:
            counters = self._journal.outline.courses.by_counter
            restart = self.judge.restart_called_for(
                {each: rewind.steps.get(each, 0) + 1 for each in counters}
            )
            splits = [at for at, note in self._journal.outline.all(Rewound) if note.run_id]
            is_an_earlier_runs = bool(splits) and rewind.to <= splits[-1]
            restart = restart and restart._replace(is_fresh=is_an_earlier_runs)
        if restart and (restart.is_fresh or restart.keeps_the_old_run):
            return restart._replace(keeps_the_old_run=True)
        return None

    def note_foreign_checkpoint(self) -> None:
        """If the steps now go back, they don't repeat this run's."""
        self.judge.is_foreign = True

    def note_restart(self) -> None:
        """This attempt is the run's own job again, even if it has no steps left to do."""
        self.judge.has_gone_on = True

    def note_fresh_start(self) -> None:
        """A framework knows that its training starts from the beginning, before the steps show it."""
        if self.judge.is_undecided and self.judge.had_trained and not self._restart:
            self._infer(self.judge.fresh_start())

    # The end of the attempt.

    def conclude(self, status: Status) -> None:
        """Other hparams make another experiment even of one step, unless that is a finished evaluation."""
        judge = self.judge
        if judge.is_undecided and judge.has_other_hparams and not self._restart:
            if judge.is_at_the_beginning and (status != "finished" or not judge.had_trained):
                self._infer(judge.fresh_start())
            elif status != "finished" and not self._rows:  # Its hparams led to nothing.
                beyond = judge.fresh_start().last + 1
                self._journal.append_note(
                    Rewound(time(), "step", beyond, self._start, time(), (self._session, 0))
                )
        judge.is_undecided &= self._is_due

    def status_kept(self, status: Status, *, is_chosen: bool, has_error: bool) -> Status | None:
        """The run's old status, if the attempt has only added to the run."""
        if is_chosen and (self._rows or not has_error):
            return None
        if self.judge.has_gone_on or (self._rows and not self.judge.had_trained):
            return None
        is_failed_restart = status != "finished" and not self._rows and self.old_status != "finished"
        return None if is_failed_restart else self.old_status

    # Preparing a rewind.

    def _prepare(self, restart: Restart) -> None:
        self._restart = restart
        self.is_preparing = self.is_busy = True
        self._asked.set()

    async def prepare_when_asked(
        self, update_files: Callable[[Path], None], on_ready: Callable[[], None]
    ) -> None:
        await self._asked.wait()
        restart, writer = self._restart, self._journal.writer
        assert restart and writer
        try:
            if self._is_due and not restart.is_fresh:
                search = (writer.path, restart, self.judge.first_steps.copy(), self._start)
                self._repeats_from = await self._lane.run(first_repeated, *search)
            if restart.keeps_the_old_run:
                await self._journal.sync()
                self._kept_as = await self._lane.run(keep_earlier, writer.path.parent, self._session)
                self.is_preparing = False
                on_ready()
                await self._lane.run(update_files, self._kept_as)
        except Exception as error:
            self._warn(f"the folder's earlier run could not be set apart ({Failure.of(error).message})")
        finally:
            self.is_preparing = self.is_busy = False
            on_ready()

    def _split(self, rewind: Rewound, *, is_fresh: bool) -> str:
        """Makes the rewind the start of another run, and says so."""
        old_id = self._journal.outline.run_id or ""
        rewind.run_id = token_hex(6)
        rewind.purges_until = self._start if is_fresh else None
        if rewind.is_fresh:
            return f"this job starts from the beginning, so the folder's earlier run is now {self._kept_as}"
        if not is_fresh:
            self._journal.append_note(StartedFrom(time(), old_id, utf8(str(self._kept_as)), rewind.step - 1))
        place = f"{shown_axis(rewind.axis)} {rewind.step:,}"
        return f"this job branches off at {place}, so the folder's earlier run is now {self._kept_as}"
