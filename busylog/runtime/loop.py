"""The bus's thread: one anyio loop that ticks the dispatcher, runs the workers, and passes barriers.

No user code runs on this loop, and no call that can block.
"""

import math
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal, NamedTuple

import anyio
import anyio._backends._asyncio  # Else the first bus would import it, which takes longer than all the rest.
from anyio.abc import TaskGroup

from busylog._base.failures import Failure
from busylog._base.threads import BusThread, Lane, Wakeup, loop_without_io
from busylog._base.warner import Warner, logger
from busylog.capture.queue import Queue
from busylog.delivery.host import Setting
from busylog.delivery.live_journal import LiveJournal
from busylog.delivery.worker import Worker
from busylog.guests.collector import Collector
from busylog.guests.journals import GuestWriter
from busylog.journal.format import MEDIA_FOLDER
from busylog.journal.history import Cuts
from busylog.journal.records import (
    Closed,
    Encoded,
    Opened,
    Record,
    Rewound,
    Row,
    StartedFrom,
    Status,
    Subscribed,
    Taken,
)
from busylog.journal.writer import JournalWriter
from busylog.reading.run import last_opening
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.reducer import GRACE_SECONDS, TRAINER
from busylog.runtime.barrier import Barrier
from busylog.runtime.continuity import Continuity
from busylog.runtime.dispatch import Dispatcher
from busylog.runtime.indexer import Indexer
from busylog.runtime.media_writer import MediaWriter

TICK_SECONDS, _LINKED_TICK_SECONDS = 0.25, 0.1
"""Ticks are rare, as each holds the GIL for about 1 ms. Ranks wait for each other's, so they tick faster."""
_URGENT_TICK_SECONDS = 0.002
_MOST_ROUNDS, _ROUNDS_SECONDS = 4, 5.0

JOURNAL, MEDIA = "the journal", "the media encoder"
_LINES = ("Log", "Alert", "Progress")


class Guest(NamedTuple):
    name: str


Role = Literal["owner", "replay", "tidying"] | Guest
"""A replay only delivers, and leaves the run's status alone. Tidying is a replay that an owner waits for."""


class Loop:
    _tasks: TaskGroup
    _thread: int | None = None

    def __init__(
        self,
        run_dir: Path | None,
        ranks: Ranks,
        max_bytes: int,
        role: Role,
        on_guests_line: Callable[[], None],
        update_files: Callable[[Path], None],
    ) -> None:
        self.run_dir, self.session, self._ranks, self._role = run_dir, token_hex(8), ranks, role
        self._on_guests_line, is_replay = on_guests_line, role in ("replay", "tidying")
        self._update_files = update_files
        self.steps = {"step": 0}
        """The trainer's current step on each axis. Only the trainer changes it."""
        self._wakeup = Wakeup()
        self.queue = Queue(max_bytes, warn := Warner(self._call_aside), self._wakeup.set_from_thread)
        if run_dir and isinstance(role, Guest):
            writer: JournalWriter | None = GuestWriter(run_dir, role.name, self.session)
        else:
            writer = JournalWriter(run_dir, warn, is_tidying=role == "tidying") if run_dir else None
        self.journal = LiveJournal(writer, max_bytes // 4, warn, self._wake_workers)
        if ranks.keeps_folder and ranks.rank != ranks.combiner:
            self.journal.give_way = self._leave_to_the_writer
        self.start, own = self.journal.end, None if isinstance(role, Guest) else writer
        self._indexer = Indexer(own) if own else None
        self.collector = (
            Collector(own, self.journal, self._add_guests, warn, role != "tidying") if own else None
        )
        self.run_id = next((note.run_id for _, note in self.journal.outline.all(Opened)), token_hex(6))
        media = (run_dir or Path(tempfile.gettempdir(), f"busylog-{self.session}")) / MEDIA_FOLDER
        cuts = Cuts(self.journal.outline.all(Rewound)) if is_replay else None
        self.continuity = Continuity(self.journal, self.session, warn, is_owner=role == "owner")
        group = Path(ranks.folder).name if ranks.all_write else None
        self._setting = Setting(
            run_dir if own else None,
            media,
            self.run_id,
            ranks.rank,
            group,
            cuts,
            own.claim if own else None,
            is_replay,
        )
        self.media = MediaWriter(
            writer.folder_now if writer else lambda: media.parent, self.queue, self._on_media_done
        )
        if isinstance(role, Guest):  # It can't know the owner's subscribers.
            self.media.sent_away = (object,)
        self.dispatcher = Dispatcher(
            self.queue, self.journal, self.media, ranks, self.session, self.continuity
        )
        self.death: str | None = None
        self.has_given_way = False
        self._outputs: list[anyio.CancelScope] = []
        self._workers: list[Worker] = []
        self._barriers: set[Barrier] = set()
        self.closing: Barrier | None = None
        self.expects_a_kill = False
        """Set at SIGTERM. From then on, a slow device doesn't put off the deadline of a close."""
        self._steps_sent: dict[str, int] = {}
        self._has_ended, self._started, self._warnings = False, threading.Event(), Lane("warnings")
        if not is_replay:
            self.journal.append_note(Opened(time.time(), self.run_id, self.session))
        elif isinstance(last_opening(self.journal.outline), Opened):
            # The last job crashed. Without a note, this session's lock would make it look alive.
            self.journal.append_note(Closed(time.time(), "crashed"))
        self.join = BusThread("loop", self._main).join
        # Wait out anyio's imports: they are slow beside a busy trainer, and a fork during one can hang.
        self._started.wait()

    # Called on other threads.

    def order(self, call: Callable[..., bool | None], *arguments: Any) -> None:
        self.queue.order(call, *arguments)
        self.queue.wake()

    def wait_for_guests(self, barrier: Barrier | None = None, *, lingers: bool = False) -> None:
        """Makes whatever is queued next come after all that guests have written so far."""
        if self.collector:
            self.queue.order(self.collector.gate(barrier, lingers=lingers))

    def send_barrier(self, barrier: Barrier) -> None:
        self._barriers.add(barrier)
        if barrier.status:
            self.closing = barrier
        self.order(self._start_passing, barrier)
        barrier.is_sent = True
        if self._has_ended:
            barrier.finish()

    def _call_aside(self, give: Callable[[str], None], text: str) -> None:
        self._warnings.start(give, text) if threading.get_ident() == self._thread else give(text)

    # The bus's thread.

    def _main(self) -> None:
        self._thread = threading.get_ident()
        try:
            anyio.run(self._run, backend_options={"loop_factory": loop_without_io})
        except BaseException as error:
            cause = Failure.of(error).message
            self.death = f"the bus's own thread died of an error ({cause}), and has logged nothing since"
            self._warnings.start(partial(logger.error, "busylog: %s", self.death, exc_info=error))
        finally:
            self._started.set()
            part: Any
            parts = (
                self.dispatcher.reducer,
                self.media,
                self.continuity,
                self._indexer,
                self.collector,
                self.journal,
                self._warnings,
            )
            for part in filter(None, (*self._workers, *parts)):
                part.stop()
            self._warnings.join(0.1)
            if self.run_dir is None:
                shutil.rmtree(self._setting.media.parent, ignore_errors=True)
            self._has_ended, self._thread = True, None
            for barrier in self._barriers.copy():
                barrier.finish()

    async def _run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._started.set()
            self._tasks.start_soon(self.journal.keep_writing)
            self._tasks.start_soon(self.media.keep_writing)
            self._tasks.start_soon(self.continuity.keep_when_asked, self._update_files, self._wakeup.set)
            if self._indexer and self.collector:
                self._start_output(self._indexer.keep_up)
                self._start_output(self.collector.keep_collecting, self._wakeup.set)
            usual = TICK_SECONDS if self._ranks.world == 1 else _LINKED_TICK_SECONDS
            while self.closing is None or time.monotonic() < self.closing.deadline:
                self._tick(is_awaited := bool(self._barriers) or self.dispatcher.reducer.futures.are_awaited)
                self._send_steps()
                if self.collector:
                    self.collector.tick()
                is_urgent = self.queue.length and (is_awaited or self.queue.is_filling)
                if not await self._wakeup.wait(_URGENT_TICK_SECONDS if is_urgent else usual):
                    await anyio.lowlevel.checkpoint()  # Else a flood would keep the other tasks from running.
            self._tasks.cancel_scope.cancel()

    def _tick(self, is_urgent: bool) -> None:
        closing, landed = self.closing, self.dispatcher.landed
        is_given_up = closing is not None and time.monotonic() >= closing.abandon_devices_at
        waiting = closing if closing and not (closing.has_left_queue or is_given_up) else None
        self.dispatcher.tick(is_urgent, is_given_up)
        if waiting and self.dispatcher.landed > landed and not self.expects_a_kill:
            waiting.note_device_progress()
        if not self.journal.is_about_to_change:  # Else a subscriber would be woken twice for one batch.
            self._wake_workers()
        if self._role == "owner":
            self.media.remove_delivered(self._flushed_by_all)

    def _flushed_by_all(self) -> int:
        return min((worker.flushed for worker in self._workers), default=self.journal.end)

    def _send_steps(self) -> None:
        """Queues the trainer's current steps for the reducer, because `set_step` itself queues nothing."""
        is_needed = self._ranks.world > 1 or self.dispatcher.reducer.steps[TRAINER].open
        if is_needed and not self.closing and (steps := self.steps.copy()) != self._steps_sent:
            self._steps_sent = steps
            self.queue.order(self.dispatcher.reach, steps)

    def _wake_workers(self) -> None:
        self.journal.trim(min((worker.position for worker in self._workers), default=self.journal.end))
        if self._indexer:
            self._indexer.wake_if_due()
        released = self.journal.released
        for worker in self._workers:
            if worker.position < released:
                worker.wake_if_due()

    def _on_media_done(self) -> None:
        if isinstance(self._role, Guest):  # The owner collects a media event only after this note.
            self.journal.append_note(
                Encoded(time.time(), int(min(self.media.first_unwritten(), self.journal.end)))
            )
        self._wake_workers()

    def _add_guests(self, records: list[Record], taken: Taken) -> None:
        if any(each.note is not None if type(each) is Row else each.kind in _LINES for each in records):  # type: ignore[union-attr]
            self._on_guests_line()
        self.dispatcher.add_guests(records, taken)

    def start_worker(self, worker: Worker) -> None:
        """A subscriber that the run already knows catches up, and a new one starts at the journal's end."""
        if worker in self._workers or self.has_given_way:
            return
        subscription, cursor = worker.subscription, worker.cursor
        notes = [note for _, note in self.journal.outline.all(Subscribed) if note.name == worker.name]
        first = subscription.first
        if first is None:
            is_known = notes and subscription.catches_up
            is_fork = any(note.is_fork for _, note in self.journal.outline.all(StartedFrom))
            present = 0 if is_fork and subscription.subscriber.starts_anew else self.journal.end
            first = notes[-1].first if is_known else cursor.position if cursor else present
        stored = (first, subscription.backend, subscription.stored_options(self.run_dir))
        if not notes or (notes[-1].first, notes[-1].backend, notes[-1].options) != stored:
            self.journal.append_note(Subscribed(time.time(), worker.name, *stored))
        self.media.with_gif |= subscription.wants_gifs
        if subscription.subscriber.reads_files:
            self.media.sent_away += subscription.subscriber.accepts
        worker.position = cursor.position if cursor else first
        self._workers.append(worker)
        has_address = bool(subscription.options.get("address"))
        setting = self._setting._replace(name=worker.name, first=first, has_address=has_address)
        named = subscription.options.get("id")  # A run that the user has named again goes on, whatever comes.
        is_named_again = bool(named and notes and notes[-1].options.get("id") == named)
        setting = setting._replace(starts_anew=subscription.subscriber.starts_anew and not is_named_again)
        self._start_output(worker.run, setting, self.continuity)

    def _start_output(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        async def run(scope: anyio.CancelScope) -> None:
            with scope:
                await work(*arguments)

        self._outputs.append(scope := anyio.CancelScope())
        self._tasks.start_soon(run, scope)

    def _leave_to_the_writer(self) -> None:
        """This task took itself for a run, as the writer was late. Now it is one rank among the others."""
        assert self._ranks.keeps_folder is not None
        self._ranks.keeps_folder.clear()
        for scope in self._outputs:
            scope.cancel()
        part: Any
        for part in filter(None, (*self._workers, self._indexer, self.collector)):
            part.stop()
        self._workers.clear()
        self._indexer = self.collector = None
        self.has_given_way = True

    def _start_passing(self, barrier: Barrier) -> None:
        if barrier.has_left_queue:  # Two threads closed at once.
            return
        barrier.has_left_queue, barrier.unfinished = True, {JOURNAL}
        self._tasks.start_soon(self._close if barrier.status else self._flush, barrier)

    async def _flush(self, barrier: Barrier) -> None:
        await self.dispatcher.reducer.flush(min(time.monotonic() + GRACE_SECONDS, barrier.halfway))
        self._tick(True)
        is_settled = barrier.to_subscribers and await self._flush_in_rounds(barrier)
        # Held steps go after the rounds, in which a subscriber may have asked a recorder for earlier ones.
        if self.dispatcher.log_held_steps() or not is_settled:
            await self._attend_to_all(barrier, Worker.flush, barrier.deadline)
        await self._give_warnings()
        self._barriers.discard(barrier)
        barrier.finish()

    async def _close(self, barrier: Barrier) -> None:
        assert barrier.status is not None
        if self.collector:
            self.collector.is_closing = True
        # After a failure, the other ranks are likely to be stuck on this one.
        has_failed, last = barrier.status != "finished", barrier.abandon_devices_at
        until = min(last, time.monotonic() + GRACE_SECONDS) if has_failed else last
        for worker in self._workers:
            worker.tick_due = math.inf
        self.dispatcher.pause(self.steps.copy(), None)
        await self.dispatcher.reducer.close(has_failed, until, (until + barrier.stop_writing_at) / 2)
        status = await self._conclude(barrier, barrier.status)
        self._tick(True)
        await self._flush_in_rounds(barrier)
        self.dispatcher.log_held_steps()
        ending = (status, barrier.stop_writing_at)
        if await self._attend_to_all(barrier, Worker.close, barrier.deadline, *ending):
            await self.journal.sync()  # Subscribers emitted as they closed. The journal still keeps that.
            await self.media.finish(self.journal.end)
        if isinstance(self._role, Guest):  # Last, as the owner may remove the journal once it reads this.
            self.journal.append_note(Closed(time.time(), barrier.status))
            await self.journal.sync()
        if self._indexer and not barrier.unfinished:
            await self._indexer.finish()
            is_alone = self._role == "owner" and self.collector and not self.collector.has_files
            if is_alone and self._flushed_by_all() >= self.journal.end:
                await self.media.remove_all_in_transit()
        while self.continuity.is_busy and time.monotonic() < barrier.stop_writing_at:
            await anyio.sleep(0.01)
        await self._give_warnings()
        self._tasks.cancel_scope.cancel()

    async def _conclude(self, barrier: Barrier, status: Status) -> Status:
        """Notes how the attempt has ended, and returns the run's status."""
        self._tick(True)
        self.continuity.conclude(status)
        while self.continuity.is_copying:
            await anyio.sleep(0.01)
        self._tick(True)
        kept = self.continuity.status_kept(status, is_chosen=barrier.is_chosen, has_error=bool(barrier.error))
        if self._role == "owner":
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
        barrier.unfinished = {JOURNAL, MEDIA, *(worker.name for worker in workers)}
        with anyio.move_on_after(until - time.monotonic()):
            async with anyio.create_task_group() as parts:
                parts.start_soon(attend, JOURNAL, self.journal.sync)
                parts.start_soon(attend, MEDIA, self.media.finish, position)
                for worker in workers:
                    parts.start_soon(attend, worker.name, work, worker, position, *arguments)
        self.queue.order(self.dispatcher.complete_subscribers_steps)
        self._tick(True)
        return self.dispatcher.from_subscribers > emitted

    async def _give_warnings(self) -> None:
        """Waits briefly for pending warnings, so that they appear before `flush` or `close` returns."""
        with anyio.move_on_after(0.2):
            await self._warnings.run(bool)
