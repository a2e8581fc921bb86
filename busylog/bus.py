"""The bus: what a training script holds."""

from __future__ import annotations

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args, overload

import anyio
import msgspec

from busylog.capture.compiled import is_compiling, outside_graph, quickest_is_compiling
from busylog.capture.context import checked_level, checked_step
from busylog.capture.inbox import BusThread
from busylog.capture.intake import Intake
from busylog.capture.timers import Timed, Timer
from busylog.config.tree import plain
from busylog.errors import (
    BusylogError,
    ConfigError,
    DeliveryError,
    EventError,
    SubscriberError,
)
from busylog.events import Event, Reduction, Status
from busylog.journal.records import Marked, Rewound, Scalars
from busylog.journal.writer import claim_new
from busylog.reduce.ranks import Ranks
from busylog.reduce.ranks import find as find_ranks
from busylog.report import Report
from busylog.runtime import endings, reporting
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.endings import CLOSE_SECONDS
from busylog.runtime.host import Host
from busylog.runtime.loop import Runtime
from busylog.runtime.rewinds import Restore
from busylog.runtime.worker import Worker
from busylog.subscribers import Console, Csv, Subscriber, TensorBoard, Watch, registry
from busylog.subscribers.checks import checked_subscriber, unique_name
from busylog.subscribers.lines import DEFAULT_FORMAT, check_format
from busylog.text_logging import Lines
from busylog.tracker import Tracker
from busylog.warner import logger

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
IfExists = Literal["resume", "new", "error"]

DEFAULT_MAX_BYTES = 256 << 20
_SMALLEST_MAX_BYTES = 1 << 16
_NEWEST_ENTRIES = 64


class _State(msgspec.Struct):
    run_id: str
    session: str
    number: int
    time: float
    steps: dict[str, int]


class Bus:
    """Takes events from a training loop, and delivers them to subscribers in the background.

    Args:
        run_dir: The folder for the journal and all outputs. None keeps no journal.
        subscribers: By default TensorBoard, CSV and the console. An empty list keeps the journal alone.
        enabled: If False, every method does nothing and nothing is written.
        if_exists: For a folder that holds a run: "resume" it, start a "new" one beside it, or "error".
        strict: Makes `flush` and `close` raise `DeliveryError` where they would only report a problem.
        rank: This process's rank. By default the process group's, or else the launcher's.
        writer: The rank that writes the run, or "all" for a folder for each rank.
        rank_timeout: How many seconds a value waits for a late rank.
        ranks: "local" makes this bus stand alone, and write, whatever job the process is part of.
        max_bytes: The most memory that events in flight may take.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        subscribers: Iterable[Subscriber | Callable[[Any], object]] | None = None,
        *,
        enabled: bool = True,
        if_exists: IfExists = "resume",
        strict: bool = False,
        rank: int | None = None,
        writer: int | Literal["all"] = 0,
        rank_timeout: float = 30,
        ranks: Literal["all", "local"] = "all",
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        if if_exists not in get_args(IfExists):
            raise ValueError(f'if_exists must be "resume", "new" or "error", not {if_exists!r}')
        if not max_bytes >= _SMALLEST_MAX_BYTES:
            raise ValueError(f"max_bytes must be at least {_SMALLEST_MAX_BYTES:,}, not {max_bytes!r}")
        self._run_dir = None if run_dir is None else Path(run_dir).expanduser().absolute()
        if ranks not in ("all", "local"):
            raise ValueError(f'ranks must be "all" or "local", not {ranks!r}')
        self._ranks = find_ranks(rank, writer, rank_timeout) if ranks == "all" else Ranks()
        self._strict = strict
        self._is_compiling = quickest_is_compiling()
        self._runtime: Runtime | None = None
        self._intake: Intake | None = None
        self._is_forked_copy = False
        self._mark_numbers = itertools.count()
        self._closing_lock = threading.RLock()  # Reentrant, as a signal handler may close too.
        self._last_state: dict[str, Any] = {}
        if not enabled or os.environ.get("BUSYLOG_DISABLED", "").lower() not in ("", "0", "false", "no"):
            return
        if subscribers is None:
            subscribers = [Console()] if run_dir is None else [TensorBoard(), Csv(), Console()]
        if not isinstance(subscribers, Iterable):
            raise SubscriberError(f"subscribers must be a list, such as [TensorBoard()], not {subscribers!r}")
        named: dict[str, Subscriber] = {}
        for given in subscribers:  # All are checked before anything is written.
            subscriber = checked_subscriber(given, self._run_dir)
            named[unique_name(subscriber, named)] = subscriber
        job = str(self._run_dir or "")
        if self._run_dir is not None and self._ranks.writes:
            folder = self._run_dir / f"rank{self._ranks.rank}" if writer == "all" else self._run_dir
            if if_exists == "resume":
                _close_any_bus_on(folder)
            self._run_dir = (
                folder if if_exists == "resume" else claim_new(folder, numbered=if_exists == "new")
            )
        self._runtime = Runtime(
            self._run_dir if self._ranks.writes else None, int(max_bytes), self._ranks, job
        )
        self._intake = Intake(self._runtime.inbox, self._runtime.session, self._ranks)
        self._lines = Lines(self._runtime, self._intake, self.subscribe)
        endings.add(self)
        for subscriber in named.values():
            self.subscribe(subscriber)
        if any(isinstance(subscriber, Watch) for subscriber in named.values()):
            self._intake.before_line()  # Its first alert may come during `close`, too late to start log.txt.

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """Builds a bus from a mapping of its arguments, where `subscribers` maps names to options."""
        options = plain(config)
        if not isinstance(options, dict):
            raise ConfigError(f"a bus's config must be a mapping, not {options!r:.80}")
        options |= overrides
        registry.check_options("a bus", options, cls)
        if "run_dir" not in options:
            raise ConfigError("a bus's config needs a run_dir, which may be null")
        if options.get("subscribers") is not None:
            options["subscribers"] = registry.from_config(options["subscribers"])
        return cls(**options)

    @property
    def run_dir(self) -> Path | None:
        return self._run_dir

    @property
    def enabled(self) -> bool:
        return self._runtime is not None

    @property
    def rank(self) -> int:
        return self._ranks.rank

    # In the loop.

    def emit(self, event: Event) -> None:
        """Logs the event as it is now, without waiting. Raises `EventError` if it can't be logged."""
        intake = self._intake
        if intake is None:
            if self._runtime is not None or self._is_forked_copy:
                self._note_late_event()
        elif self._is_compiling():
            outside_graph(intake.take, event)
        else:
            intake.take(event)

    def set_step(self, step: int, axis: str = "step") -> None:
        """Sets the step for events that give none."""
        if is_compiling():
            outside_graph(self.set_step, step, axis)
        elif intake := self._intake:
            intake.resolve_step(checked_step(step), axis)

    def timer(
        self,
        name: str,
        step: int | None = None,
        *,
        axis: str = "step",
        device: str | int | torch.device | None = None,
        rates: Mapping[str, Any] | None = None,
    ) -> Timer:
        """Logs the seconds that a `with` block takes on the device, without waiting for the device.

        `device` defaults to the GPU in use, and to the host's clock if there is none. Each count in `rates`
        is also logged, divided by the time.
        """
        return Timer(self._open_intake, name, step, axis, device, rates)

    def timed(self, iterable: Iterable[T], name: str, *, axis: str = "step") -> Timed[T]:
        """Gives the iterable's items, and logs the seconds spent waiting for each."""
        return Timed(self._open_intake, iterable, name, axis)

    def tracker(
        self,
        prefix: str | None = None,
        *,
        reduce: Reduction | Mapping[str, Reduction] = "mean",
        ranks: Literal["all", "local"] = "all",
    ) -> Tracker:
        """Averages values over steps and ranks. Names missing from a `reduce` mapping get the mean."""
        return Tracker(self._runtime, self._open_intake, prefix, reduce, ranks)

    @overload
    def latest(self, name: str) -> float | None: ...
    @overload
    def latest(self, name: str, default: T) -> float | T: ...
    def latest(self, name: str, default: Any = None) -> Any:
        """The newest value of `name` that has reached the host. It never waits."""
        if self._runtime is None:
            return default
        entries = self._runtime.inbox.entries
        for back in range(1, _NEWEST_ENTRIES):  # By index, as both ends of the queue are moving.
            try:
                entry = entries[-back][0]
            except IndexError:
                break
            values = entry.values if type(entry) is Scalars else entry
            if type(values) is dict and name in values:
                return values[name]
        return self._runtime.dispatcher.latest.get(name, default)

    # Around the loop.

    def subscribe(
        self, subscriber: Subscriber | Callable[[Any], object], *, only: str | Iterable[str] | None = None
    ) -> None:
        """Adds a subscriber. A new one gets the events from now on; one that the run knows catches up.

        A plain function is called with each event. `only` limits it to names that match, as in "val/*".
        """
        if (runtime := self._running("subscribe")) is None:
            return
        subscriber = checked_subscriber(subscriber, self._run_dir, only)
        if not self._ranks.writes:
            return
        name = unique_name(subscriber, {name: worker.subscriber for name, worker in runtime.workers.items()})
        worker = Worker(
            subscriber,
            name,
            runtime.tail,
            runtime.encoder,
            partial(self._emit_for, self._intake),
            runtime.warn,
        )
        if isinstance(worker.host, Host):
            worker.host.stats = self.stats
        runtime.add(worker)
        endings.close_first_at_exit()

    def capture_logging(
        self,
        logger: logging.Logger | str | None = None,
        *,
        level: int | str = logging.INFO,
        other_ranks: int | str = logging.ERROR,
        format: str = DEFAULT_FORMAT,
    ) -> None:
        """Sends a logger's lines, by default the root's, to the console and to log.txt until the bus closes.

        `level` is the lowest that is shown from this rank, and `other_ranks` from those that don't write.
        `format` is a %-style format of `logging`, which may also use `%(rank)d`.
        """
        own, others = checked_level(level), checked_level(other_ranks)
        shown_from = own if self._ranks.writes else others
        check_format(format)
        if self._running("capture_logging") is None or self._intake is None:
            return
        target = logger if isinstance(logger, logging.Logger) else logging.getLogger(logger)
        self._lines.capture(target, shown_from, format, self.emit)

    def rewind(self, step: int, axis: str = "step") -> None:
        """Drops `step` and all later steps on `axis` from the run, as when restarting from a checkpoint."""
        if (runtime := self._running("rewind")) and self._intake:
            step = checked_step(step)
            runtime.complete_steps()
            runtime.send(Rewound(time.time(), axis, self._intake.resolve_step(step, axis)))

    def state_dict(self) -> dict[str, Any]:
        """Marks this point in the run, without waiting. Keep the result in a checkpoint."""
        if self._runtime is None or (intake := self._intake) is None:
            return self._last_state.copy()
        self._runtime.complete_steps()
        mark = Marked(time.time(), self._runtime.session, next(self._mark_numbers))
        self._runtime.send(mark)
        state = _State(self._runtime.run_id, mark.session, mark.number, mark.time, intake.steps)
        saved: dict[str, Any] = msgspec.to_builtins(state)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Drops everything that was emitted after `state_dict` was taken, and goes back to its steps."""
        if (runtime := self._running("load_state_dict")) is None or self._intake is None or state_dict == {}:
            return  # An empty one came from a disabled bus.
        try:
            state = msgspec.convert(state_dict, _State)
        except msgspec.ValidationError as error:
            raise EventError(f"this is not what Bus.state_dict() returned: {error}") from None
        runtime.complete_steps()
        for axis in {*self._intake.steps, *state.steps}:
            self._intake.resolve_step(state.steps.get(axis, 0), axis)
        if state.run_id == runtime.run_id:  # Else this run only starts from another's checkpoint.
            mark = Marked(state.time, state.session, state.number)
            runtime.send(
                Restore(time.time(), mark, self._intake.steps["step"] + 1, state.session == runtime.session)
            )

    def flush(self, timeout: float | None = 60) -> Report:
        """Waits until everything emitted so far is on disk, or handed to its service."""
        _refuse_on_bus_thread("flush")
        barrier = Barrier(timeout)
        if self._runtime is None or self._intake is None:
            return self.stats()
        self._runtime.send_barrier(barrier)
        barrier.wait()
        return self._checked(reporting.report(self._runtime, barrier))

    def close(self, timeout: float | None = CLOSE_SECONDS) -> Report:
        """Delivers what it can within `timeout` seconds, and ends the run. Closing again does nothing."""
        _refuse_on_bus_thread("close")
        return self._checked(self._close("finished", timeout))

    async def aflush(self, timeout: float | None = 60) -> Report:
        _refuse_on_bus_thread("aflush")
        limiter = anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(self.flush, timeout, abandon_on_cancel=True, limiter=limiter)

    async def aclose(self, timeout: float | None = CLOSE_SECONDS) -> Report:
        _refuse_on_bus_thread("aclose")
        return self._checked(await self._aclose("finished", timeout))

    def stats(self) -> Report:
        """How the bus and each subscriber are doing. It never waits."""
        return reporting.report(self._runtime, self._runtime.closing) if self._runtime else Report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        report = self._close(endings.status_after(error), CLOSE_SECONDS)
        if error is None:
            self._checked(report)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        report = await self._aclose(endings.status_after(error), CLOSE_SECONDS)
        if error is None:
            self._checked(report)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model that holds a bus logs to the same run.

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Bus can't be pickled: save bus.state_dict(), and find the bus with busylog.current()"
        )

    def _open_intake(self) -> Intake | None:
        return self._intake

    def _running(self, action: str) -> Runtime | None:
        if self._runtime is not None and self._intake is None:
            raise BusylogError(f"can't {action}: the bus is closed")
        return self._runtime

    def _checked(self, report: Report) -> Report:
        if self._strict and not report.ok:
            raise DeliveryError(report)
        return report

    def _emit_for(self, intake: Intake | None, event: Event) -> None:
        """A subscriber may still emit while the bus drains."""
        if intake is None or self._runtime is None or self._runtime.dispatcher.is_sealed:
            self._note_late_event()
        else:
            intake.take(event)

    def _note_late_event(self) -> None:
        if self._runtime is not None:
            self._runtime.inbox.shed += 1
            self._runtime.warn("an event was emitted after the bus closed, and was not logged")
        elif not endings.fork_warning[0]:
            endings.fork_warning[0] = 1
            logger.warning(
                "busylog: events emitted in a forked process, such as a DataLoader worker, are not logged. "
                "Return the values to the main process, or build a Bus with its own folder in the child"
            )

    def _close(self, status: Status, timeout: float | None) -> Report:
        self._begin_closing(status, timeout)
        return self._finish_closing()

    async def _aclose(self, status: Status, timeout: float | None) -> Report:
        self._begin_closing(status, timeout)
        with anyio.CancelScope(shield=True):
            report = await anyio.to_thread.run_sync(self._finish_closing, limiter=anyio.CapacityLimiter(1))
        endings.remove(self)  # Signal handlers can be put back only from the main thread.
        return report

    # For `endings`.

    def _begin_flush(self) -> None:
        if self._runtime is not None and self._intake is not None:
            self._runtime.send_barrier(Barrier(60))

    def _begin_closing(self, status: Status, timeout: float | None = CLOSE_SECONDS) -> None:
        closing = Closing(timeout, status)
        if (runtime := self._runtime) is None:
            return
        with self._closing_lock:
            self._lines.release_loggers()
            self._last_state = self.state_dict()  # A checkpoint may be saved after the run has closed.
            self._intake = None
            if runtime.closing is None:
                runtime.send_barrier(closing)

    def _finish_closing(self) -> Report:
        if (runtime := self._runtime) is None or runtime.closing is None:
            return Report()
        try:
            runtime.wait_through_one_interrupt()
        finally:
            report = self.stats()
            if self in endings.open_buses:
                endings.remove(self)
                if report.problems:
                    runtime.warn("the run closed with problems:\n  " + "\n  ".join(report.problems))
        return report

    def _disown(self) -> None:
        if self._runtime is not None:
            self._lines.release_loggers()
            self._runtime.disown()
        self._runtime = self._intake = None
        self._is_forked_copy = True


_DISABLED = Bus(None, enabled=False)


def current() -> Bus:
    """The innermost open bus, from any thread, or a disabled one. This is how library code logs."""
    for bus in endings.open_buses[::-1]:
        if isinstance(bus, Bus) and (bus._intake is not None or bus._is_forked_copy):
            return bus
    return _DISABLED


def _refuse_on_bus_thread(action: str) -> None:
    if isinstance(threading.current_thread(), BusThread):
        raise BusylogError(f"a subscriber can't call {action}, which would wait for that very subscriber")


def _close_any_bus_on(folder: Path) -> None:
    for bus in list(endings.open_buses):
        if isinstance(bus, Bus) and bus.run_dir and bus.run_dir.resolve() == folder.resolve():
            logger.warning("busylog: closing the bus that was still open on %s", folder)
            bus._close("finished", CLOSE_SECONDS)
