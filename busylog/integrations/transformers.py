"""A Transformers callback: `Trainer(..., callbacks=[BusCallback()])`."""

import os
from collections.abc import Iterable
from typing import Any

from busylog import Bus, HParams, Metrics, Subscriber, Text
from busylog.integrations._extras import require
from busylog.integrations._saving import flush_journal

require("transformers")

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments  # noqa: E402


class BusCallback(TrainerCallback):  # type: ignore[misc]
    """Takes `Bus`'s arguments. The folder is `busylog` in the output folder by default.

    When training resumes from a checkpoint, the steps after it are dropped from the run.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        subscribers: Iterable[Subscriber] | None = None,
        **options: Any,
    ) -> None:
        self._run_dir, self._subscribers, self._options = run_dir, subscribers, options
        self.bus: Bus | None = None

    def _open(self, args: TrainingArguments) -> Bus:
        if self.bus is None:
            self.bus = Bus(
                self._run_dir or os.path.join(args.output_dir or ".", "busylog"),
                self._subscribers,
                **self._options,
            )
        return self.bus

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        bus = self._open(args)
        if state.global_step:  # The Trainer logs a step before it saves it.
            bus.rewind(state.global_step + 1)
        bus.emit(HParams(args.to_dict()))  # It masks tokens.
        if config := getattr(getattr(kwargs.get("model"), "config", None), "to_dict", None):
            bus.emit(HParams(config(), name="model"))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._open(args).set_step(state.global_step + 1)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        bus, logs = self._open(args), kwargs.get("logs") or {}
        phase = next(
            (phase for phase in ("eval", "test") for name in logs if name.startswith(f"{phase}_")), "train"
        )
        named = {f"{phase}/{name.removeprefix(f'{phase}_')}": value for name, value in logs.items()}
        numbers = {name: value for name, value in named.items() if isinstance(value, int | float)}
        if "train_runtime" in logs:
            bus.emit(HParams({}, metrics=numbers))
            return
        bus.emit(Metrics(numbers, state.global_step))
        for name in named.keys() - numbers.keys():
            bus.emit(Text(name, str(named[name])))
        self.on_step_end(args, state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The Trainer calls nothing just before it saves, so flush at each call that may be the last."""
        if control.should_save:
            flush_journal(self._open(args))

    on_epoch_end = on_step_end

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        flush_journal(self._open(args))  # A best score is saved next.

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The bus stays open for a later evaluation, until it is closed or the script ends."""
        self._open(args).flush()
