"""The bus thread: one anyio loop that ticks the dispatcher, runs the workers, and passes barriers.

No user code runs on this loop, and no call that can block.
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
from busylog.journal import cursors, format
from busylog.journal.history import Cuts
from busylog.journal.records import Closed, Opened, Rewound, Subscribed
from busylog.journal.writer import JournalWriter
from busylog.reduce.ranks import Ranks
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.child import Child
from busylog.runtime.dispatch import Dispatcher, StepsGiven
from busylog.runtime.encoder import Encoder
from busylog.runtime.failures import Failure
from busylog.runtime.host import Setting
from busylog.runtime.tail import Tail
from busylog.runtime.threads import Lane, Wakeup
from busylog.runtime.worker import Worker
from busylog.warner import Warner, logger

TICK_SECONDS = 0.1
_URGENT_TICK_SECONDS = 0.002

JOURNAL, ENCODER = "the journal", "the media encoder"


class Subscription(NamedTuple):
    worker: Worker
    note: Subscribed | None = None
    """Its last one in the journal, if it has been here before."""
    cursor: cursors.Cursor | None = None


class Runtime:
    _tasks: TaskGroup

    def __init__(
        self, run_dir: Path | None, max_bytes: int, ranks: Ranks, job: str = "", *, replaying: bool = False
    ) -> None:
        """`job` is the folder as the script gave it, by which the ranks' buses find each other."""
        self.run_dir, self._ranks, self._group = run_dir, ranks, Path(job).name if ranks.all_write else None
        self.warn = Warner()
        writer = JournalWriter(run_dir, self.warn) if run_dir else None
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
        self.closing: Closing | None = None
        self.crash: str | None = None
        self._cuts = Cuts(self.tail.outline.all(Rewound)) if replaying else None
        self._barriers: set[Barrier] = set()
        self._wakeup = Wakeup()
        self.inbox.wake = self._wakeup.set_from_thread
        self.dispatcher = Dispatcher(
            self.inbox, self.tail, self.encoder, ranks, job, self.warn, self._take_order
        )
        self.exchange = self.dispatcher.exchange
        self._hurried_for: set[Future[Any]] = set()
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
            self.closing = self.dispatcher.closing = barrier
        self.complete_steps(is_flush=True)
        self.send(barrier)
        if not self._thread.is_alive():
            barrier.finish()

    def wait_through_one_interrupt(self) -> None:
        assert self.closing is not None
        try:
            try:
                self._wait_until_closed()
            except KeyboardInterrupt:
                if self.closing.status == "interrupted":
                    raise
                self.warn("finishing the logs. Press Ctrl-C again to stop at once")
                self._wait_until_closed()
                raise
        except KeyboardInterrupt:
            self.abort()
            raise

    def _wait_until_closed(self) -> None:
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
                self.dispatcher.tick(bool(self._barriers or self._hurried_for))
                self._wake_workers()
                is_urgent = self.inbox.entries and (
                    self._barriers or self._hurried_for or self.inbox.held > self.inbox.limit // 8
                )
                await self._wakeup.wait(_URGENT_TICK_SECONDS if is_urgent else TICK_SECONDS)
                await anyio.lowlevel.checkpoint()
            self._tasks.cancel_scope.cancel()

    def _wake_workers(self) -> None:
        workers = [worker for worker in list(self.workers.values()) if worker.setting]
        self.tail.trim(min((worker.position for worker in workers), default=self.tail.end))
        released = self.tail.released
        for worker in workers:
            if worker.position < released:
                worker.wakeup.set()

    def _take_order(self, entry: object) -> None:
        if isinstance(entry, Barrier):
            entry.position = self.tail.end
            self._tasks.start_soon(self._pass_barrier, entry)
        elif isinstance(entry, Subscription):
            self._subscribe(*entry)

    def _subscribe(self, worker: Worker, earlier: Subscribed | None, cursor: cursors.Cursor | None) -> None:
        first = earlier.first if earlier else cursor.position if cursor else self.tail.end
        backend, options = worker.subscriber._stored_options(self.run_dir) or (None, {})
        if backend and worker.subscriber.only is not None:
            options["only"] = list(worker.subscriber.only)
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

    async def _hear_out_emitters(self, barrier: Barrier) -> None:
        """So that an alert about the last step comes before the barrier."""
        position = self.tail.end
        with anyio.move_on_after(min(5, barrier.timeout / 4)):
            for worker in list(self.workers.values()):
                if worker.setting and worker.subscriber._emits:
                    if isinstance(barrier, Closing):
                        worker.tick_due = math.inf
                    await worker.flush(position)

    async def _pass_barrier(self, barrier: Barrier) -> None:
        barrier.unfinished = {JOURNAL}
        await self._hear_out_emitters(barrier)
        await self.exchange.settle(barrier)
        self.dispatcher.tick(True)
        self.dispatcher.is_sealed |= isinstance(barrier, Closing)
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
