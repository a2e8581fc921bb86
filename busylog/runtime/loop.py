"""The bus's thread: one anyio loop that ticks the dispatcher, runs the workers, and passes barriers.

No user code runs on this loop, and no call that can block.
"""

import math
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar

import anyio
from anyio.abc import TaskGroup

from busylog._base.failures import Failure
from busylog._base.threads import BusThread, Changes, Pool, SharedLane, Wakeup, loop_without_io
from busylog._base.warner import Warner, logger
from busylog.capture.queue import Queue
from busylog.delivery.host import Setting
from busylog.delivery.live_journal import LiveJournal
from busylog.delivery.worker import Worker
from busylog.journal.format import MEDIA_FOLDER
from busylog.journal.history import Cuts
from busylog.journal.records import Closed, Opened, Rewound, StartedFrom, Status, Subscribed
from busylog.journal.writer import JournalWriter
from busylog.reading.run import last_opening
from busylog.reduce.futures import Futures
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.reducer import GRACE_SECONDS, TRAINER
from busylog.runtime.barrier import Barrier
from busylog.runtime.continuity import Continuity
from busylog.runtime.dispatch import Dispatcher
from busylog.runtime.feature import Feature
from busylog.runtime.indexer import Indexer
from busylog.runtime.media_writer import MediaWriter
from busylog.runtime.roles import Role

TICK_SECONDS, _LINKED_TICK_SECONDS = 0.25, 0.1
"""Ticks are rare, as each holds the GIL for about 1 ms. Ranks wait for each other's, so they tick faster."""
_URGENT_TICK_SECONDS = 0.002
_MOST_ROUNDS, _ROUNDS_SECONDS = 4, 5.0

JOURNAL, MEDIA = "the journal", "the media encoder"


class Loop:
    feature_makers: ClassVar[list[Callable[["Loop"], Feature | None]]] = []
    """A feature registers by adding a function here. That is called for each bus, and may give None."""
    _tasks: TaskGroup
    _thread: int | None = None

    def __init__(
        self,
        run_dir: Path | None,
        ranks: Ranks,
        max_bytes: int,
        role: Role,
        update_files: Callable[[Path], None],
    ) -> None:
        self.run_dir, self.role, self.ranks, self._update_files = run_dir, role, ranks, update_files
        self.session = token_hex(8)
        self.steps = {"step": 0}
        """The trainer's current step on each axis. Only the trainer changes it."""
        self.wakeup, self.changes = Wakeup(), Changes()
        self.queue = Queue(max_bytes, warn := Warner(self._call_aside), self.wakeup.set_from_thread)
        if run_dir and role.own_journal:
            writer: JournalWriter | None = role.own_journal(run_dir, self.session)
        else:
            writer = JournalWriter(run_dir, warn, is_tidying=role.is_brief) if run_dir else None
        self.runs_journal = own = None if role.own_journal else writer
        self.pool = Pool("helper", 1)
        self._warnings = self.new_lane()
        self.journal = journal = LiveJournal(writer, max_bytes // 4, warn, self.pool, self._on_change)
        if ranks.keeps_folder and ranks.rank != ranks.combiner:
            journal.give_way = self._leave_to_the_writer
        self.start = journal.end
        self.run_id = next((note.run_id for _, note in journal.outline.all(Opened)), token_hex(6))
        media = (run_dir or Path(tempfile.gettempdir(), f"busylog-{self.session}")) / MEDIA_FOLDER
        self._setting = Setting(
            run_dir=run_dir if own else None,
            media=media,
            run_id=self.run_id,
            rank=ranks.rank,
            group=Path(ranks.folder).name if ranks.all_write else None,
            cuts=None if role.logs else Cuts(journal.outline.all(Rewound)),
            claim=own.claim if own else None,
            is_replay=not role.logs,
        )
        folder_now = writer.folder_now if writer else lambda: media.parent
        self.media = MediaWriter(folder_now, self.queue, self.new_lane(), self._on_change)
        self.continuity = Continuity(journal, self.session, warn, self.new_lane(), is_owner=role.is_owner)
        self.features: list[Feature] = [Indexer(own, self.new_lane())] if own else []
        futures = Futures(self.new_lane())
        self.dispatcher = Dispatcher(
            self.queue, journal, self.media, ranks, self.session, self.continuity, futures, self.features
        )
        self.features += filter(None, (make(self) for make in self.feature_makers))
        self.death: str | None = None
        self.has_given_way = self._has_ended = False
        self._scopes: dict[Worker | Feature, anyio.CancelScope] = {}
        self._workers: list[Worker] = []
        self._barriers: set[Barrier] = set()
        self.closing: Barrier | None = None
        self.expects_a_kill = False
        """Set at SIGTERM. From then on, a slow device doesn't put off the deadline of a close."""
        self._steps_sent: dict[str, int] = {}
        if role.logs:
            journal.append_note(Opened(time.time(), self.run_id, self.session))
        elif isinstance(last_opening(journal.outline), Opened):
            # The last job crashed. Without a note, this session's lock would make it look alive.
            journal.append_note(Closed(time.time(), "crashed"))
        self._started = threading.Event()
        self.join = BusThread("loop", self._main).join
        # Wait out anyio's imports: they are slow beside a busy trainer, and a fork during one can hang.
        self._started.wait()

    def new_lane(self) -> SharedLane:
        return SharedLane(self.pool)

    # Called on other threads.

    def order(self, call: Callable[..., bool | None], *arguments: Any) -> None:
        self.queue.order(call, *arguments)
        self.queue.wake()

    def add_feature(self, feature: Feature) -> None:
        """For one that only some buses have. Its hooks may be called before its task has begun."""
        self.features.append(feature)
        self.order(self._start, feature, feature.run)

    def wait_for_features(self, barrier: Barrier | None = None) -> None:
        """Makes whatever is queued next come after all that features have yet to add."""
        for feature in self.features.copy():
            if gate := feature.gate(barrier):
                self.queue.order(gate)

    def send_barrier(self, barrier: Barrier) -> None:
        self._barriers.add(barrier)
        if barrier.status:
            self.closing = barrier
        self.order(self._start_passing, barrier)
        barrier.is_sent = True
        if self._has_ended:
            barrier.finish()

    def _call_aside(self, give: Callable[[str], None], text: str) -> None:
        if threading.get_ident() == self._thread:
            self._warnings.start(give, text)
        else:
            give(text)

    # The bus's thread.

    def _main(self) -> None:
        self._thread = threading.get_ident()
        try:
            with closing(self.journal), closing(self.dispatcher.reducer):
                anyio.run(self._run, backend_options={"loop_factory": loop_without_io})
        except BaseException as error:
            cause = Failure.of(error).message
            self.death = f"the bus's own thread died of an error ({cause}), and has logged nothing since"
            wait(
                [self._warnings.start(partial(logger.error, "busylog: %s", self.death, exc_info=error))], 0.1
            )
        finally:
            self._started.set()
            self.pool.shutdown()
            if self.run_dir is None:
                shutil.rmtree(self._setting.media.parent, ignore_errors=True)
            self._has_ended, self._thread = True, None
            for barrier in self._barriers.copy():
                barrier.finish()

    async def _run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            for feature in self.features:
                self._start(feature, feature.run)
            self._started.set()
            self._tasks.start_soon(self.journal.keep_writing)
            self._tasks.start_soon(self.media.keep_writing)
            self._tasks.start_soon(self.continuity.prepare_when_asked, self._update_files, self.wakeup.set)
            usual = TICK_SECONDS if self.ranks.world == 1 else _LINKED_TICK_SECONDS
            while self.closing is None or time.monotonic() < self.closing.deadline:
                self._tick(is_awaited := bool(self._barriers) or self.dispatcher.reducer.futures.are_awaited)
                self._send_steps()
                is_urgent = self.queue.length and (is_awaited or self.queue.is_filling)
                if not await self.wakeup.wait(_URGENT_TICK_SECONDS if is_urgent else usual):
                    await anyio.lowlevel.checkpoint()  # Else a flood would keep the other tasks from running.
            self._tasks.cancel_scope.cancel()

    def _start(self, part: Worker | Feature, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            with scope:
                await work()

        self._scopes[part] = scope = anyio.CancelScope()
        self._tasks.start_soon(run)

    def drop(self, part: Worker | Feature) -> None:
        parts: list[Any] = self._workers if isinstance(part, Worker) else self.features
        if scope := self._scopes.pop(part, None):
            scope.cancel()
            parts.remove(part)

    def _leave_to_the_writer(self) -> None:
        """This task took itself for a run, as the writer was late. Now it is one rank among the others."""
        assert self.ranks.keeps_folder is not None
        self.ranks.keeps_folder.clear()
        self.has_given_way = True
        for part in list(self._scopes):
            self.drop(part)

    def _tick(self, is_urgent: bool) -> None:
        closing, landed = self.closing, self.dispatcher.landed
        is_given_up = closing is not None and time.monotonic() >= closing.abandon_devices_at
        waiting = closing if closing and not (closing.has_left_queue or is_given_up) else None
        self.dispatcher.tick(is_urgent, is_given_up)
        if waiting and self.dispatcher.landed > landed and not self.expects_a_kill:
            waiting.note_device_progress()
        if not self.journal.is_about_to_change:  # Else a subscriber would be woken twice for one batch.
            self._on_change()
        if self.role.is_owner:
            self.media.remove_delivered(self.flushed_by_all)

    def flushed_by_all(self) -> int:
        return min((worker.flushed for worker in self._workers), default=self.journal.end)

    def _send_steps(self) -> None:
        """Queues the trainer's current steps for the reducer, because `set_step` itself queues nothing."""
        is_needed = self.ranks.world > 1 or self.dispatcher.reducer.steps[TRAINER].open
        if is_needed and not self.closing and (steps := self.steps.copy()) != self._steps_sent:
            self._steps_sent = steps
            self.queue.order(self.dispatcher.reach, steps)

    def _on_change(self) -> None:
        self.journal.trim(min((worker.position for worker in self._workers), default=self.journal.end))
        self.changes.notify()
        for feature in self.features:
            feature.on_change()
        released = self.journal.released
        for worker in self._workers:
            if worker.position < released:
                worker.wake_if_due()

    def start_worker(self, worker: Worker) -> None:
        """A subscriber that the run already knows catches up, and a new one starts at the journal's end."""
        if self.has_given_way:
            return
        subscription, subscriber = worker.subscription, worker.subscription.subscriber
        known = self.journal.outline.subscribers().get(worker.name)
        first = self._first_for(worker, known)
        stored = (first, subscription.backend, subscription.stored_options(self.run_dir))
        if known is None or (known.first, known.backend, known.options) != stored:
            self.journal.append_note(Subscribed(time.time(), worker.name, *stored))
        self.media.with_gif |= subscription.wants_gifs
        if subscriber.reads_files:
            self.media.sent_away += subscriber.accepts
        worker.position = worker.cursor.position if worker.cursor else first
        named = subscription.options.get("id")  # A run that the user has named again goes on, whatever comes.
        is_named_again = bool(named and known and known.options.get("id") == named)
        setting = self._setting._replace(
            name=worker.name,
            first=first,
            needs_folder=subscription.needs_folder,
            starts_anew=subscriber.starts_anew and not is_named_again,
        )
        self._workers.append(worker)
        self._start(worker, partial(worker.run, setting, self.continuity))

    def _first_for(self, worker: Worker, known: Subscribed | None) -> int:
        subscription = worker.subscription
        if subscription.first is not None:
            return subscription.first
        if known and subscription.catches_up:
            return known.first
        if worker.cursor:
            return worker.cursor.position
        outline = self.journal.outline
        has_never_begun = self.journal.end == self.start and not outline.courses.by_counter
        if (
            has_never_begun and subscription.catches_up
        ):  # Its first job died at once, but guests may have logged.
            return 0
        is_fork = any(note.is_fork for _, note in outline.all(StartedFrom))
        return 0 if is_fork and subscription.subscriber.starts_anew else self.journal.end

    # Barriers.

    def _start_passing(self, barrier: Barrier) -> None:
        if barrier.has_left_queue:  # Two threads closed at once.
            return
        barrier.has_left_queue, barrier.unfinished = True, {JOURNAL}
        self._tasks.start_soon(self._close if barrier.status else self._flush, barrier)

    async def _flush(self, barrier: Barrier) -> None:
        await self.dispatcher.reducer.flush(min(time.monotonic() + GRACE_SECONDS, barrier.halfway))
        self._tick(True)
        is_settled = barrier.to_subscribers and await self._flush_in_rounds(barrier)
        # What is held goes after the rounds, in which a subscriber may have asked a feature for more.
        if self.dispatcher.log_what_is_held() or not is_settled:
            await self._attend_to_all(barrier, Worker.flush, barrier.deadline)
        await self._give_warnings()
        self._barriers.discard(barrier)
        barrier.finish()

    async def _close(self, barrier: Barrier) -> None:
        assert barrier.status is not None
        for feature in self.features:
            feature.on_closing()
        # After a failure, the other ranks are likely to be stuck on this one.
        has_failed, last = barrier.status != "finished", barrier.abandon_devices_at
        until = min(last, time.monotonic() + GRACE_SECONDS) if has_failed else last
        for worker in self._workers:
            worker.tick_due = math.inf
        self.dispatcher.pause(self.steps.copy(), None)
        await self.dispatcher.reducer.leave(has_failed, until, (until + barrier.stop_writing_at) / 2)
        status = await self._conclude(barrier, barrier.status)
        self._tick(True)
        await self._flush_in_rounds(barrier)
        self.dispatcher.log_what_is_held()
        if await self._attend_to_all(
            barrier, Worker.close, barrier.deadline, status, barrier.stop_writing_at
        ):
            await self.journal.sync()  # Subscribers emitted as they closed. The journal still keeps that.
            await self._finish_media(self.journal.end)
        for feature in self.features:
            await feature.finish(barrier)
        with anyio.move_on_after(barrier.stop_writing_at - time.monotonic()):
            await self.changes.until(lambda: not self.continuity.is_busy)
        await self._give_warnings()
        self._tasks.cancel_scope.cancel()

    async def _conclude(self, barrier: Barrier, status: Status) -> Status:
        """Notes how the attempt has ended, and returns the run's status."""
        self._tick(True)
        self.continuity.conclude(status)
        await self.changes.until(lambda: not self.continuity.is_preparing)
        self._tick(True)
        kept = self.continuity.status_kept(status, is_chosen=barrier.is_chosen, has_error=bool(barrier.error))
        if self.role.is_owner:
            error, traceback = barrier.error or (None, None)
            self.journal.append_note(Closed(time.time(), status, error, traceback, kept))
        return kept or status

    async def _flush_in_rounds(self, barrier: Barrier) -> bool:
        """Flushes all, and again if a subscriber has emitted meanwhile. False if that doesn't end soon."""
        until = (now := time.monotonic()) + min(_ROUNDS_SECONDS, (barrier.deadline - now) / 4)
        for _ in range(_MOST_ROUNDS):
            has_emitted = await self._attend_to_all(barrier, Worker.flush, until)
            if barrier.unfinished or not has_emitted:
                return not barrier.unfinished
        return False

    async def _attend_to_all(
        self, barrier: Barrier, work: Callable[..., Awaitable[None]], until: float, *arguments: Any
    ) -> bool:
        """Waits for the disk, the media and each worker's `work`. Returns whether a subscriber emitted."""

        async def attend(name: str, part: Callable[..., Awaitable[None]], *arguments: Any) -> None:
            await part(*arguments)
            barrier.unfinished.discard(name)

        position, emitted = self.journal.end, self.dispatcher.from_subscribers
        workers = self._workers if barrier.to_subscribers else []
        workers = [worker for worker in workers if barrier.only in (None, worker.name)]
        barrier.unfinished = {JOURNAL, MEDIA, *(worker.name for worker in workers)}
        with anyio.move_on_after(until - time.monotonic()):
            async with anyio.create_task_group() as parts:
                parts.start_soon(attend, JOURNAL, self.journal.sync)
                parts.start_soon(attend, MEDIA, self._finish_media, position)
                for worker in workers:
                    parts.start_soon(attend, worker.name, work, worker, position, *arguments)
        self.queue.order(self.dispatcher.complete_subscribers_steps)
        self._tick(True)
        return self.dispatcher.from_subscribers > emitted

    async def _finish_media(self, position: int) -> None:
        await self.changes.until(lambda: self.media.first_unwritten() >= position)

    async def _give_warnings(self) -> None:
        """Waits briefly for pending warnings, so that they appear before `flush` or `close` returns."""
        with anyio.move_on_after(0.2):
            await self._warnings.run(bool)
