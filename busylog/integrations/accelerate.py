"""An Accelerate tracker: `Accelerator(log_with=BusTracker("runs/a"))`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from busylog import Bus, HParams, Image, Metrics, Subscriber, Text
from busylog.integrations._extras import require
from busylog.integrations._saving import flush_journal

require("accelerate")

from accelerate.tracking import GeneralTracker  # noqa: E402


class BusTracker(GeneralTracker):  # type: ignore[misc]
    """Takes `Bus`'s arguments. With `register_for_checkpointing`, `load_state` rewinds the run."""

    name = "busylog"
    requires_logging_directory = False
    main_process_only = False  # The bus knows its rank.

    def __init__(
        self, run_dir: str | os.PathLike[str], subscribers: Iterable[Subscriber] | None = None, **options: Any
    ) -> None:
        super().__init__(_blank=True)
        self._run_dir, self._subscribers, self._options = run_dir, subscribers, options
        self._bus: Bus | None = None
        self._next_step = 0

    @property
    def tracker(self) -> Bus:
        if self._bus is None:
            self._bus = Bus(self._run_dir, self._subscribers, **self._options)
        return self._bus

    def start(self) -> None:
        _ = self.tracker

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        self.tracker.emit(HParams(values))

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """With no step, each call takes the next. The options are those of `Metrics`."""
        step = self._next_step if step is None else step
        self._next_step = step + 1
        texts = {name: value for name, value in values.items() if isinstance(value, str)}
        self.tracker.emit(
            Metrics({name: value for name, value in values.items() if name not in texts}, step, **options)
        )
        for name, text in texts.items():
            self.tracker.emit(Text(name, text))

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        for name, images in values.items():
            self.tracker.emit(Image(name, images, step, **options))

    def state_dict(self) -> dict[str, Any]:
        state = {"bus": self.tracker.state_dict(), "next_step": self._next_step}
        flush_journal(self.tracker)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tracker.load_state_dict(state["bus"])
        self._next_step = state["next_step"]

    def finish(self) -> None:
        if self._bus is not None:
            self._bus.close()
            self._bus = None
