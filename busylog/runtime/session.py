"""One opening of a run, from open to close. Its methods run on the callers' threads."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from busylog.capture.emit import emit
from busylog.capture.producer import Producer
from busylog.delivery.host import Services
from busylog.delivery.worker import Worker
from busylog.errors import EventError
from busylog.journal import cursors
from busylog.journal.records import Marked, Rewound, Status
from busylog.reduce.ranks.identity import Ranks
from busylog.report import Report
from busylog.runtime import endings, reporting
from busylog.runtime.barrier import Barrier
from busylog.runtime.loop import Loop
from busylog.subscribers.subscription import Subscription

DEFAULT_MAX_BYTES = 256 << 20


class _Checkpoint(msgspec.Struct):
    run_id: str
    session: str
    number: int
    time: float
    steps: dict[str, int]


class Session:
    """Its `state` goes from "open" through "closing" to "closed", or to "forked" in a child's copy."""

    def __init__(self, run_dir: Path | None, ranks: Ranks, max_bytes: int, is_replay: bool = False) -> None:
        self.state: Literal["open", "closing", "closed", "forked"] = "open"
        # Threads take on the context that they start in, and the caller's may belong to another event loop.
        self.loop = loop = Context().run(Loop, run_dir, ranks, max_bytes, is_replay)
        self.run_dir, self.queue, self._is_replay = run_dir, loop.queue, is_replay
        self.trainer = Producer(loop.queue, ranks, loop.session, loop.steps, self._start_companion)
        self.producer = ContextVar("producer", default=self.trainer)
        """Each subscriber's threads have their own, so that its steps never move the trainer's."""
        self.workers: list[Worker] = []
        self.undo_at_close: dict[object, Callable[[], None]] = {}
        self._producers, self._marks = [self.trainer], itertools.count()
        self._companion: list[Worker] = []
        self._lock = threading.RLock()  # Reentrant, as a signal handler may close too.

    @property
    def subscriptions(self) -> list[Subscription]:
        return [worker.subscription for worker in self.workers.copy()]

    def subscribe(self, *subscriptions: Subscription) -> None:
        if not self.trainer.ranks.writes:
            return
        for subscription in subscriptions:
            if any(subscription.replaces(worker.subscription) for worker in self._companion):
                self._companion.pop().stop()
            self._start(self._new_worker(subscription))
        for each in subscriptions:
            if not self._companion and (companion := each.companion(self.run_dir, self.subscriptions)):
                self._companion.append(self._new_worker(companion))  # Now, as a thread can't start at exit.
        endings.close_first_at_exit()

    def _new_worker(self, subscription: Subscription) -> Worker:
        self._producers.append(producer := self.trainer.beside(subscription.name))
        producer.state = "disabled" if self._is_replay else "open"
        services, loop = Services(partial(emit, producer), self.report, self.queue.warn), self.loop
        (context := Context()).run(self.producer.set, producer)
        return context.run(Worker, subscription, services, loop.journal, loop.media.first_unwritten)

    def _start(self, worker: Worker) -> None:
        folder = self.run_dir if worker.subscription.catches_up else None
        cursor = cursors.load(cursors.path_of(folder, worker.name)) if folder else None
        self.workers.append(worker)
        self.loop.order(self.loop.start_worker, worker, cursor)

    def _start_companion(self) -> None:
        if self._companion:
            with suppress(IndexError):  # Another thread's line came first.
                self._start(self._companion.pop())

    def report(self, barrier: Barrier | None = None) -> Report:
        return reporting.report(self.loop, self.workers.copy(), barrier or self.loop.closing)

    # Checkpoints and rewinds.

    def rewind(self, step: int, axis: str) -> None:
        self.loop.order(self.loop.dispatcher.complete_steps, self.loop.steps.copy())
        rewind = Rewound(time.time(), axis, self.trainer.set_step(step, axis))
        self.loop.order(self.loop.dispatcher.rewind, rewind)

    def checkpoint(self) -> dict[str, Any]:
        if self.state == "open":
            loop, mark = self.loop, Marked(time.time(), self.loop.session, next(self._marks))
            loop.order(loop.dispatcher.mark, mark, steps := loop.steps.copy())
            self._last = _Checkpoint(loop.run_id, mark.session, mark.number, mark.time, steps)
        return dict(msgspec.to_builtins(self._last))

    def go_back(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            loop, to = self.loop, msgspec.convert(checkpoint, _Checkpoint)
        except msgspec.ValidationError as error:
            raise EventError(f"this is not what Bus.state_dict() returned: {error}") from None
        loop.order(loop.dispatcher.complete_steps, loop.steps.copy())
        for axis in {*loop.steps, *to.steps}:
            self.trainer.set_step(to.steps.get(axis, 0), axis)
        if to.run_id == loop.run_id:  # Else this run only starts from another's checkpoint.
            mark, step = Marked(to.time, to.session, to.number), loop.steps["step"] + 1
            loop.order(loop.dispatcher.go_back, mark, time.time(), step, to.session == loop.session)

    # Flushing and closing.

    def flush(self, timeout: float | None = 60, *, wait: bool = True) -> Report:
        barrier = Barrier(timeout)
        if self.state != "open":
            return self.report()
        self.loop.send(barrier)
        barrier.wait(barrier.deadline if wait else 0)
        return self.report(barrier)

    def begin_closing(self, status: Status, timeout: float | None = endings.CLOSE_SECONDS) -> None:
        """From here on the trainer's events are refused. Subscribers may emit until they have closed."""
        barrier = Barrier(timeout, status)
        with self._lock:
            self._undo()
            if not self._is_replay:
                self.checkpoint()  # One may be saved after the run has closed.
            if self.state == "open":
                self.state, self.trainer.state = "closing", "closed"
                self.loop.send(barrier)

    def finish_closing(self) -> Report:
        """Waits for the loop to end. The first Ctrl-C is held back until then, and the second is not."""
        if self.state == "forked" or (closing := self.loop.closing) is None:
            return Report()
        try:
            try:
                closing.wait(closing.deadline + 0.5)
            except KeyboardInterrupt:
                if closing.status != "interrupted":
                    self.queue.warn("finishing the logs. Press Ctrl-C again to stop at once")
                    closing.wait(closing.deadline + 0.5)
                raise
        finally:
            self.abort()
            report = self.report()
            if endings.remove(self) and report.problems:
                self.queue.warn("the run closed with problems:\n  " + "\n  ".join(report.problems))
        return report

    def abort(self) -> None:
        """Gives up on whatever closing is still waiting for."""
        if closing := self.loop.closing:
            closing.deadline = 0
        self.queue.wake()
        for worker in (*self.workers, *self._companion):
            worker.stop()
        self.loop.join(0.5)  # A daemon thread inside torch at exit would abort the process.
        self._enter("closed")

    def disown(self) -> None:
        """In a forked child: let go of the lock and the pipes, or they would outlive the parent."""
        self._undo()
        self._enter("forked")
        self.run_dir = None
        if self.loop.journal.writer:
            self.loop.journal.writer.close()
        for worker in self.workers:
            worker.endpoint.disown()

    def _enter(self, state: Literal["closed", "forked"]) -> None:
        self.state = state
        for producer in self._producers:
            producer.state = state

    def _undo(self) -> None:
        while self.undo_at_close:
            self.undo_at_close.popitem()[1]()
