"""An attempt, which is one opening of a run, from open to close. Its methods run on the callers' threads."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from contextvars import Context, ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from busylog._base.text import utf8
from busylog.capture.emit import emit
from busylog.capture.producer import Producer, unconnected
from busylog.delivery.host import Services
from busylog.delivery.worker import Worker
from busylog.errors import EventError
from busylog.journal import cursors
from busylog.journal.records import Opened, Rewound, StartedFrom, Status
from busylog.reduce.parts import Pause
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.reducer import TRAINER
from busylog.report import Report
from busylog.runtime import endings, reporting
from busylog.runtime.barrier import CLOSE_SECONDS, Barrier, Timeout
from busylog.runtime.checkpoint import Checkpoint, next_steps
from busylog.runtime.loop import Loop
from busylog.runtime.roles import Role
from busylog.runtime.surroundings import Surroundings
from busylog.subscribers.subscription import Subscription

DEFAULT_MAX_BYTES = 256 << 20
_QUIET_SECONDS = 10


class Session:
    """Its `state` goes from "open" through "closing" to "closed", or to "forked" in a child's copy."""

    def __init__(
        self,
        run_dir: Path | None,
        ranks: Ranks,
        max_bytes: int,
        role: Role,
        trainer: Producer | None = None,
        after_closing: Callable[[Path, float], None] = lambda run_dir, deadline: None,
        update_files: Callable[[Path], None] = lambda run_dir: None,
    ) -> None:
        """A given `trainer` is connected to this session, so its existing trackers and timers log here."""
        self.state: Literal["open", "closing", "closed", "forked"] = "open"
        self.workers: dict[Worker, None] = {}
        self._companions: list[Worker] = []
        self.on_stop: Callable[[], None] = lambda: None
        # Threads take on the context that they start in, and the caller's may belong to another event loop.
        self.loop = loop = Context().run(Loop, run_dir, ranks, max_bytes, role, update_files)
        self.role, self.queue, self._after_closing = role, loop.queue, after_closing
        self.run_dir = None if role.own_journal else run_dir
        """The run's folder, or None if it has none or this session only adds to it."""
        self.trainer = trainer = trainer or unconnected("disabled")
        loop.steps.update(trainer.steps)
        trainer.queue, trainer.steps = loop.queue, loop.steps
        trainer.ranks, trainer.session = ranks, loop.session
        trainer.is_guest = role.own_journal is not None
        self.producer = ContextVar("producer", default=self.trainer)
        """The calling thread's producer. A subscriber has its own, so it can't move the trainer's steps."""
        self.undo_at_close: dict[object, Callable[[], None]] = {}
        self.patience: float | None = None
        """The seconds for a close that was given no timeout, unless the job has been told to stop."""
        self.watchers = itertools.count()
        """Gives each watcher a number, which is the same on every rank."""
        self._producers, self._marks = [self.trainer], itertools.count()
        self._hurry: Barrier | None = None
        self._closing: dict[str, Barrier] = {}
        self._surroundings: Surroundings | None = None
        self._keeps_errors = False
        self.set_status(None)

    def record_provenance(self) -> None:
        self._keeps_errors = True
        if self.run_dir:
            self._surroundings = Surroundings(self.run_dir, self.loop.session, self.loop.pool)

    @property
    def subscriptions(self) -> list[Subscription]:
        """Without the companions, as those give way to any that comes."""
        return [worker.subscription for worker in list(self.workers) if worker not in self._companions]

    def subscribe(self, *subscriptions: Subscription) -> None:
        if not self.trainer.ranks.writes:
            return
        for subscription in subscriptions:
            for companion in [each for each in self._companions if subscription.replaces(each.subscription)]:
                self._companions.remove(companion)
                del self.workers[companion]
                self.loop.order(self.loop.drop, companion)
            self._start(subscription)
        for subscription in subscriptions:
            if wanted := subscription.companion(self.run_dir, [each.subscription for each in self.workers]):
                self._companions.append(self._start(wanted))
        endings.close_first_at_exit()
        for feature in self.loop.features.copy():
            self.queue.order(feature.on_subscribed)
        if self.loop.continuity.judge.is_undecided:  # What is left over from before must precede any rewind.
            self.loop.wait_for_features()

    def _start(self, subscription: Subscription) -> Worker:
        self._producers.append(producer := self.trainer.beside(subscription.name))
        producer.state = "open" if self.role.logs else "disabled"
        services, loop = Services(partial(emit, producer), self.report, self.queue.warn), self.loop
        folder = self.run_dir if subscription.catches_up else None
        cursor = cursors.load(cursors.path_of(folder, subscription.name)) if folder else None
        (context := Context()).run(self.producer.set, producer)
        worker = context.run(Worker, subscription, cursor, services, loop.journal, loop.media.first_unwritten)
        self.workers[worker] = None
        loop.order(loop.start_worker, worker)
        return worker

    def report(self, barrier: Barrier | None = None) -> Report:
        workers = [] if self.loop.has_given_way else list(self.workers)
        return reporting.report(self.loop, workers, barrier or self.loop.closing)

    # Checkpoints and rewinds.

    def rewind(self, step: int, axis: str) -> None:
        self._pause(None)
        rewind = Rewound(time.time(), axis, self.trainer.set_step(step, axis))
        for counter in self.loop.steps.keys() & rewind.counters:
            self.trainer.set_step(rewind.step, counter)
        self.trainer.last_steps.clear()
        self.loop.order(self.loop.dispatcher.rewind, rewind)

    def checkpoint(self, *, hurry: bool = True) -> dict[str, Any]:
        if self.state == "open":
            loop = self.loop
            last_steps = {sort: steps.copy() for sort, steps in self.trainer.last_steps.copy().items()}
            place = (
                loop.journal.outline.split_id or loop.run_id,
                loop.session,
                next(self._marks),
                time.time(),
                loop.steps.copy(),
            )
            folder = utf8(str(self.run_dir)) if self._surroundings else None
            self._last = Checkpoint(*place, loop.start, last_steps, folder)
            loop.order(loop.dispatcher.mark, self._last)
            if hurry and (self._hurry is None or self._hurry.is_done):
                self._hurry = Barrier(CLOSE_SECONDS, to_subscribers=False)
                loop.send_barrier(self._hurry)
        return dict(msgspec.to_builtins(self._last))

    def go_back(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            loop, to = self.loop, msgspec.convert(checkpoint, Checkpoint)
            msgspec.msgpack.encode(to)  # A value that can't be stored must fail here, and not on the loop.
        except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
            raise EventError(f"this is not what Bus.state_dict() returned: {error}") from None
        self._pause(None)
        for axis in {*loop.steps, *to.steps}:
            self.trainer.set_step(to.steps.get(axis, 0), axis)
        self.trainer.last_steps.clear()
        outline = loop.journal.outline
        # A fork has its parent's attempts, and so takes their checkpoints.
        if to.run_id == loop.run_id or any(note.session == to.session for _, note in outline.all(Opened)):
            guest_steps = next_steps(self.run_dir, to) if self.run_dir else {}
            loop.order(loop.dispatcher.go_back, to, time.time(), to.session == loop.session, guest_steps)
        elif self._surroundings:  # This run only starts from another's checkpoint.
            note = StartedFrom(time.time(), to.run_id, to.run_dir, to.steps.get("step", 0))
            loop.order(loop.journal.append_note, note)
            loop.order(loop.continuity.note_foreign_checkpoint)

    def _pause(self, why: Pause | None, barrier: Barrier | None = None) -> None:
        """Completes reduced steps. What features add goes first, so a flush or a rewind covers it."""
        self.loop.wait_for_features(barrier)
        self.loop.order(self.loop.dispatcher.pause, self.loop.steps.copy(), why)

    # Flushing and closing.

    def flush(self, timeout: Timeout = 60, *, to_subscribers: bool = True, only: str | None = None) -> Report:
        barrier = Barrier(timeout, to_subscribers=to_subscribers)
        barrier.only = only
        if self.state != "open":
            return self.report()
        self._pause("flush", barrier)
        self.loop.send_barrier(barrier)
        barrier.wait()
        return self.report(barrier)

    def start_flushing(self) -> None:
        """For a signal, which may come in the middle of a step. So the step's sums stay open."""
        if self.state == "open":
            self.loop.wait_for_features(barrier := Barrier(60))
            self.loop.send_barrier(barrier)

    def expect_a_kill(self) -> None:
        self.loop.expects_a_kill = True

    def set_status(self, status: Status | None) -> None:
        self._outcome = status, endings.requests_to_stop
        self._error = endings.cause() if self._keeps_errors and status not in (None, "finished") else ()

    def _status_for(self, ending: Status) -> Status:
        status, requests_to_stop = self._outcome
        was_stopped = ending == "interrupted" or endings.requests_to_stop > requests_to_stop
        return "interrupted" if status == "failed" and was_stopped else status or ending

    def begin_closing(self, status: Status, timeout: Timeout = "auto") -> None:
        """From here on the trainer's events are refused. Subscribers may emit until they have closed.

        It takes no lock, as a signal may stop the main thread in here for good. Any step may be done twice.
        """
        if self._surroundings and self.state == "open":
            self._surroundings.finish()
        status = self._status_for(status)
        is_hurried = self.loop.expects_a_kill or status == "interrupted"
        patience = None if is_hurried else self.patience
        barrier = self._closing.setdefault("first", Barrier(timeout, status, patience=patience))
        barrier.is_chosen = self._outcome[0] is not None
        if self._keeps_errors and barrier.status != "finished" and not barrier.is_sent:
            barrier.error = endings.cause() or self._error
        self._undo()
        if self.state == "open":
            if barrier.status != "finished":
                self.queue.order(self.loop.dispatcher.reducer.steps[TRAINER].cut_short)
            if self.role.is_owner:
                self.checkpoint(hurry=False)  # For a `state_dict` call after the run has closed.
            self.trainer.state, self.state = "closed", "closing"
        if self.state != "forked" and not barrier.is_sent:
            self.loop.wait_for_features(barrier)
            self.loop.send_barrier(barrier)

    def finish_closing(self) -> Report:
        """Waits for the loop to end. The first Ctrl-C is held back until then, and the second is not."""
        if self.state == "forked" or (closing := self.loop.closing) is None:
            return Report()
        try:
            try:
                self._say_if_slow(closing)
                closing.wait(grace=0.5)
            except KeyboardInterrupt:
                if closing.status != "interrupted":
                    self.queue.warn("finishing the logs. Press Ctrl-C again to stop at once")
                    closing.wait(grace=0.5)
                raise
        finally:
            deadline = closing.deadline
            self.stop()
            report = self.report()
            if (is_first := endings.remove(self)) and report.problems:
                self.queue.warn("the run closed with problems:\n  " + "\n  ".join(report.problems))
        if is_first and self.loop.run_dir:
            self._after_closing(self.loop.run_dir, deadline)
        return report

    def _say_if_slow(self, closing: Barrier) -> None:
        if closing.timeout > CLOSE_SECONDS and not closing.wait(time.monotonic() + _QUIET_SECONDS):
            late = ", ".join(sorted(closing.unfinished.copy())) or "the logs"
            limit = "" if closing.timeout == math.inf else f", for up to {closing.timeout:g} s"
            self.queue.warn(f"waiting for {late} to finish{limit}. Press Ctrl-C twice to stop at once")

    def stop(self) -> None:
        """Ends the threads and child processes, and gives up on whatever closing may still wait for."""
        if closing := self.loop.closing:
            closing.cut_short()
        self.queue.wake()
        for worker in list(self.workers):
            worker.stop()
        self.loop.join(0.5)  # A daemon thread inside torch at exit would abort the process.
        self.state = "closed"
        for producer in self._producers:
            producer.state = "closed"
        self.on_stop()

    def disown(self) -> None:
        """In a forked child: let go of the lock and the pipes, or they would outlive the parent."""
        was_open, self.state = self.state in ("open", "closing"), "forked"
        self._undo()
        for producer in self._producers:
            producer.state = "invited" if was_open and producer is self.trainer else "disabled"
        if self.loop.journal.writer:
            self.loop.journal.writer.close()
        for worker in self.workers:
            worker.endpoint.disown()

    def _undo(self) -> None:
        for key in reversed(list(self.undo_at_close)):
            self.undo_at_close.pop(key, lambda: None)()
