"""An Accelerate tracker: `Accelerator(log_with=BusTracker("runs/a"))`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from busylog import Bus, HParams, Image, Metrics, RunLockedError, RunReader, Subscriber, read
from busylog.integrations._extras import require
from busylog.integrations._runs import FrameworkRun, close_ended_runs, flush_journal, status_of_present_error
from busylog.integrations._values import emit_mixed, leaves

require("accelerate")

from accelerate.tracking import GeneralTracker  # noqa: E402


class BusTracker(GeneralTracker):  # type: ignore[misc]
    """Takes `Bus`'s arguments. With `register_for_checkpointing`, `load_state` rewinds the run.

    Unless `if_exists` is given, a training that starts afresh in a used folder gets a new one beside it.
    """

    name = "busylog"
    requires_logging_directory = False
    main_process_only = False  # The bus knows its rank.

    def __init__(
        self, run_dir: str | os.PathLike[str], subscribers: Iterable[Subscriber] | None = None, **options: Any
    ) -> None:
        super().__init__(_blank=True)
        self._run = FrameworkRun(run_dir, subscribers, options)
        self._if_exists = options.get("if_exists")
        self._has_started, self._next_step = False, 0
        self._started_itself = False
        """It was used before `init_trackers`, which then must not start another training."""
        self._config: Mapping[str, Any] | None = None
        self._earlier: RunReader | None = None
        """The run that is open, until it is known whether this training continues it."""

    @property
    def tracker(self) -> Bus:
        bus = self._bus
        if self._earlier_has_finished:  # What the caller logs would pass this class by.
            self._start_afresh()
        return bus

    @property
    def _bus(self) -> Bus:
        if not self._has_started:
            self.start()
            self._started_itself = True
        return self._run.bus

    @property
    def _earlier_has_finished(self) -> bool:
        return self._earlier is not None and self._run.status == "finished"

    def start(self) -> None:
        """Accelerate calls this before `load_state`, so a resume looks like a fresh start for now."""
        started_itself, self._started_itself = self._started_itself, False
        if started_itself and not self._run.has_ended:
            return
        run, self._config, self._earlier, self._next_step = self._run, None, None, 0
        close_ended_runs()
        run.set_status(None)
        run.has_ended = False
        if self._if_exists is None and (folders := run.earlier_folders()):
            earlier = read(run.own_part(folders[-1], 0))
            # Only one rank sees what is logged, and the others couldn't follow it to another run then.
            if (status := earlier.status) != "finished" or _is_alone():
                with suppress(RunLockedError):
                    run.use(folders[-1])
                    run.open()
                    run.set_status(None if status == "running" else status)
                    self._earlier = earlier
        if self._earlier is None and self._if_exists in (None, "new"):
            run.use_another()
        run.open()
        self._has_started = True

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        bus, self._config = self._bus, values
        if self._earlier is None:
            bus.emit(HParams(values))

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """With no step, each call takes the next. The options are those of `Metrics`."""
        bus, step = self._bus, self._next_step if step is None else step
        if self._earlier is not None:
            if _is_alone() and _starts_over(self._earlier, values, step, self._earlier_has_finished):
                self._run.use_another()
            self._settle()
        emit_mixed(bus, values, step, **options)
        self._next_step = step + 1

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        self.log({}, step)
        self._next_step -= step is None
        for name, images in values.items():
            self._bus.emit(Image(name, images, step, **options))

    def state_dict(self) -> dict[str, Any]:
        bus = self._bus
        if self._earlier is not None and _is_alone():  # A resume would have loaded before it saved.
            self._start_afresh()
        state = {"bus": bus.state_dict(), "next_step": self._next_step}
        flush_journal(bus)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        run, bus = self._run, self._bus
        if self._if_exists is None and (folder := run.folder_of(state["bus"].get("run_id"))):
            run.use(folder)
        elif self._earlier is not None:  # It is a checkpoint of some other run.
            run.use_another()
        run.open()
        bus.load_state_dict(state["bus"])
        self._next_step = state["next_step"]
        self._settle()

    def finish(self) -> None:
        if self._earlier_has_finished:
            self._start_afresh()
        elif self._earlier is not None:
            self._settle()
        if self._has_started:
            self._run.end(status_of_present_error() or "finished")
            self._run.close()

    def _start_afresh(self) -> None:
        self._run.use_another()
        self._settle()

    def _settle(self) -> None:
        """The run that is to be used is this training's from here on."""
        self._earlier = None
        self._run.open()
        self._run.set_status(None)
        if self._config is not None:
            self._run.bus.emit(HParams(self._config))


def _is_alone() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1


def _starts_over(run: RunReader, values: Mapping[str, Any], step: int, has_finished: bool) -> bool:
    """Whether the step is no later than the run's first for these names, or its last if it has finished."""

    def steps(names: set[str]) -> Iterator[int]:
        metrics = (event for event in run.events() if isinstance(event, Metrics))
        return (event.step or 0 for event in metrics if not names or not names.isdisjoint(event.values))

    names = {name for name, _ in leaves(values)}
    if next(steps(names), None) is None:  # They are all new, so go by the others.
        names = set()
    return any(step <= earlier for earlier in islice(steps(names), None if has_finished else 1))
