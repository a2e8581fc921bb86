"""The bus thread: on every tick, move what is ready from the queue to the journal, and wake the workers.

Order: entries leave the queue strictly in turn, so one that waits for its device holds back those behind it.
Errors: no user code runs on this loop, and no call that can block.
"""

import math
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from busylog.capture.inbox import BusThread, Inbox
from busylog.capture.pending import Clip, Message, Pending
from busylog.capture.scalars import as_stored
from busylog.capture.weighted import Weighted, WindowEnd
from busylog.journal import cursors, format
from busylog.journal.history import Cuts, position_of
from busylog.journal.records import Closed, Data, Marked, Opened, Record, Rewound, Scalars, Subscribed
from busylog.journal.writer import JournalWriter
from busylog.reduce.ranks import Ranks
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.child import Child
from busylog.runtime.encoder import Encoder
from busylog.runtime.exchange import exchange_for
from busylog.runtime.failures import Failure
from busylog.runtime.host import Setting
from busylog.runtime.rewinds import BackwardSteps, Restore
from busylog.runtime.tail import Tail
from busylog.runtime.threads import Lane, Wakeup
from busylog.runtime.worker import Worker
from busylog.warner import Warner, logger

TICK_SECONDS = 0.1
_URGENT_TICK_SECONDS = 0.002
_FRAME_BYTES = 1 << 19  # As the queue counts them. Encoding a frame holds the GIL for under a millisecond.
_TICK_BYTES = 32 << 20
_MESSAGE_PATIENCE_SECONDS = 1.0

JOURNAL, ENCODER = "the journal", "the video encoder"


class StepsGiven(NamedTuple):
    steps: dict[str, int]
    completes: bool = False
    is_flush: bool = False


class Subscription(NamedTuple):
    worker: Worker
    note: Subscribed | None = None
    """Its last one in the journal, if it has been here before."""
    cursor: cursors.Cursor | None = None


class Runtime:
    def __init__(
        self, run_dir: Path | None, max_bytes: int, ranks: Ranks, job: str = "", *, replaying: bool = False
    ) -> None:
        """`job` is the folder as the script gave it, by which the ranks' buses find each other."""
        self.run_dir, self._ranks, self._group = run_dir, ranks, Path(job).name if ranks.all_write else None
        self.warn = Warner()
        writer = JournalWriter(run_dir, self.warn) if run_dir else None
        self._backward = BackwardSteps(writer, self.warn)
        self.inbox = Inbox(max_bytes, self.warn)
        self.tail = Tail(writer, max_bytes // 4, self.warn)
        self.session = secrets.token_hex(8)
        opened = self.tail.outline.all(Opened)
        self.run_id = opened[0][1].run_id if opened else secrets.token_hex(6)
        self._media = (
            run_dir or Path(tempfile.gettempdir(), f"busylog-{self.session}")
        ) / format.MEDIA_FOLDER
        self.encoder = Encoder(self._media, self.inbox, self.warn)
        self.workers: dict[str, Worker] = {}
        self.latest: dict[str, int | float] = {}
        self.emitted = self.lost = 0
        self.closing: Closing | None = None
        self.crash: str | None = None
        self._cuts = Cuts(self.tail.outline.all(Rewound)) if replaying else None
        self._barriers: set[Barrier] = set()
        self._hparams: list[tuple[int, Data]] = []
        self._batch: list[Record] = []
        self._wakeup = Wakeup()
        self.inbox.wake = self._wakeup.set_from_thread
        self.exchange = exchange_for(ranks, self._add_record, self.warn, job, self.inbox.wake)
        self._hurried_for: set[Future[Any]] = set()
        self._steps_sent: dict[str, int] = {}
        self._stuck_since = math.inf
        self.tail.on_change = self.encoder.on_change = self._wake_workers
        if not replaying:
            self.tail.append_note(Opened(time.time(), self.run_id, self.session))
        self._thread = BusThread(target=self._main, name="busylog", daemon=True)
        self._started = threading.Event()
        self._warnings = Lane("warnings")
        self.warn.hand_off = self._hand_off_warning
        self._thread.start()
        # anyio imports its backend now. Beside a busy loop that takes ages, and a fork meanwhile can hang.
        self._started.wait()

    # Called on other threads.

    def add(self, worker: Worker, note: Subscribed | None = None) -> None:
        notes = self.tail.outline.all(Subscribed)
        note = note or next((note for _, note in reversed(notes) if note.name == worker.name), None)
        cursor = cursors.load(cursors.path_of(self.run_dir, worker.name)) if self.run_dir else None
        self.workers[worker.name] = worker
        self.send(
            Subscription(worker, note, cursor) if worker.subscriber._catches_up else Subscription(worker)
        )

    def expect_futures(self) -> None:
        self.exchange.callbacks = self.exchange.callbacks or Lane("futures")

    def hurry_for(self, future: Future[Any]) -> None:
        self._hurried_for.add(future)
        future.add_done_callback(self._hurried_for.discard)
        self.inbox.wake()

    def complete_steps(self, is_flush: bool = False) -> None:
        self.inbox.put_reserved(StepsGiven(self.inbox.steps.copy(), True, is_flush))

    def send(self, entry: object) -> None:
        self.inbox.put_reserved(entry)
        self.inbox.wake()

    def send_barrier(self, barrier: Barrier) -> None:
        self._barriers.add(barrier)
        if isinstance(barrier, Closing):
            self.closing = barrier
        self.complete_steps(is_flush=True)
        self.send(barrier)
        if not self._thread.is_alive():
            barrier.finish()

    def wait_until_closed(self) -> None:
        assert self.closing is not None
        if not self.closing.wait(grace=0.5):
            self.abort()
        self._thread.join(0.5)  # A daemon thread inside torch at exit would abort the process.

    def abort(self) -> None:
        """Gives up on whatever `close` was waiting for."""
        assert self.closing is not None
        self.closing.deadline = 0
        self.inbox.wake()
        for worker in list(self.workers.values()):
            worker.host.stop()
        self._thread.join(0.5)

    def disown(self) -> None:
        """In a forked child: let go of the lock and the pipes, or they would outlive the parent."""
        if self.tail.writer:
            self.tail.writer.close()
        for worker in self.workers.values():
            if isinstance(worker.host, Child):
                worker.host.disown()

    # The bus thread.

    def _hand_off_warning(self, give: Callable[[str], None], text: str) -> None:
        if threading.current_thread() is self._thread:
            self._warnings.start(give, text)
        else:
            give(text)

    def _main(self) -> None:
        try:
            anyio.run(self._run)
        except BaseException as error:
            self.crash = Failure.of(error).message
            logger.exception("busylog: the bus thread has stopped, and nothing more will be logged")
        finally:
            self._started.set()
            for worker in list(self.workers.values()):
                worker.stop()
            self.exchange.stop()
            self.encoder.stop()
            self.tail.stop()
            self._warnings.stop()
            self._warnings.join(0.1)
            if self.run_dir is None:
                shutil.rmtree(self._media.parent, ignore_errors=True)
            for barrier in list(self._barriers):
                barrier.finish()

    async def _run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._started.set()
            self._tasks.start_soon(self.tail.keep_writing)
            self._tasks.start_soon(self.encoder.keep_encoding)
            while self.closing is None or time.monotonic() < self.closing.deadline:
                self._drain()
                self._tick()
                self._wake_workers()
                is_urgent = self.inbox.entries and (
                    self._barriers or self._hurried_for or self.inbox.held > self.inbox.limit // 8
                )
                await self._wakeup.wait(_URGENT_TICK_SECONDS if is_urgent else TICK_SECONDS)
                await anyio.lowlevel.checkpoint()
            self._tasks.cancel_scope.cancel()

    _tasks: TaskGroup

    def _tick(self) -> None:
        inbox = self.inbox
        self.exchange.tick(bool(self._barriers or self._hurried_for))
        if not inbox.entries or not isinstance(inbox.entries[0][0], Pending | Clip):
            self._stuck_since = math.inf
        is_stuck = time.monotonic() - self._stuck_since > _MESSAGE_PATIENCE_SECONDS
        while inbox.messages and (inbox.messages[0].record is None or is_stuck):
            self._take_message(inbox.messages.popleft())
        self._end_frame()
        # `set_step` queues nothing, so the steps that it gives are sent along now, behind all before them.
        if (
            (self.exchange.steps.open or self._ranks.world > 1)
            and inbox.steps != self._steps_sent
            and not self.closing
        ):
            self._steps_sent = inbox.steps.copy()
            inbox.entries.append((StepsGiven(self._steps_sent), 0))

    def _wake_workers(self) -> None:
        workers = [worker for worker in list(self.workers.values()) if worker.setting]
        self.tail.trim(min((worker.position for worker in workers), default=self.tail.end))
        released = self.tail.released
        for worker in workers:
            if worker.position < released:
                worker.wakeup.set()

    def _drain(self) -> None:
        entries, latest, batch, steps = self.inbox.entries, self.latest, self._batch, self.exchange.steps
        taken = framed = 0
        if self.closing and self.closing.position is not None:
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
                self._end_frame()
                framed = taken
            if entry is self.closing:
                break
        self._end_frame()
        if taken:
            self.inbox.free(taken)

    def _end_frame(self) -> None:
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
        if isinstance(entry, Pending | Clip):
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
                self.exchange.steps.complete(entry.is_flush)
        elif entry is not None:
            self._end_frame()
            self._take_order(entry)
        return True

    def _take_message(self, message: Message) -> None:
        record, message.record = message.record, None
        if record is not None:
            self.exchange.add_message(record)

    def _take_order(self, entry: object) -> None:
        if isinstance(entry, Barrier):
            entry.position = self.tail.end
            self._tasks.start_soon(self._pass_barrier, entry)
        elif isinstance(entry, Subscription):
            self._subscribe(*entry)
        elif isinstance(entry, Restore):
            self._restore(entry)
        elif isinstance(entry, Rewound):
            self._rewind(entry)
        elif isinstance(entry, Marked):
            self.tail.append_note(entry)

    def _add_record(self, record: Record) -> None:
        if isinstance(record, Scalars):
            self.latest.update(record.values)
        elif record.kind == "HParams":
            self._hparams.append((self.tail.end + len(self._batch), record))
        self._batch.append(record)

    def _take_from_device(self, entry: Pending | Clip) -> bool:
        try:
            if entry.is_ready():
                if isinstance(entry, Clip):
                    if entry.source is not None:  # Else it was shed while it waited.
                        self.encoder.add(self.tail.end + len(self._batch), entry)
                        self._batch.append(entry.record)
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
            self.inbox.free(entry.size)
            self.lost += 1
        return True

    def _subscribe(self, worker: Worker, earlier: Subscribed | None, cursor: cursors.Cursor | None) -> None:
        first = earlier.first if earlier else cursor.position if cursor else self.tail.end
        backend, options = worker.subscriber._stored_options(self.run_dir) or (None, {})
        known = [note for _, note in self.tail.outline.all(Subscribed) if note.name == worker.name]
        if not known or (known[-1].first, known[-1].backend, known[-1].options) != (first, backend, options):
            self.tail.append_note(Subscribed(time.time(), worker.name, first, backend, options))
        self.encoder.with_gif |= worker.subscriber._shows_gifs
        worker.position = cursor.position if cursor else first
        worker.setting = Setting(
            worker.name,
            self.run_dir,
            self._media,
            self.run_id,
            first,
            self._ranks.rank,
            self._group,
            self._cuts,
        )
        self._tasks.start_soon(worker.run)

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

    async def _pass_barrier(self, barrier: Barrier) -> None:
        barrier.unfinished = {JOURNAL}
        await self.exchange.settle(barrier)
        self._end_frame()
        position = self.tail.end
        self._wake_workers()

        async def attend(name: str, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
            await work(*arguments)
            barrier.unfinished.discard(name)

        workers = [worker for worker in list(self.workers.values()) if worker.setting]
        barrier.unfinished = {JOURNAL, ENCODER, *(worker.name for worker in workers)}
        if isinstance(barrier, Closing) and self._cuts is None:
            self.tail.append_note(Closed(time.time(), barrier.status))
        with anyio.move_on_after(barrier.deadline - time.monotonic()):
            async with anyio.create_task_group() as parts:
                parts.start_soon(attend, JOURNAL, self.tail.sync)
                parts.start_soon(attend, ENCODER, self.encoder.finish, position)
                for worker in workers:
                    if isinstance(barrier, Closing):
                        ending = (position, barrier.status, barrier.stop_writing_at)
                        parts.start_soon(attend, worker.name, worker.close, *ending)
                    else:
                        parts.start_soon(attend, worker.name, worker.flush, position)
        with anyio.move_on_after(0.2):
            await self._warnings.run(bool)  # Its warnings come before it returns.
        if isinstance(barrier, Closing):
            self._tasks.cancel_scope.cancel()
        else:
            self._barriers.discard(barrier)
            barrier.finish()
