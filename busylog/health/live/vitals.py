"""The feature, and its thread. No other would do: the loop may not touch a disk, and see `traps.py`."""

import os
import platform
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
import psutil

from busylog._base.failures import Failure
from busylog._base.text import utf8
from busylog._base.threads import BusThread, Wakeup
from busylog._base.warner import terminating
from busylog.health import files
from busylog.health.live import keeper
from busylog.health.live.alerting import alerter
from busylog.health.live.keeper import Keeper
from busylog.health.live.memory import MemoryGauge, allocator_figures
from busylog.health.live.sampler import Sampler
from busylog.health.live.traps import FreezeTimer, OwnFile
from busylog.health.signs import Job, Report, Signs
from busylog.journal.format import UNREADABLE
from busylog.journal.provenance import path_of
from busylog.journal.records import Record, Row
from busylog.output.printing import last_words
from busylog.reduce.ranks import identity
from busylog.runtime import endings
from busylog.runtime.barrier import Barrier
from busylog.runtime.feature import Feature
from busylog.runtime.session import Session

_LOOK_SECONDS, _LINKED_LOOK_SECONDS = 0.5, 0.1
"""A look costs 0.4 ms on cold caches. Ranks need more of them, as their shares of time are compared."""
_REPORT_SECONDS, _MOST_REPORTS_A_SECOND = 0.5, 200
_GAUGE_SECONDS, _FILLING = 2.0, 0.6
_FROZEN_CPU_SECONDS = 0.004
"""A thread that waits for the GIL uses this much in a few seconds."""
_LONGEST_ERROR, _LONGEST_TRACEBACK = 2000, 8000
_CLOSE_SECONDS = 1.0
_decode_report = msgspec.msgpack.Decoder(Report).decode


def report_seconds(world: int) -> float:
    return max(_REPORT_SECONDS, world / _MOST_REPORTS_A_SECOND)


class Vitals(Feature):
    def __init__(self, session: Session) -> None:
        self._session, self._loop = session, session.loop
        ranks, process = session.trainer.ranks, psutil.Process()
        self._world, self._mail = ranks.world, session.loop.dispatcher.reducer.mail
        self._report_seconds = report_seconds(ranks.world)
        self._signs = signs = Signs(ranks.rank, utf8(platform.node()), threading.get_ident(), time.time())
        with suppress(ValueError):
            signs.time_limit = int(os.environ.get("SLURM_JOB_END_TIME", 0))
        self._opened_at = signs.time
        self._sampler, self._gauge = Sampler(signs, self._loop.steps, process), MemoryGauge(process)
        self._laps: deque[tuple[str, float]] = deque(maxlen=10_000)
        self._file: OwnFile | None = None
        self._notice, self._keeper = b"", None
        self._news: object = None
        self._reported_at = self._stored_at = self._gauged_at = 0.0
        self._ending: Barrier | None = None
        self._nudge, self._done = threading.Event(), Wakeup()
        self._has_told_of_ending = self._is_stopping = self._has_stopped = False
        self._sends = ranks.world > 1 and ranks.rank != ranks.combiner
        if not self._sends or (ranks.may_be_alone and ranks.writes):
            stem = session.run_dir and path_of(session.run_dir, self._loop.session, "")
            job = Job(signs.time, ranks.world, ranks.rank, process.create_time())
            job.launched = identity.find(None, 0, 30).world
            job.silence = 2 * self._report_seconds + 1.5
            self._keeper = Keeper(job, signs, stem, alerter(session))
            if not (ranks.is_task or ranks.may_be_alone or ranks.is_loose):
                self._keeper.expect_all()
            if stem:
                self._begin_files(stem, self._keeper)
        BusThread("vitals", self._main)

    def _begin_files(self, stem: Path, keeper: Keeper) -> None:
        """On the caller's thread, so that a fault at the very first step is seen."""
        with suppress(OSError):
            stem.parent.mkdir(exist_ok=True)
        self._open_own_file(stem)
        keeper.store(self._signs.time)
        if not self._sends:
            self._mail.notice = os.fsencode(stem)

    def _open_own_file(self, stem: Path) -> None:
        with suppress(OSError):
            self._file = OwnFile(files.beside(stem, f"{files.RANK}{self._signs.rank}"))
            self._file.set_traps()
            self._signs.sees_faults = self._file.sees_faults
            self._file.write(msgspec.json.encode(self._signs))

    # On the bus's thread.

    def on_frame(self, records: list[Record]) -> None:
        if self._world > 2:
            spans = ((each, each.span) for each in records if type(each) is Row and each.span)
            self._laps += [
                (row.layout.names[0], span.device_seconds) for row, span in spans if span.device_seconds
            ]

    def gate(self, barrier: Barrier | None) -> Callable[[], bool] | None:
        """A rank tells of its ending before it leaves the others."""
        if barrier is None or barrier.status is None:
            return None
        self._ending = barrier
        until = min(time.monotonic() + _CLOSE_SECONDS, barrier.halfway)

        def holds() -> bool:
            self._nudge.set()
            return not (self._has_told_of_ending or self._has_stopped) and time.monotonic() < until

        return holds if self._world > 1 else None

    async def run(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            self._stop()

    async def finish(self, barrier: Barrier) -> None:
        self._stop()
        with anyio.move_on_after(_CLOSE_SECONDS):
            await self._done.wait()

    def _stop(self) -> None:
        self._is_stopping = True
        self._nudge.set()

    # On its own thread.

    def _main(self) -> None:
        timer = FreezeTimer()
        try:
            self._keep_looking(timer)
        except Exception as error:
            self._loop.queue.warn(f"vital signs are no longer kept ({Failure.of(error).message})")
        finally:
            timer.close()
            self._let_go()
            if self._keeper:
                self._keeper.tidy_up()
            self._has_stopped = True
            self._done.set_from_thread()

    def _keep_looking(self, timer: FreezeTimer) -> None:
        usual = _LOOK_SECONDS if self._world == 1 else _LINKED_LOOK_SECONDS
        chance, looked_at, is_last = random.Random(), time.monotonic(), False
        while not is_last:
            if self._file and self._file.sees_freezes:
                timer.set(_FROZEN_CPU_SECONDS)
            # At a fixed pace, the looks could keep time with the steps.
            due = time.monotonic() + (pause := usual * chance.uniform(0.5, 1.5))
            self._nudge.wait(pause)
            self._nudge.clear()
            timer.set(0)  # A look takes CPU time too, and some of it while the script runs.
            now = time.monotonic()
            is_last = self._is_stopping or self._session.state == "closed"
            self._look(now, now - looked_at, now - due, is_last)
            looked_at = now

    def _look(self, now: float, seconds: float, late: float, is_last: bool) -> None:
        signs = self._signs
        signs.time = time.time()
        if self._ending and not signs.status:
            self._note_ending(self._ending)
        elif not signs.status:
            self._note_signal()
            # A handler of the script's would hide where it had been stuck.
            is_stuck_at_signal = signs.signal == "SIGTERM" and signs.quiet_for >= keeper.QUIET_SECONDS
            if not terminating.is_set() and (not is_stuck_at_signal or self._sampler.has_moved()):
                self._sampler.look(seconds, late)
        # The fuller the memory, the sooner a kill may come.
        if now - self._gauged_at >= (_GAUGE_SECONDS if signs.memory.share < _FILLING else _LOOK_SECONDS / 2):
            signs.memory, self._gauged_at = self._gauge.read(), now
        if self._keeper is None and self._mail.notice != self._notice:
            self._follow_the_writer(self._mail.notice)
        if self._file and (late > _LOOK_SECONDS or self._gauged_at == now):
            self._tend(self._file)
        news = (signs.status, signs.signal, signs.memory.killed_at, max(int(50 * signs.memory.share), 40))
        is_news, self._news = news != self._news, news
        if is_news or now - self._reported_at >= self._report_seconds or not self._sends:
            self._report()
            self._reported_at = now
        if signs.status and not self._has_told_of_ending:
            self._has_told_of_ending = True
            self._loop.wakeup.set_from_thread()
        # The writer may be what hangs, so a quiet rank doesn't count on it.
        is_quiet = self._sends and signs.quiet_for >= keeper.QUIET_SECONDS / 2
        if self._file and (is_news or (is_quiet and now - self._stored_at >= keeper.STORE_SECONDS)):
            self._file.write(msgspec.json.encode(signs))
            self._stored_at = now
        if self._keeper:
            is_news |= self._hear_others(self._keeper)
            has_left = self._session.state == "closed" or self._loop.has_given_way
            writer = self._loop.journal.writer  # Asked anew, as another run may have just taken the path.
            may_store = not (has_left or (writer and writer.displacement()))
            self._keeper.tick(signs.time, seconds, is_urgent=is_news or is_last, may_store=may_store)

    def _note_signal(self) -> None:
        name, at = endings.last_signal
        if at >= self._opened_at:
            self._signs.signal, self._signs.signal_at = name, at

    def _note_ending(self, barrier: Barrier) -> None:
        signs = self._signs
        self._note_signal()
        if not terminating.is_set():
            self._sampler.has_moved()
        error, traceback = barrier.error or ("", "")
        signs.status, signs.ended_at = barrier.status or "", signs.time
        signs.error, signs.traceback = error[:_LONGEST_ERROR], (traceback or "")[-_LONGEST_TRACEBACK:]
        if error == "KeyboardInterrupt":
            signs.signal, signs.signal_at = "SIGINT", signs.time
        if "OutOfMemory" in error or "out of memory" in error:
            signs.allocator = allocator_figures()
        self._gauged_at = 0.0

    def _follow_the_writer(self, notice: bytes) -> None:
        self._notice, stem = notice, Path(os.fsdecode(notice))
        self._let_go()
        if os.path.exists(files.beside(stem, files.JOB)):  # Else this machine doesn't see the run's folder.
            self._open_own_file(stem)

    def _tend(self, file: OwnFile) -> None:
        file.forget_freeze()
        file.set_traps()  # Another bus of this process may have let them go.
        self._signs.sees_faults = file.sees_faults

    def _report(self) -> None:
        signs = self._signs
        timers: dict[str, tuple[float, int]] = {}
        for _ in range(len(self._laps)):
            name, seconds = self._laps.popleft()
            total, count = timers.get(name, (0.0, 0))
            timers[name] = (total + seconds, count + 1)
        signs.last_words = last_words(self._loop)
        # An IDE's debugger stops every thread, so the rank falls silent.
        if getattr(sys.modules.get("pydevd"), "get_global_debugger", bool)():
            signs.place = msgspec.structs.replace(signs.place, excuse="in a debugger")
        if signs.quiet_for < 1 and signs.place.stack:
            signs.place = msgspec.structs.replace(signs.place, stack=())
        report = Report(signs, self._sampler.seconds, timers)
        if self._sends:
            self._mail.outgoing.append(msgspec.msgpack.encode(report))
        if self._keeper:
            self._keeper.hear(report)
        self._sampler.seconds.clear()

    def _hear_others(self, keeper: Keeper) -> bool:
        is_news = False
        for _ in range(len(self._mail.incoming)):
            with suppress(*UNREADABLE):
                is_news |= keeper.hear(_decode_report(self._mail.incoming.popleft()))
        return is_news

    def _let_go(self) -> None:
        """After a failure the file stays, as the writer may not have lived to hear of it."""
        if file := self._file:
            self._file = None
            file.close()
            if self._signs.status in ("", "finished") or not self._sends:
                with suppress(OSError):
                    file.path.unlink()
