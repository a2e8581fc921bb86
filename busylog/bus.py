"""The bus: what a training script holds."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args, overload
from weakref import WeakValueDictionary

import anyio

from busylog._base.files import located
from busylog._base.threads import BusThread
from busylog.capture.checks import checked_level, checked_step
from busylog.capture.compiled import compiler, look_for_torch, outside_graph
from busylog.capture.emit import emit
from busylog.capture.kinds.metrics import Metrics, put_metrics
from busylog.capture.timers import Timed, Timer
from busylog.config.tree import plain
from busylog.devices.finding import blame_transform
from busylog.errors import BusylogError, ConfigError, DeliveryError, SubscriberError
from busylog.events import Event, Reduction, Status
from busylog.guests import invitations
from busylog.guests.connection import Connection
from busylog.guests.invitations import Invitation
from busylog.guests.visiting import guest_named
from busylog.health.live.losses import Losses
from busylog.journal.writer import claim_new
from busylog.model.watcher import ModelWatcher
from busylog.output import parent, printing, python_logging
from busylog.reading.run import check_is_a_run
from busylog.reduce.ranks import tasks
from busylog.reduce.ranks.identity import Ranks, find, is_local
from busylog.report import Report
from busylog.runtime import endings
from busylog.runtime.barrier import CLOSE_SECONDS, Timeout
from busylog.runtime.roles import OWNER, Role
from busylog.runtime.session import DEFAULT_MAX_BYTES, Session
from busylog.subscribers import Subscriber, registry
from busylog.subscribers.console.wording import DEFAULT_FORMAT, check_format
from busylog.subscribers.subscription import Subscription, checked_subscriptions
from busylog.tracker import Tracker

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
IfExists = Literal["resume", "new", "error"]

_SMALLEST_MAX_BYTES = 1 << 16


class Bus:
    """Takes events from a training loop, and delivers them to subscribers in the background.

    Use it in a `with` block, or an `async with` one, so that the run's status says how the block ended. A bus
    that is left open is closed when the script exits.

    Args:
        run_dir: A local or mounted folder for the journal and all outputs. None keeps no journal.
        subscribers: Subscribers, or functions to call with each event. By default TensorBoard, CSV and the
            console. An empty list keeps only the journal.
        enabled: If False, nothing is checked or written. `BUSYLOG_DISABLED=1` does that for every bus.
        if_exists: What to do if the folder holds a run. "resume" continues it, or keeps it as `earlier-1` if
            this job starts from the beginning. "new" starts one in `name-2`, `name-3` and so on, and "error"
            raises `RunExistsError`.
        strict: Makes `flush` and `close` raise `DeliveryError` where they would only report a problem.
        rank: This process's rank. By default the process group's, or else the launcher's.
        writer: The rank that writes the run. "all" gives each rank a folder, `rank0` and so on.
        rank_timeout: How many seconds a combined value waits for a rank that is silent, or has gone past it.
        ranks: "local" makes this bus stand alone, and write, whatever job the process is part of.
        max_bytes: The most memory that events on their way may take, by default 256 MiB.
        provenance: Whether to keep each attempt's command, commit, packages and exception in the folder.
        vitals: Whether to keep each rank's vital signs for `busylog why`, and to alert when the job hangs.
            They hold lines and exceptions, so `provenance=False` turns them off too.

    Raises:
        RunLockedError: Another process owns the run.
    """

    _run_dir: Path | None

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
        provenance: bool = True,
        vitals: bool = True,
    ) -> None:
        self._set_up(None, Ranks(), strict)
        self._reopen(
            run_dir,
            subscribers,
            enabled=enabled,
            if_exists=if_exists,
            strict=strict,
            rank=rank,
            writer=writer,
            rank_timeout=rank_timeout,
            ranks=ranks,
            max_bytes=max_bytes,
            provenance=provenance,
            vitals=vitals,
        )

    def _reopen(
        self,
        run_dir: str | os.PathLike[str] | None,
        subscribers: Iterable[Subscriber | Callable[[Any], object]] | None,
        *,
        enabled: bool = True,
        if_exists: IfExists = "resume",
        strict: bool = False,
        rank: int | None = None,
        writer: int | Literal["all"] = 0,
        rank_timeout: float = 30,
        ranks: Literal["all", "local"] = "all",
        max_bytes: int = DEFAULT_MAX_BYTES,
        provenance: bool = True,
        vitals: bool = True,
    ) -> None:
        """Begins an attempt on a bus that is new or has closed. Its trackers and timers go on working."""
        if if_exists not in get_args(IfExists):
            raise ValueError(f'if_exists must be "resume", "new" or "error", not {if_exists!r}')
        if not max_bytes >= _SMALLEST_MAX_BYTES:
            raise ValueError(f"max_bytes must be at least {_SMALLEST_MAX_BYTES:,}, not {max_bytes!r}")
        if run_dir is not None and re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(run_dir)):
            raise ConfigError(
                "run_dir must be a local folder, and not a URL, as the journal is locked and appended to. To "
                'reach S3 or another store, pass a local folder and subscribers=[TensorBoard("s3://bucket/run")]'
            )
        job = self._alone() if is_local(ranks) else find(rank, writer, rank_timeout)
        self._run_dir, self._ranks, self._strict = None if run_dir is None else located(run_dir), job, strict
        if not enabled or is_switched_off():
            self._set_up(self._run_dir, job, strict)
            return
        given = registry.defaults(self._run_dir) if subscribers is None else subscribers
        subscriptions = checked_subscriptions(given, self._run_dir)  # Before anything is written.
        job, folder = job._replace(folder=job.folder or str(self._run_dir or "")), None
        if self._run_dir is not None and job.is_task:
            job, folder = tasks.settled(job, self._run_dir)
        if folder:
            self._run_dir = folder
        elif self._run_dir is not None and job.writes:
            folder = self._run_dir / f"rank{job.rank}" if writer == "all" else self._run_dir
            if if_exists == "resume":
                endings.close_any_on(folder)
            else:
                folder = claim_new(folder, numbered=if_exists == "new")
            self._run_dir = folder
        # Another rank doesn't know which new folder the writer has taken.
        shared = str(self._run_dir) if self._run_dir and (job.writes or if_exists == "resume") else None
        terms = Invitation(shared, "" if job.writes else f"rank{job.rank}/", int(max_bytes), strict, job.rank)
        (session := self._connect(folder, job, OWNER, terms)).subscribe(*subscriptions)
        if job.writes:
            session.loop.features.append(Losses(session))
        if provenance:
            session.record_provenance()
            parent.announce(session)
        if provenance and vitals and (folder or job.world > 1):
            from busylog.health.live.vitals import Vitals  # A reader has no use for psutil.

            session.loop.add_feature(Vitals(session))

    @classmethod
    def attach(cls, run_dir: str | os.PathLike[str], *, name: str | None = None) -> Self:
        """Opens a run as a guest, to add events to it while its owner is running or at any time after.

        Args:
            run_dir: The run's folder.
            name: Becomes the `guest` of each event. By default "guest", or "guest-2" and so on if that
                one is attached.

        Raises:
            JournalError: The folder holds no run.
        """
        folder = located(run_dir)
        name = invitations.free_name(folder) if name is None else invitations.checked_name(name)
        bus = cls.__new__(cls)
        bus._set_up(folder, Ranks(), strict=False)
        if not is_switched_off():
            check_is_a_run(folder)
            bus._connect(
                folder, Ranks(), guest_named(name), Invitation(str(folder), f"{name}/", DEFAULT_MAX_BYTES)
            )
        return bus

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """Builds a bus from a config.

        Args:
            config: A mapping, `Config` or OmegaConf node with the arguments of `Bus`. Its `subscribers` maps
                names such as "csv" to their options, which may include `enabled` and `only`. For two of a
                kind, give a list of such mappings.
            **overrides: Arguments that replace the config's.

        Raises:
            ConfigError: A name or an option is unknown. The message lists the valid ones.
        """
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
        """The run's folder, as an absolute path. With `if_exists="new"`, it is the one that was taken."""
        return self._run_dir

    @property
    def enabled(self) -> bool:
        """Whether events are logged."""
        return self._live is not None or self._producer().state == "invited"

    @property
    def rank(self) -> int:
        """This process's rank in its job, or 0."""
        return self._ranks.rank

    # In the loop.

    def emit(self, event: Event) -> None:
        """Checks an event, copies its values as they are now, and returns without waiting.

        It is safe from any thread, and from async code.

        Args:
            event: Such as `Metrics({"loss": loss}, step)`.

        Raises:
            EventError: The event can't be logged. Nothing of it was.
        """
        if self._is_off:
            return
        if compiler.is_at_work():
            outside_graph(self.emit, event)
            return
        try:
            if type(event) is Metrics:  # A shortcut: the general way is 50% slower.
                put_metrics(self._producer(), event)
            else:
                emit(self._producer(), event)
        except RuntimeError as error:
            blame_transform(error)
            raise

    def set_step(self, step: int, axis: str = "step") -> None:
        """Sets the step for later events that give none.

        Args:
            step: A whole number from 0 up.
            axis: The counter to set.
        """
        if compiler.is_at_work():
            outside_graph(self.set_step, step, axis)
        elif (producer := self._producer()).state in ("open", "invited"):
            producer.set_step(checked_step(step), axis)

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

        Args:
            name: The metric's name.
            step: By default the current step when the block ends.
            axis: The counter that `step` is on.
            device: Whose clock to use. By default that of the GPU in use, or the host's if there is none.
            rates: Counts by name, such as `{"tokens_per_s": tokens}`. Each is logged divided by the time.
        """
        return Timer(self._producer, name, step, axis, device, rates)

    def timed(self, iterable: Iterable[T], name: str, *, axis: str = "step") -> Timed[T]:
        """Gives an iterable's items, and logs the seconds that the host waited for each.

        Args:
            iterable: Such as a data loader.
            name: The metric's name. Each wait is logged at the step that the loop's body gave.
            axis: The counter to log on.
        """
        return Timed(self._producer, iterable, name, axis)

    def tracker(
        self,
        prefix: str | None = None,
        *,
        reduce: Reduction | Mapping[str, Reduction] = "mean",
        ranks: Literal["all", "local"] = "all",
    ) -> Tracker:
        """Makes a `Tracker`, which averages values over steps and ranks.

        Args:
            prefix: Goes before each name, with a slash.
            reduce: How values are combined, or a mapping by name in which the rest get "mean". "mean" is
                weighted, and "sum", "min" and "max" are not. "last" is the newest value of the lowest rank
                that has one. "rate" is the sum divided by the window's seconds.
            ranks: "local" leaves out the other ranks, as for an evaluation that only the writer runs.
        """
        return Tracker(self._producer, self._connection.futures, prefix, reduce, ranks)

    def watch(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        every: int = 100,
        modules: str | Iterable[str] | None = None,
        recorder: int = 0,
        prefix: str | None = None,
    ) -> ModelWatcher:
        """Logs statistics of each layer without waiting. Call the result's `emit` after each optimizer step.

        Args:
            model: A module, which may be compiled, sharded or wrapped.
            optimizer: One, or a list. With it, parameters are measured as its step sees them. Without it,
                they are measured at `emit`, and there is no `update_ratio`.
            every: The steps that are multiples of this are logged, and a new run's first. If steps rise by
                more than 1, it is every so many calls of `emit`.
            modules: Patterns for the paths of the modules whose outputs are measured, such as `["blocks.?",
                "*.attn"]`. A `*` also matches dots. By default the leaves and the modules with weights of
                their own are logged, and any module can be blamed for a NaN. `[]` leaves only the parameters.
            recorder: Turns on the flight recorder, which takes norms at every step and keeps this many steps,
                up to 10,000. They are logged at the first NaN, or at an alert.
            prefix: Goes before each name. If another watcher has it, it gets a number, as in `model2`.
        """
        return ModelWatcher(self._open("watch"), model, optimizer, every, modules, recorder, prefix)

    @overload
    def latest(self, name: str) -> float | None: ...
    @overload
    def latest(self, name: str, default: T) -> float | T: ...
    def latest(self, name: str, default: Any = None) -> Any:
        """Gives a metric's newest value that has reached the host. It never waits, so it suits a progress
        bar.

        Args:
            name: The metric's full name.
            default: What to give if there is no value yet.
        """
        if (session := self._live) is None:
            return default
        if (value := session.queue.newest(name)) is None:
            value = session.loop.dispatcher.latest(name)
        return default if value is None else value

    # Around the loop.

    def subscribe(
        self, subscriber: Subscriber | Callable[[Any], object], *, only: str | Iterable[str] | None = None
    ) -> None:
        """Adds a subscriber. A new one gets the events from now on; one that the run has had catches up.

        Args:
            subscriber: A `Subscriber`, or a function to call with each event. If the function returns an
                awaitable, that is awaited.
            only: Patterns, such as `val/*`, for the names of the metrics and media that it gets.
        """
        if session := self._open("subscribe"):
            subscription = Subscription.checked(subscriber, self._run_dir, session.subscriptions, only)
            refusal = (
                f"a guest can't have {subscription.name}: the run's own subscribers get its events. It may "
                "have a console or a function, which get only its own"
            )
            if session.role.is_owner or not subscription.catches_up:
                session.subscribe(subscription)
            elif self._connection.is_inherited:  # A child may just be running its parent's set-up code.
                session.queue.warn(refusal)
            else:
                raise SubscriberError(refusal)

    def capture_logging(
        self,
        logger: logging.Logger | str | None = None,
        *,
        level: int | str = logging.INFO,
        other_ranks: int | str = logging.ERROR,
        format: str = DEFAULT_FORMAT,
    ) -> None:
        """Sends the lines of Python's `logging` to the console and to `log.txt`, until the bus closes.

        Args:
            logger: A logger or its name, by default the root.
            level: The lowest level that is shown from the writer.
            other_ranks: The lowest level that is shown from other ranks. Their warnings are in the journal
                anyway.
            format: A %-style format. It may use `asctime`, `levelname`, `message`, `name`, `filename`,
                `pathname`, `module`, `lineno`, `funcName` and `rank`.
        """
        levels = checked_level(level), checked_level(other_ranks)
        check_format(format)
        if session := self._open("capture_logging"):
            python_logging.capture(session, logger, *levels, format, prints=not self._connection.is_inherited)

    def capture_output(self) -> None:
        """Keeps what the script prints, in the journal and in `log.txt`, until the bus closes.

        Secrets are masked, and a progress bar's redraws are folded. Of other ranks than the writer, only the
        last few lines are kept, for `busylog why`.
        """
        if session := self._open("capture_output"):
            printing.capture(session)

    def rewind(self, step: int, axis: str = "step") -> None:
        """Drops a step and all later ones from the run, as when restarting from a checkpoint.

        Args:
            step: The first step to drop.
            axis: The counter that it is on. Other axes, and hparams, are untouched.
        """
        if session := self._owned("rewind"):
            session.rewind(checked_step(step), axis)

    def state_dict(self) -> dict[str, Any]:
        """Marks this point in the run, without waiting, and gives plain data for a checkpoint.

        Call `flush(subscribers=False)` before you save it.
        """
        return session.checkpoint() if (session := self._live) and session.role.is_owner else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Drops everything that was emitted after a checkpoint, and goes back to its steps.

        Args:
            state_dict: What `state_dict` gave. One from another run restores the steps and drops nothing.
        """
        # A disabled bus's is empty, and so is a guest's.
        if state_dict != {} and (session := self._owned("load_state_dict")):
            session.go_back(state_dict)

    def set_status(self, status: Status | None) -> None:
        """Chooses the status that the run gets when it closes, whatever closes it.

        If you catch exceptions yourself, set "failed" before the work and "finished" after it. Ctrl-C or
        SIGTERM turns "failed" into "interrupted".

        Args:
            status: "finished", "failed", "interrupted" or "crashed". None lets the ending decide again.
        """
        if status not in (None, *get_args(Status)):
            raise ValueError(f"a status must be one of {', '.join(get_args(Status))} or None, not {status!r}")
        if session := self._live:
            session.set_status(status)

    def flush(self, timeout: float | None = 60, *, subscribers: bool = True) -> Report:
        """Waits until everything emitted so far is on disk, or handed to its service's SDK.

        Args:
            timeout: The most seconds to wait, or None for no limit.
            subscribers: If False, it waits only for the journal and media. Subscribers can catch up from
                those.
        """
        _refuse_on_bus_thread("flush")
        if (session := self._live) is None or session.state != "open":
            return self.stats()
        return self._checked(session.flush(timeout, to_subscribers=subscribers))

    def close(self, timeout: float | Literal["auto"] | None = "auto") -> Report:
        """Delivers what is left, waits for W&B to confirm it, and ends the run. Closing again does nothing.

        Args:
            timeout: The most seconds to wait, or None for no limit. `busylog sync` can deliver the rest
                later. "auto" waits for as long as a GPU is working off earlier steps, and 20 s more.
        """
        _refuse_on_bus_thread("close")
        return self._checked(self._close("finished", timeout))

    async def aflush(self, timeout: float | None = 60) -> Report:
        """The async form of `flush`.

        Args:
            timeout: The most seconds to wait, or None for no limit.
        """
        _refuse_on_bus_thread("aflush")
        limiter = anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(self.flush, timeout, abandon_on_cancel=True, limiter=limiter)

    async def aclose(self, timeout: float | Literal["auto"] | None = "auto") -> Report:
        """The async form of `close`.

        Args:
            timeout: As for `close`.
        """
        _refuse_on_bus_thread("aclose")
        return self._checked(await self._aclose("finished", timeout))

    def stats(self) -> Report:
        """Reports how the bus and each subscriber are doing. It never waits."""
        return session.report() if (session := self._live) else Report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        report = self._close(endings.status_after(error), "auto")
        if error is None:
            self._checked(report)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        report = await self._aclose(endings.status_after(error), "auto")
        if error is None:
            self._checked(report)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model that holds a bus logs to the same run.

    def __reduce__(self) -> Any:
        invitation = self._connection.invitation
        return _unpickled, (invitation and tuple(invitation), dict(self._producer().steps))

    def _alone(self) -> Ranks:
        return Ranks()

    def _set_up(
        self, run_dir: Path | None, ranks: Ranks, strict: bool, invitation: Invitation | None = None
    ) -> None:
        self._run_dir, self._ranks, self._strict = run_dir, ranks, strict
        self._connection = Connection(self, invitation)
        look_for_torch()
        self._producer, self._is_off = self._connection.producer, invitation is None

    def _connect(self, folder: Path | None, ranks: Ranks, role: Role, terms: Invitation) -> Session:
        session = self._connection.open(folder, ranks, terms.max_bytes, role, terms)
        self._producer, self._is_off = self._connection.producer, False
        _by_session[session.loop.session] = self
        return session

    @property
    def _live(self) -> Session | None:
        return self._connection.session

    def _open(self, action: str) -> Session | None:
        self._producer().is_open()  # A child attaches now.
        if (session := self._live) and session.state != "open":
            raise BusylogError(f"can't {action}: the bus is closed")
        return session

    def _owned(self, action: str) -> Session | None:
        """The session, for a call that only an owner may make. In a child process it is None, so the call
        does nothing.
        """
        if self._live is None or self._connection.is_inherited:
            return None
        if (session := self._open(action)) and not session.role.is_owner:
            raise BusylogError(f"can't {action}: a guest only adds to a run")
        return session

    def _checked(self, report: Report) -> Report:
        if self._strict and not report.ok:
            raise DeliveryError(report)
        return report

    def _close(self, status: Status, timeout: Timeout) -> Report:
        if (session := self._live) is None:
            return Report()
        if self._connection.is_inherited:  # A pool's worker logs again in its next task.
            return session.flush(timeout)
        session.begin_closing(status, timeout)
        return session.finish_closing()

    async def _aclose(self, status: Status, timeout: Timeout) -> Report:
        if (session := self._live) is None:
            return Report()
        if self._connection.is_inherited:
            return await self.aflush(CLOSE_SECONDS if timeout == "auto" else timeout)
        session.begin_closing(status, timeout)
        with anyio.CancelScope(shield=True):
            report = await anyio.to_thread.run_sync(session.finish_closing, limiter=anyio.CapacityLimiter(1))
        endings.remove(session)  # Signal handlers can be put back only from the main thread.
        return report


_DISABLED = Bus(None, enabled=False)


_by_session: WeakValueDictionary[str, Bus] = WeakValueDictionary()
"""Lets a process reuse one bus, however often that bus is unpickled."""
_invited: list[Bus] = []
"""Keeps a child's buses alive, so that they remember their steps between tasks."""


def current() -> Bus:
    """Gives the innermost open bus, or a disabled one if there is none.

    It works from any thread or child process, so library code can log without being given a bus.
    """
    own = [bus for bus in list(endings.sessions.values()) if bus and not bus._connection.is_inherited]
    buses: Iterable[Bus] = reversed(own) if own else map(_invited_by, reversed(invitations.standing()))
    return next((bus for bus in buses if bus._producer().state != "closed"), _DISABLED)


def _unpickled(invitation: tuple[Any, ...] | None, steps: dict[str, int]) -> Bus:
    """Saved checkpoints refer to this function by name, so it must not move."""
    bus = _DISABLED if invitation is None else _invited_by(Invitation(*invitation))
    if bus._producer().state == "invited" or bus._connection.is_inherited:
        bus._producer().steps.update(steps)
    return bus


def _invited_by(invitation: Invitation) -> Bus:
    if (bus := _by_session.get(invitation.session)) is None:
        _invited.append(bus := Bus.__new__(Bus))
        folder = Path(invitation.run_dir) if invitation.run_dir else None
        bus._set_up(folder, Ranks(invitation.rank), invitation.strict, invitation)
    return _by_session.setdefault(invitation.session, bus)


def is_switched_off() -> bool:
    return os.environ.get("BUSYLOG_DISABLED", "").lower() not in ("", "0", "false", "no")


def _refuse_on_bus_thread(action: str) -> None:
    if isinstance(threading.current_thread(), BusThread):
        raise BusylogError(f"a subscriber can't call {action}, which would wait for that very subscriber")
