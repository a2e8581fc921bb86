"""Moves what is ready from the queue to the journal, on the bus's thread.

Entries leave the queue strictly in turn, so one that waits for its device holds back those behind it.
"""

import math
import time
from collections import Counter
from itertools import filterfalse
from typing import Any

from busylog._base.failures import Failure
from busylog.capture.entries import Line, Logged, Media, Order, Pending
from busylog.capture.queue import Queue
from busylog.delivery.live_journal import LiveJournal
from busylog.journal.history import Limits
from busylog.journal.layouts import Layout
from busylog.journal.records import Data, Record, Rewound, Row, Taken
from busylog.reduce.futures import Futures
from busylog.reduce.parts import Part, Pause, Result
from busylog.reduce.ranks.combining import CombiningReducer
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.ranks.sending import SendingReducer
from busylog.reduce.reducer import TRAINER, Reducer
from busylog.reduce.timeline import Timeline
from busylog.reduce.windows import Update, WindowEnd
from busylog.runtime.checkpoint import Checkpoint
from busylog.runtime.continuity import Continuity
from busylog.runtime.feature import Feature
from busylog.runtime.last_attempt import EVENTS, LastAttempt
from busylog.runtime.media_writer import MediaWriter

_FRAME_BYTES, _FRAME_RECORDS = 1 << 20, 1500
"""In the queue's bytes. Encoding a frame holds the GIL for under a millisecond, and a reader holds a few."""
_TICK_BYTES = 32 << 20
_LINE_PATIENCE_SECONDS = 1.0
_REPEATS_AT_STEP_ZERO = 10


def _is_news(record: Record) -> bool:
    """Whether it is more than a point on a curve. A tracker's averages are printed, so they count."""
    return not isinstance(record, Row) or record.note is not None


class Dispatcher:
    def __init__(
        self,
        queue: Queue,
        journal: LiveJournal,
        media: MediaWriter,
        ranks: Ranks,
        session: str,
        continuity: Continuity,
        futures: Futures,
        features: list[Feature],
    ) -> None:
        self._continuity, self._features = continuity, features
        self._looked_at = 0
        self._queue, self._journal, self._media, self._ranks = queue, journal, media, ranks
        linked = CombiningReducer if ranks.rank == ranks.combiner else SendingReducer
        self.timeline = Timeline(session, continuity.is_yet_to_begin)
        shared = (ranks, self.timeline, self.add_record, queue.warn, futures)
        self.reducer = Reducer(*shared) if ranks.world == 1 else linked(*shared, queue.wake)
        self._latest: dict[str, int | float] = {}
        self.emitted = self.landed = self.lost = self.dropped = self.from_subscribers = 0
        self._last_attempt = LastAttempt(journal.writer, queue.warn)
        self._settings: list[tuple[int, Record]] = []
        self._batch: list[Record] = []
        self._has_news = False
        self.log = self._batch.append
        """Adds a feature's own record."""
        self._at_step_zero: Counter[Layout] | None = Counter()
        """How often the trainer has logged each layout at step 0. None once the check is over."""
        self._stuck_since = math.inf
        self._paused_at: dict[str, int] = {}

    def tick(self, is_urgent: bool, abandon_devices: bool) -> None:
        if abandon_devices:
            self._continuity.is_preparing = False
        if not self._continuity.is_preparing:
            self._end_frame()
            self._drain(abandon_devices)
        self.reducer.tick(is_urgent)
        is_stuck = time.monotonic() - self._stuck_since > _LINE_PATIENCE_SECONDS
        for entry in self._queue.lines(out_of_turn=is_stuck):
            self._take(entry)
        self._end_frame(may_wait=True)

    def _drain(self, abandon_devices: bool) -> None:
        batch, taken, frame_end = self._batch, 0, _FRAME_BYTES
        entry: Any
        for entry in self._queue.drain():
            if self._looked_at or (not batch and (taken >= _TICK_BYTES or not self._journal.has_room)):
                break
            if type(entry) is Order:
                if not self._end_frame(may_wait=True) or entry.call():
                    break
                continue
            if entry.awaited and not self._has_landed(entry, abandon_devices):
                break
            self._take(entry)
            taken += entry.size
            if taken >= frame_end or len(batch) >= _FRAME_RECORDS:
                self._end_frame(may_wait=True)
                frame_end = taken + _FRAME_BYTES
        self._end_frame(may_wait=True)
        if taken:
            self._queue.free(taken)

    def _has_landed(self, entry: Logged, abandon_devices: bool) -> bool:
        """Also True if the device is given up on. What has reached the host by then is kept."""
        stuck_since, self._stuck_since = self._stuck_since, math.inf
        try:
            if all(each.passed() for each in entry.awaited):
                self.landed += 1
                return True
            if not abandon_devices:
                self._stuck_since = min(stuck_since, time.monotonic())
                return False
        except Exception as error:
            cause = Failure.of(error).message
            self._queue.warn(f"a device failed, and the values still on it are lost ({cause})", "device")
        lost = sum(each.give_up() for each in entry.awaited)
        if lost and type(entry) is Pending and isinstance(entry.item, Media):
            lost = 1
            if self._queue.claim(entry.item):
                self._queue.free(entry.item.size, media=True)
        self.lost += lost
        return True

    def _take(self, entry: Any) -> None:
        awaited, item = entry.awaited, None
        try:
            if type(item := entry.made()) is Row:
                if (steps := self.reducer.steps[entry.source]).open and item.counter in steps.open:
                    steps.reach(item.counter, item.step)
                if self._at_step_zero is not None and entry.source == TRAINER:
                    self._warn_if_no_step_is_given(item, self._at_step_zero)
                self._batch.append(item)
            elif type(item) is Data:
                self._take_data(item, entry.source)
            elif type(item) is Media:
                awaited = ()  # The media writer releases them.
                self._take_media(item, entry.source)
            elif type(item) is Update:
                self.reducer.add(entry.source, item)
            elif type(item) is WindowEnd:
                self.reducer.end_window(item)
            elif type(item) is Part:
                self.reducer.add_part(item)
            elif type(item) is Line:
                entry.item = None
                self.reducer.add_line(item.record)
        except Exception as error:  # A kind's checks missed something. Only this event may be lost.
            self.dropped += 1
            self._queue.warn(f"an event could not be logged ({Failure.of(error).message})", "bad event")
        if entry.source != TRAINER:
            self.from_subscribers += 1
            if self._continuity.is_watching and type(item) is Row:
                self._continuity.of_subscribers.add(item.layout)
        for each in awaited:
            each.release()

    def _take_data(self, record: Data, source: str) -> None:
        if record.axis in (steps := self.reducer.steps[source]).open:
            steps.reach(record.axis, record.step or 0)
        self.add_record(record)

    def _take_media(self, media: Media, source: str) -> None:
        if media.store is None:  # It was shed.
            return
        # A file with no record takes the previous record's position, so that the next barrier waits.
        self._media.add(self._journal.end + len(self._batch) - (media.record is None), media)
        if media.record is not None:
            self._take_data(media.record, source)

    def add_record(self, record: Record | Result) -> None:
        if isinstance(record, Result):
            for feature in self._features:
                feature.on_result(record)
            return
        if isinstance(record, Data) and any(feature.holds(record) for feature in self._features):
            return
        if record.traits.is_setting:
            self._settings.append((self._journal.end + len(self._batch), record))
        if isinstance(record, Data):
            for feature in self._features:
                feature.on_record(record)
        self._has_news |= _is_news(record)
        self._batch.append(record)

    def log_what_is_held(self) -> bool:
        """Returns whether the features held anything."""
        before = self.emitted
        for feature in self._features:
            feature.log_what_is_held()
        self._end_frame()
        return self.emitted > before

    def _end_frame(self, *, may_wait: bool = False) -> bool:
        """Returns False if the batch waits for a rewind, which is being prepared."""
        batch, continuity = self._batch, self._continuity
        if is_watched := continuity.is_watching:
            continuity.look_at(batch[self._looked_at :])
            if may_wait and continuity.is_preparing and batch:
                self._looked_at = len(batch)
                return False
            continuity.rewind_if_due(self._append)
        if batch:
            if self._ranks.all_write:
                for record in batch:
                    record.rank = self._ranks.rank
            for feature in self._features:
                feature.on_frame(batch)
            self._append(batch)
            if is_watched:
                continuity.remember(batch)
            self.emitted += len(batch)
            batch.clear()
        self._looked_at = 0
        return True

    def _warn_if_no_step_is_given(self, row: Row, counts: Counter[Layout]) -> None:
        counts[row.layout] += 1
        if row.step == 0 and counts[row.layout] == _REPEATS_AT_STEP_ZERO:
            self._queue.warn(
                f"{row.layout.names[0]!r} keeps being logged at {row.axis} 0, as steps don't advance by "
                "themselves. Give one, as in Metrics(values, step), or call bus.set_step(step) in the loop"
            )
        elif row.step == 0 and len(counts) < 1000:
            return
        self._at_step_zero = None

    def add_from_elsewhere(self, records: list[Record], taken: Taken) -> None:
        """Other processes' events bypass the queue, so a device that has hung doesn't hold them up."""
        self._end_frame()
        self._has_news = any(map(_is_news, records))
        self._append(records, taken)

    def _append(self, records: list[Any], taken: Taken | None = None) -> None:
        layouts = self._journal.append_records(records, taken, self._has_news).layouts
        self._has_news = False
        newest: dict[Layout, Row] = {}
        for record in reversed(records):
            if len(newest) == len(layouts):
                break
            if type(record) is Row:
                newest.setdefault(record.layout, record)
        for row in reversed(newest.values()):
            self._latest.update(row.values)

    def latest(self, name: str) -> int | float | None:
        """The newest value of `name` that has left the queue. Any thread may call this."""
        rows = (record for record in reversed(self._batch.copy()) if type(record) is Row)
        row = next((row for row in rows if name in row.layout.names), None)
        return self._latest.get(name) if row is None else row.values[name]

    # Orders, which come through the queue.

    def reach(self, steps: dict[str, int]) -> None:
        for axis, step in steps.items():
            self.reducer.steps[TRAINER].reach(axis, step)

    def pause(self, steps: dict[str, int], why: Pause | None) -> None:
        """Completes the steps that are being reduced. `why` is None for a rewind or a close."""
        self.reach(steps)
        self._paused_at, sums = steps, self.reducer.steps[TRAINER]
        sums.pause(why, steps) if why else sums.leave_all()
        self.complete_subscribers_steps()
        self._end_frame()

    def complete_subscribers_steps(self) -> None:
        for source in self.reducer.steps.keys() - {TRAINER}:
            self.reducer.steps[source].leave_all()

    def mark(self, checkpoint: Checkpoint) -> None:
        self.pause(checkpoint.steps, "checkpoint")
        self._journal.append_note(checkpoint.mark)
        self._continuity.remember([checkpoint.mark])
        self.timeline.note_checkpoint(checkpoint.number, checkpoint.steps)

    def rewind(self, rewind: Rewound) -> bool:
        """Returns True if it has to wait."""
        if self._continuity.waits_before(rewind):
            return True
        early = self.reducer.early_rows()
        self._note_rewind(rewind)
        if self._journal.end:
            self._latest.clear()
            self._journal.append_note(rewind)
            self._batch += filterfalse(Limits.of(rewind).keep, early)
        return False

    def _note_rewind(self, rewind: Rewound) -> None:
        self.timeline.note_rewind(rewind, self._paused_at)
        for feature in self._features:
            feature.on_rewind()

    def go_back(
        self, to: Checkpoint, now: float, is_from_this_session: bool, guest_steps: dict[str, int]
    ) -> bool:
        position = to.position_in(self._journal.outline)
        mark = None if to.session_start is None else (to.session, to.number)
        rewind = Rewound(
            now, "step", to.steps.get("step", 0) + 1, position, to.time, mark, to.steps, guest_steps
        )
        if not is_from_this_session:
            self._last_attempt.warn_of_holes(to.mark, {EVENTS: to.steps, **to.last_steps})
        if position is None or position == self._journal.end:
            if not is_from_this_session:
                self._continuity.judge.settle()
            self._note_rewind(rewind)
            return False
        if self.rewind(rewind):
            return True
        # A restarted script logs its hparams before it loads its checkpoint, so they must survive the rewind.
        again = [] if is_from_this_session else [record for _, record in self._settings]
        self._settings = [(at, record) for at, record in self._settings if at < position]
        for record in again:
            self.add_record(record)
        return False
