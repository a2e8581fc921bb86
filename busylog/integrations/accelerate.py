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
    """An Accelerate tracker that logs to a bus. Pass it as `Accelerator(log_with=BusTracker("runs/a"))`.

    Give `accelerator.log` tensors as they are. After `accelerator.register_for_checkpointing(tracker)`,
    `save_state` flushes the journal, and `load_state` goes back to that point of that checkpoint's run.
    If you catch exceptions, call `end_training` in a `finally` block, so that the run gets the right status.

    Args:
        run_dir: The run's folder. Unless `if_exists` is given, a training that resumes continues its run, and
            a training that starts afresh in a used folder gets a new one beside it, such as `runs/a-2`.
        subscribers: The subscribers to log to. The default is TensorBoard, CSV and the console.
        **options: Any other arguments of `Bus`, such as `if_exists` or `strict`.
    """

    name = "busylog"
    requires_logging_directory = False
    main_process_only = False  # The bus itself decides which rank writes.

    def __init__(
        self, run_dir: str | os.PathLike[str], subscribers: Iterable[Subscriber] | None = None, **options: Any
    ) -> None:
        super().__init__(_blank=True)
        self._run = FrameworkRun(run_dir, subscribers, options)
        self._if_exists = options.get("if_exists")
        self._has_started, self._next_step = False, 0
        self._started_itself = False
        """Whether the tracker was used before `init_trackers`, which must then not start a new training."""
        self._config: Mapping[str, Any] | None = None
        self._earlier: RunReader | None = None
        """The earlier run that is open while it is unknown whether this training continues it."""

    @property
    def tracker(self) -> Bus:
        """The bus, which `accelerator.get_tracker("busylog", unwrap=True)` also returns.

        If the folder's last run has finished, asking for the bus before `load_state` starts a new run.
        """
        bus = self._bus
        if self._earlier_has_finished:  # Decide now, as the tracker won't see what the caller emits.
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
        # Accelerate calls this before `load_state`, so a resume can't yet be told from a fresh start.
        started_itself, self._started_itself = self._started_itself, False
        if started_itself and not self._run.has_ended:
            return
        run, self._config, self._earlier, self._next_step = self._run, None, None, 0
        close_ended_runs()
        run.set_status(None)
        run.has_ended = False
        if self._if_exists is None and (folders := run.earlier_folders()):
            earlier = read(run.own_part(folders[-1], 0))
            # With several ranks, leave a finished run now: only one rank sees `log`, so it can't decide.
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
        """Logs values without waiting for a device. `accelerator.log` calls this.

        Args:
            values: Names mapped to numbers, tensors of one element, or strings, which are logged as `Text`.
            step: The step. The default is one more than the last call's step, starting from 0.
            **options: Options of `Metrics`, such as `axis` or `prefix`.
        """
        bus, step = self._bus, self._next_step if step is None else step
        if self._earlier is not None:
            if _is_alone() and _starts_over(self._earlier, values, step, self._earlier_has_finished):
                self._run.use_another()
            self._settle()
        emit_mixed(bus, values, step, **options)
        self._next_step = step + 1

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """Logs images without waiting for a device.

        Args:
            values: Names mapped to an image or a batch of images, in any form that `Image` takes.
            step: The step. The default is the step that the next `log` call would take.
            **options: Options of `Image`, such as `caption`.
        """
        self.log({}, step)
        self._next_step -= step is None
        for name, images in values.items():
            self._bus.emit(Image(name, images, step, **options))

    def state_dict(self) -> dict[str, Any]:
        """Flushes the journal, and returns the run's present point for a checkpoint.

        `accelerator.save_state` calls this, once the tracker is registered for checkpointing.
        """
        bus = self._bus
        if self._earlier is not None and _is_alone():  # A resume would have loaded before it saved.
            self._start_afresh()
        state = {"bus": bus.state_dict(), "next_step": self._next_step}
        flush_journal(bus)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes back to a checkpoint's point in that checkpoint's run, and drops what was logged after it.

        `accelerator.load_state` calls this, once the tracker is registered for checkpointing.

        Args:
            state: What `state_dict` returned.
        """
        run, bus = self._run, self._bus
        if self._if_exists is None and (folder := run.folder_of(state["bus"].get("run_id"))):
            run.use(folder)
        elif self._earlier is not None:  # The checkpoint is from some other run.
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
        """Makes the chosen run this training's own, and logs the config that was held back."""
        self._earlier = None
        self._run.open()
        self._run.set_status(None)
        if self._config is not None:
            self._run.bus.emit(HParams(self._config))


def _is_alone() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1


def _starts_over(run: RunReader, values: Mapping[str, Any], step: int, has_finished: bool) -> bool:
    """Whether `step` is at or before the run's first for these names, or its last if the run finished."""

    def steps(names: set[str]) -> Iterator[int]:
        metrics = (event for event in run.events() if isinstance(event, Metrics))
        return (event.step or 0 for event in metrics if not names or not names.isdisjoint(event.values))

    names = {name for name, _ in leaves(values)}
    if next(steps(names), None) is None:  # The run has none of these names, so go by all of its metrics.
        names = set()
    return any(step <= earlier for earlier in islice(steps(names), None if has_finished else 1))
