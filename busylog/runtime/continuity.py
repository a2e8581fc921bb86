"""One folder, one history: acts on what a new attempt turns out to be. It runs on the bus's thread.

A restart becomes a rewind. The attempt has logged a step or two by then, so those are written again after it.
If the rewind makes way for another experiment, the old run is first copied to a folder of its own.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from secrets import token_hex
from typing import Any

from busylog._base.failures import Failure
from busylog._base.text import printable, utf8
from busylog._base.threads import Lane, Wakeup
from busylog._base.warner import Warner
from busylog.capture.checks import MAX_STEP
from busylog.delivery.live_journal import LiveJournal
from busylog.events import HParams
from busylog.journal.courses import Courses
from busylog.journal.history import NO_LIMITS, Cuts
from busylog.journal.layouts import Layout, shown_axis
from busylog.journal.records import Data, Marked, Record, Rewound, Row, StartedFrom, Status
from busylog.reading import hparams
from busylog.reading.restore import to_event
from busylog.reading.run import last_opening, last_status
from busylog.runtime.copies import keep_earlier
from busylog.runtime.judge import Cut, Judge

_MOST_REMEMBERED = 100_000
_ROWS_THAT_ONLY_ADD, _LONGEST_HOLD_SECONDS = 100, 600.0


class Continuity:
    def __init__(self, journal: LiveJournal, session: str, warn: Warner, *, is_owner: bool) -> None:
        outline = journal.outline
        self._journal, self._session, self._warn = journal, session, warn
        self._judge = Judge(outline.courses if is_owner else Courses())
        self._start, self._began = journal.end, time.monotonic()
        self.old_status = last_status(outline) if is_owner and last_opening(outline) else None
        cuts = Cuts(outline.all(Rewound))
        self._old_hparams = _settings([each for at, each in outline.hparams if cuts.limits_at(at).keep(each)])
        self._has_other_hparams = False
        self._rows = 0
        self._written: list[Record | Marked] = []
        """What a rewind may have to write again."""
        self.of_subscribers: set[Layout] = set()
        self._due: list[Cut] = []
        self._lane = Lane("earlier") if self._judge.lead else None
        self._wakeup = Wakeup()
        self.is_copying = self.is_busy = False
        self._kept_as: Path | None = None
        self._has_tried_to_keep = self._has_spoken = False

    @property
    def is_watching(self) -> bool:
        return bool(self._judge.undecided or self._due) or (self.old_status is not None and not self._rows)

    def holds_back(self, *, is_awaited: bool) -> bool:
        """Whether a service must wait, so that the old run there gets nothing of another experiment."""
        if self.is_copying or self._due:
            return True
        if not self._judge.is_lead_undecided or time.monotonic() > self._began + _LONGEST_HOLD_SECONDS:
            return False
        is_suspect = self._judge.has_gone_back or (self._has_other_hparams and not self._rows)
        return self._rows < _ROWS_THAT_ONLY_ADD and (is_suspect or not is_awaited)

    # What the attempt logs.

    def look_at(self, records: list[Record]) -> None:
        """Call this before they are written."""
        new = _settings([each for each in records if type(each) is Data and each.kind == "HParams"])
        self._has_other_hparams |= any(
            self._old_hparams.get(name, each) != each for name, each in new.items()
        )
        rows, was_undecided = self._own_rows(records), self._judge.is_lead_undecided
        self._rows += len(rows)
        if self._due or self.is_copying:
            return
        self._decide(rows)
        if was_undecided and not self._judge.is_lead_undecided:
            self._decide(self._own_rows([*self._written, *records]))

    def _own_rows(self, records: list[Any]) -> list[Row]:
        rows = (each for each in records if type(each) is Row and each.guest is None and not each.detail)
        return [row for row in rows if row.layout not in self.of_subscribers]

    def _decide(self, rows: list[Row]) -> None:
        judge = self._judge
        for cut in judge.cuts_for(rows, self._has_other_hparams):
            self._due.append(cut)
            if judge.is_fresh([cut.counter], cut.step) or judge.is_worth_keeping([cut.counter], cut.step):
                self._start_keeping()
                return
            judge.settle([cut.counter])

    def remember(self, written: list[Record] | list[Marked]) -> None:
        if self._judge.undecided or self._due:
            self._written += [each for each in written if type(each) is Marked or each.counter]  # type: ignore[union-attr]
        if len(self._written) > _MOST_REMEMBERED and not self._due:
            self._judge.undecided.clear()
        if not (self._judge.undecided or self._due):
            self._written.clear()

    def cut_if_due(self, unwritten: list[Record], append: Callable[[list[Record]], None]) -> None:
        """Writes the rewinds that are due. `unwritten` has been looked at, and comes after them."""
        while self._due and not self.is_copying:
            cut, judge = self._due.pop(0), self._judge
            rewind = Rewound(time.time(), cut.counter, cut.step, is_inferred=True)
            rewind.guest_steps = {cut.counter: cut.step}  # A checkpoint is often named after the next step.
            if not self._has_tried_to_keep or not judge.is_lead_undecided:
                self._say_once(_replaced(cut))
            elif self._kept_as:
                self._say_once(self._split(rewind, is_fresh=judge.is_fresh([cut.counter], cut.step)))
            else:
                judge.undecided.clear()
                judge.has_gone_on = True
                return
            self._journal.append_note(rewind)
            self._write_again(rewind, append)
            was_undecided = judge.is_lead_undecided
            judge.settle(None if rewind.is_fresh else [cut.counter])
            if was_undecided:
                self._decide(self._own_rows([*self._written, *unwritten]))

    def _say_once(self, news: str) -> None:
        """The other axes follow the first one's restart."""
        if not self._has_spoken:
            self._warn(news)
        self._has_spoken = True

    def _write_again(self, rewind: Rewound, append: Callable[[list[Record]], None]) -> None:
        limits = NO_LIMITS.cut_by(rewind)
        for is_mark, group in groupby(self._written, lambda each: type(each) is Marked):
            some: list[Any] = list(group)
            if is_mark:
                for mark in some:
                    self._journal.append_note(mark)
            elif dropped := [record for record in some if not limits.keep(record)]:
                append(dropped)

    # What the script asks for.

    def waits_before(self, rewind: Rewound) -> bool:
        """Prepares a rewind that was called for. It has to wait while the old run is being copied."""
        judge = self._judge
        if rewind.mark and rewind.mark[0] == self._session:  # It only undoes a part of this attempt.
            numbers = [each.number if type(each) is Marked else None for each in self._written]
            if rewind.mark[1] in numbers:
                del self._written[numbers.index(rewind.mark[1]) + 1 :]
            return False
        if rewind.to is None:
            counters, step = rewind.counters, rewind.step
            is_fresh, is_crossing = judge.is_fresh(counters, step), False
        else:
            counters = (judge.lead.counter,) if judge.lead else ()
            step = min((rewind.steps.get(each, 0) + 1 for each in counters), default=0)
            splits = (at for at, note in self._journal.outline.all(Rewound) if note.run_id)
            is_fresh, is_crossing = False, judge.is_lead_undecided and rewind.to <= max(splits, default=-1)
        is_split = is_fresh or is_crossing or judge.is_worth_keeping(counters, step)
        if is_split and not self._has_tried_to_keep:
            self._start_keeping()
        if self.is_copying:
            return True
        if is_split and self._kept_as:
            news = self._split(rewind, is_fresh=is_fresh or is_crossing)
            self._warn.aside(partial(print, file=sys.stderr), printable(news[0].upper() + news[1:]))
        judge.settle(rewind.counters if rewind.to is None and not is_fresh else None)
        return False

    def note_checkpoint_loaded(self) -> None:
        self._judge.settle()

    def note_foreign_checkpoint(self) -> None:
        """If the steps now go back, they don't repeat this run's."""
        self._judge.is_foreign = True

    # The end of the attempt.

    def conclude(self, status: Status) -> None:
        """An attempt with other hparams is another experiment, even if it ended at its first step."""
        judge = self._judge
        if (lead := judge.lead) and judge.is_lead_undecided and self._has_other_hparams and not self._due:
            if judge.is_at_the_beginning:
                self._due.append(Cut(lead.counter, lead.first, lead.last))
                self._start_keeping()
            elif status != "finished" and not self._rows and judge.was_finished:
                self._journal.append_note(self._undoing_this_attempt())  # Its hparams led to nothing.
        if not self._due:
            judge.undecided.clear()

    def _undoing_this_attempt(self) -> Rewound:
        by_counter = self._journal.outline.courses.by_counter
        steps = {
            counter: max(each.last for each in by_counter[counter].values())
            for counter in self._judge.undecided
        }
        now, everything = time.time(), dict.fromkeys(steps, MAX_STEP)
        return Rewound(
            now, "step", steps.get("step", 0) + 1, self._start, now, (self._session, 0), steps, everything
        )

    def note_restart(self) -> None:
        """This attempt is the run's own job again, even if it has no steps left to do."""
        self._judge.has_gone_on = True

    def status_kept(self, status: Status, *, is_chosen: bool, has_error: bool) -> Status | None:
        """The run's old status, if the attempt has only added to the run."""
        if is_chosen and (self._rows or not has_error):
            return None
        lead = self._judge.lead
        had_trained = lead is not None and lead.last > lead.first
        if self._judge.has_gone_on or (self._rows and not had_trained):
            return None
        is_failed_restart = status != "finished" and not self._rows and self.old_status != "finished"
        return None if is_failed_restart else self.old_status

    # Keeping the old run.

    def _start_keeping(self) -> None:
        self.is_copying = self.is_busy = self._has_tried_to_keep = True
        self._wakeup.set()

    def give_up_keeping(self) -> None:
        self.is_copying = False

    async def keep_when_asked(
        self, update_files: Callable[[Path], None], on_copied: Callable[[], None]
    ) -> None:
        await self._wakeup.wait()
        assert self._lane and self._journal.writer
        try:
            await self._journal.sync()
            run_dir = self._journal.writer.folder_now() or self._journal.writer.path.parent
            kept_as = await self._lane.run(keep_earlier, run_dir, self._session)
            self._kept_as, self.is_copying = kept_as if self.is_copying else None, False
            on_copied()
            await self._lane.run(update_files, kept_as)
        except Exception as error:
            self._warn(f"the folder's earlier run could not be set apart ({Failure.of(error).message})")
        finally:
            self.is_copying = self.is_busy = False
            on_copied()

    def _split(self, rewind: Rewound, *, is_fresh: bool) -> str:
        """Makes the rewind the start of another run, and says so."""
        old_id = self._journal.outline.run_id or ""
        rewind.run_id = token_hex(6)
        rewind.purges_until = self._start if is_fresh else None
        if rewind.is_fresh:
            return f"this job starts from the beginning, so the folder's earlier run is now {self._kept_as}"
        if not is_fresh:
            self._journal.append_note(
                StartedFrom(time.time(), old_id, utf8(str(self._kept_as)), rewind.step - 1)
            )
        place = f"{shown_axis(rewind.axis)} {rewind.step:,}"
        return f"this job branches off at {place}, so the folder's earlier run is now {self._kept_as}"

    def stop(self) -> None:
        if self._lane:
            self._lane.stop()


def _replaced(cut: Cut) -> str:
    axis = shown_axis(cut.counter)
    return (
        f"this job restarted at {axis} {cut.step:,}, so it replaces what the run had from there to "
        f"{axis} {max(cut.step, cut.last):,}"
    )


def _settings(records: list[Any]) -> dict[str, str]:
    """As text, so that a NaN equals itself."""
    merged: dict[str, Any] = {}
    for record in records:
        if isinstance(event := to_event(record, Path()), HParams):
            merged = hparams.merged(merged, event)
    return {name: repr(value) for name, value in hparams.flattened(merged).items()}
