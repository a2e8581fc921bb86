"""Moves what is ready from the queue to the journal.

Entries leave the queue strictly in turn, so one that waits for its device holds back those behind it.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from busylog.capture.inbox import Inbox
from busylog.capture.pending import MediaJob, Message, Pending
from busylog.capture.scalars import as_stored
from busylog.capture.weighted import Weighted, WindowEnd
from busylog.journal.history import position_of
from busylog.journal.records import Data, Marked, Record, Rewound, Scalars
from busylog.reduce.ranks import Ranks
from busylog.runtime.barriers import Closing
from busylog.runtime.encoder import Encoder
from busylog.runtime.failures import Failure
from busylog.runtime.rank_exchanges import exchange_for
from busylog.runtime.rewinds import BackwardSteps, Restore
from busylog.runtime.tail import Tail
from busylog.warner import Warner

_FRAME_BYTES = 1 << 19  # As the queue counts them. Encoding a frame holds the GIL for under a millisecond.
_TICK_BYTES = 32 << 20
_MESSAGE_PATIENCE_SECONDS = 1.0


class StepsGiven(NamedTuple):
    steps: dict[str, int]
    completes: bool = False
    is_flush: bool = False


class Dispatcher:
    def __init__(
        self,
        inbox: Inbox,
        tail: Tail,
        encoder: Encoder,
        ranks: Ranks,
        job: str,
        warn: Warner,
        on_order: Callable[[object], None],
    ) -> None:
        """`on_order` gets the entries that are for the runtime: barriers and subscriptions."""
        self.inbox, self.tail, self.encoder, self.warn = inbox, tail, encoder, warn
        self.exchange = exchange_for(ranks, self._add_record, warn, job, inbox.wake)
        self.latest: dict[str, int | float] = {}
        self.emitted = self.lost = 0
        self.closing: Closing | None = None
        self.is_sealed = False
        """Nothing more is taken, as the subscribers have been told where the run ends."""
        self._ranks, self._on_order = ranks, on_order
        self._backward = BackwardSteps(tail.writer, warn)
        self._hparams: list[tuple[int, Data]] = []
        self._batch: list[Record] = []
        self._steps_sent: dict[str, int] = {}
        self._steps_completed: dict[str, int] = {}
        self._stuck_since = math.inf

    def tick(self, is_urgent: bool) -> None:
        self._drain()
        inbox = self.inbox
        self.exchange.tick(is_urgent)
        if not inbox.entries or not isinstance(inbox.entries[0][0], Pending | MediaJob):
            self._stuck_since = math.inf
        is_stuck = time.monotonic() - self._stuck_since > _MESSAGE_PATIENCE_SECONDS
        while inbox.messages and (inbox.messages[0].record is None or is_stuck):
            self._take_message(inbox.messages.popleft())
        self.end_frame()
        # `set_step` queues nothing, so the steps that it gives are sent along now, behind all before them.
        if (
            (self.exchange.steps.open or self._ranks.world > 1)
            and inbox.steps != self._steps_sent
            and not self.closing
        ):
            self._steps_sent = inbox.steps.copy()
            inbox.entries.append((StepsGiven(self._steps_sent), 0))

    def _drain(self) -> None:
        entries, latest, batch, steps = self.inbox.entries, self.latest, self._batch, self.exchange.steps
        taken = framed = 0
        if self.is_sealed:
            return  # Only another thread's late `emit` can be left, and the report counts it.
        while entries and taken < _TICK_BYTES and (batch or self.tail.has_room):
            item = entries[0]
            entry, size = item[0], item[1]
            if type(entry) is dict:
                if steps.open:
                    steps.reach("step", item[3])
                if entry:
                    latest.update(values := as_stored(entry))
                    batch.append(Scalars(item[2], "step", item[3], values))
            elif type(entry) is Scalars and not steps.open:
                latest.update(entry.values)
                batch.append(entry)
            elif not self._take(entry):
                break
            entries.popleft()
            taken += size
            if taken - framed >= _FRAME_BYTES:
                self.end_frame()
                framed = taken
        self.end_frame()
        if taken:
            self.inbox.free(taken)

    def end_frame(self) -> None:
        if self._batch:
            if self._ranks.all_write:
                for record in self._batch:
                    record.rank = self._ranks.rank
            if self._backward.last:
                self._backward.check(self._batch)
            self.tail.append_records(self._batch)
            self.emitted += len(self._batch)
            self._batch.clear()

    def _take(self, entry: Any) -> bool:
        """False if the entry has to stay at the head of the queue."""
        if isinstance(entry, Pending | MediaJob):
            return self._take_from_device(entry)
        if isinstance(entry, Scalars | Data):
            if entry.axis in self.exchange.steps.open and entry.step is not None:
                self.exchange.steps.reach(entry.axis, entry.step)
            self._add_record(entry)
        elif isinstance(entry, Weighted):
            self.exchange.add(entry)
        elif isinstance(entry, WindowEnd):
            self.exchange.end_window(entry)
        elif isinstance(entry, Message):
            self._take_message(entry)
        elif isinstance(entry, StepsGiven):
            for axis, step in entry.steps.items():
                self.exchange.steps.reach(axis, step)
            if entry.completes:
                self._steps_completed = entry.steps
                self.exchange.steps.complete(entry.is_flush)
        elif entry is not None:
            self.end_frame()
            self._take_order(entry)
        return True

    def _take_message(self, message: Message) -> None:
        record, message.record = message.record, None
        if record is not None:
            self.exchange.add_message(record)

    def _take_order(self, entry: object) -> None:
        if isinstance(entry, Restore):
            self._restore(entry)
        elif isinstance(entry, Rewound):
            self._rewind(entry)
        elif isinstance(entry, Marked):
            self.tail.append_note(entry)
            self.exchange.note_checkpoint(entry.time, self._steps_completed)
        else:
            self._on_order(entry)

    def _add_record(self, record: Record) -> None:
        if isinstance(record, Scalars):
            self.latest.update(record.values)
        elif record.kind == "HParams":
            self._hparams.append((self.tail.end + len(self._batch), record))
        self._batch.append(record)

    def _take_from_device(self, entry: Pending | MediaJob) -> bool:
        try:
            if entry.is_ready():
                if isinstance(entry, MediaJob):
                    if entry.store is not None:  # Else it was shed while it waited.
                        self.encoder.add(self.tail.end + len(self._batch), entry)
                        self._take(entry.record)
                else:
                    self._take(entry.resolve())
                self._stuck_since = math.inf
                return True
            self._stuck_since = min(self._stuck_since, time.monotonic())
            if self.closing is None or time.monotonic() < self.closing.abandon_fences_at:
                return False
        except Exception as error:
            self.warn(f"a device failed, and its values are lost ({Failure.of(error).message})", "device")
        if isinstance(entry, Pending):
            rest, lost = entry.abandon()
            self._take(rest)
            self.lost += lost
        elif self.inbox.claim(entry):
            self.inbox.free(entry.size, media=True)
            self.lost += 1
        return True

    def _rewind(self, rewind: Rewound) -> None:
        self._backward.last.pop(rewind.axis, None)
        self.exchange.note_rewind(rewind)
        if self.tail.end:
            self.latest.clear()
            self.tail.append_note(rewind)

    def _restore(self, restore: Restore) -> None:
        self._backward.last.clear()
        position = position_of(restore.mark, self.tail.outline)
        rewind = Rewound(restore.time, "step", restore.step, position, restore.mark.time)
        if position is None or position == self.tail.end:
            self.exchange.note_rewind(rewind)
            return
        self._rewind(rewind)
        # A restarted script logs its settings and then loads its checkpoint. They describe what comes next.
        again = [] if restore.is_from_this_bus else [record for _, record in self._hparams]
        self._hparams = [(at, record) for at, record in self._hparams if at < position]
        for record in again:
            self._add_record(record)
