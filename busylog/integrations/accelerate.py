"""An Accelerate tracker: `Accelerator(log_with=BusTracker("runs/a"))`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from busylog import Bus, HParams, Image, Subscriber
from busylog.integrations._extras import require
from busylog.integrations._runs import FrameworkRun, close_ended_runs, flush_journal, status_of_present_error
from busylog.integrations._values import emit_mixed

require("accelerate")

from accelerate.tracking import GeneralTracker  # noqa: E402


class BusTracker(GeneralTracker):  # type: ignore[misc]
    """An Accelerate tracker that logs to a bus. Pass it as `Accelerator(log_with=BusTracker("runs/a"))`.

    Give `accelerator.log` tensors as they are. After `accelerator.register_for_checkpointing(tracker)`,
    `save_state` flushes the journal, and `load_state` goes back to that point of that checkpoint's run.
    If you catch exceptions, call `end_training` in a `finally` block, so that the run gets the right status.

    Args:
        run_dir: The run's folder. If a training starts afresh there, the old run is kept as `earlier-1`.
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
        self._held_config: Mapping[str, Any] | None = None

    @property
    def tracker(self) -> Bus:
        """The bus, which `accelerator.get_tracker("busylog", unwrap=True)` also returns."""
        bus = self._open()
        if self._held_config is not None:
            bus.emit(HParams(self._held_config))
            self._held_config = None
        return bus

    def _open(self) -> Bus:
        if not self._has_started:
            self.start()
            self._started_itself = True
        return self._run.bus

    def start(self) -> None:
        started_itself, self._started_itself = self._started_itself, False
        if started_itself and not self._run.has_ended:
            return
        run, self._held_config, self._next_step = self._run, None, 0
        run.close()  # Each training is an attempt of its own.
        close_ended_runs()
        if run.has_ended:
            run.start_over()
        run.open()
        self._has_started = True

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        bus = self._open()
        if self._if_exists is None and len(self._run.numbered_folders()) > 1:
            self._held_config = values  # `load_state` may yet move to one of those folders.
        else:
            bus.emit(HParams(values))

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """Logs values without waiting for a device. `accelerator.log` calls this.

        Args:
            values: Names mapped to numbers, tensors of one element, or strings, which are logged as `Text`.
            step: The step. The default is one more than the last call's step, starting from 0.
            **options: Options of `Metrics`, such as `axis` or `prefix`.
        """
        bus, step = self.tracker, self._next_step if step is None else step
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
            self.tracker.emit(Image(name, images, step, **options))

    def state_dict(self) -> dict[str, Any]:
        """Flushes the journal, and returns the run's present point for a checkpoint.

        `accelerator.save_state` calls this, once the tracker is registered for checkpointing.
        """
        bus = self.tracker
        state = {"bus": bus.state_dict(), "next_step": self._next_step}
        flush_journal(bus)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes back to a checkpoint's point in that checkpoint's run, and drops what was logged after it.

        `accelerator.load_state` calls this, once the tracker is registered for checkpointing.

        Args:
            state: What `state_dict` returned.
        """
        self._open()
        if self._if_exists is None:
            self._run.find(state["bus"].get("run_id"))
        self._run.bus.load_state_dict(state["bus"])
        self._next_step = state["next_step"]

    def finish(self) -> None:
        if self._has_started:
            if self._held_config is not None:
                self._run.bus.emit(HParams(self._held_config))
            self._run.end(status_of_present_error())
            self._run.close()
