"""A Transformers callback: `Trainer(..., callbacks=[BusCallback()])`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, count
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from busylog import Bus, HParams, JournalError, Subscriber, read
from busylog._base.nested import leaves
from busylog.integrations._extras import require
from busylog.integrations._runs import FrameworkRun, close_ended_runs, flush_journal, watch_options
from busylog.integrations._values import emit_mixed
from busylog.subscribers import Console, Csv, TensorBoard

require("transformers")

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments  # noqa: E402

_PHASES = ("train", "eval", "test")
_MOST_CURVES_OF_A_LIST = 1000


@dataclass
class _Training:
    run: FrameworkRun
    run_id: str | None = None
    early_logs: list[tuple[TrainerState, Mapping[str, Any], str]] = field(default_factory=list)
    """What was evaluated before the training began."""
    step: int = 0
    names_at_step: set[str] = field(default_factory=set)


_by_model: "WeakKeyDictionary[Any, dict[Path | None, _Training]]" = WeakKeyDictionary()
"""An evaluation belongs to the model's last training, whichever Trainer or callback makes it."""


class BusCallback(TrainerCallback):  # type: ignore[misc]
    """A Transformers callback that logs to a bus. Pass it as `Trainer(..., callbacks=[BusCallback()])`.

    It logs the training arguments, the model's config, and the Trainer's values under `train/`, `eval/` and
    `test/`. The training's totals are the run's results. `evaluate` and `predict` log to the run of that
    model's last training in this process, or else to the folder's run.

    Args:
        run_dir: The run's folder. The default is `_busylog` in the Trainer's output folder, a name that
            `push_to_hub` skips. A training that resumes from a checkpoint continues that checkpoint's run,
            without the later steps. If one starts afresh, the old run is kept as `earlier-1`.
        subscribers: The subscribers to log to. The default is TensorBoard, CSV, and a console that leaves
            printing the Trainer's values to the Trainer.
        watch: True, or a mapping of options for `Bus.watch` such as `{"every": 50}`, logs each layer's
            statistics. The default is False.
        **options: Any other arguments of `Bus`.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        subscribers: Iterable[Subscriber] | None = None,
        *,
        watch: bool | Mapping[str, Any] = False,
        **options: Any,
    ) -> None:
        self._watch_options = watch_options(watch)
        self._run_dir = FrameworkRun(run_dir or None, None, options).base
        self._subscribers, self._options = None if subscribers is None else list(subscribers), options
        self._default_dirs: dict[str | None, Path | None] = {}
        self._training: _Training | None = None
        self._is_evaluating = False

    @property
    def bus(self) -> Bus | None:
        """The `Bus` of the latest training or evaluation, or None before the first has begun."""
        return self._training.run.bus if self._training else None

    def _new_training(self, args: TrainingArguments) -> _Training:
        subscribers = self._subscribers
        if subscribers is None:  # The Trainer prints its own values.
            subscribers = [TensorBoard(), Csv(), Console(hide=[f"{phase}/*" for phase in _PHASES])]
        return _Training(FrameworkRun(self._base(args), subscribers, self._options))

    def _base(self, args: TrainingArguments) -> Path | None:
        if not self._run_dir and args.output_dir not in self._default_dirs:
            default = os.path.join(args.output_dir or ".", "_busylog")  # The Trainer uploads all but "_*".
            _hide_from_uploads(FrameworkRun(Path(default).with_name("busylog"), None, self._options))
            self._default_dirs[args.output_dir] = FrameworkRun(default, None, self._options).base
        return self._run_dir or self._default_dirs[args.output_dir]

    def _trainings_of(self, model: Any) -> dict[Path | None, _Training]:
        return {} if model is None else _by_model.setdefault(model, {})

    def _find(self, args: TrainingArguments, model: Any) -> _Training:
        if self._training is None or model is not None:
            trainings, base = self._trainings_of(model), self._base(args)
            self._training = trainings[base] = trainings.get(base) or self._new_training(args)
        if self._training.run_id and not self._training.run.is_open:  # A later training may have replaced it.
            self._training.run.find(self._training.run_id, among_earlier=True)
        return self._training

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        last, model = self._training, kwargs.get("model")
        if last and last.run.is_training:  # An exception ended the last training.
            last.run.is_training, last.run.has_ended = False, True
        training = self._find(args, model)
        if training.run.is_training:
            training.run.close()
        # A run that holds at most an evaluation from before the training is kept. Any other is replaced.
        if training.run.is_training or training.run.has_ended:
            self._training = self._trainings_of(model)[self._base(args)] = training = self._new_training(args)
        run = training.run
        close_ended_runs()
        if state.global_step:
            self._resume(run, state)
        else:
            run.begin()
            run.bus.rewind(0)
            training.names_at_step.clear()
            for each in training.early_logs:
                _log(training, *each)
        training.early_logs.clear()
        run.bus.emit(HParams(args.to_dict()))  # `to_dict` masks tokens.
        if config := getattr(getattr(model, "config", None), "to_dict", None):
            run.bus.emit(HParams(config(), name="model"))
        if state.trial_params:
            run.bus.emit(HParams(state.trial_params, name="trial"))
        run.watch(model, kwargs.get("optimizer"), self._watch_options)
        if run.watcher:  # A step that the Trainer doesn't log would be a row of its own.
            run.watcher._schedule.logs_the_first = args.logging_first_step and not state.global_step
        training.step, self._is_evaluating = state.global_step, False

    def _resume(self, run: FrameworkRun, state: TrainerState) -> None:
        saved = state.stateful_callbacks.get(
            "busylog", {}
        )  # Version 0.2.0 saved only the id, and 0.1.0 nothing.
        is_exact = saved.get("global_step") == state.global_step
        is_found = "if_exists" in self._options or run.find(saved.get("run_id"), among_earlier=not is_exact)
        run.begin()
        if is_exact:
            run.bus.load_state_dict(saved)
        elif is_found or not saved:  # The Trainer logs a step before it saves it.
            run.bus.rewind(state.global_step + 1)

    def _prepare_to_save(self, args: TrainingArguments, state: TrainerState, model: Any) -> None:
        training = self._find(args, model)
        if training.run.is_training:  # This goes into each checkpoint.
            mark = training.run.bus.state_dict()
            state.stateful_callbacks["busylog"] = mark and mark | {"global_step": state.global_step}
        flush_journal(training.run.bus)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        training = self._find(args, kwargs.get("model"))
        training.step, training.names_at_step = state.global_step + 1, set()
        training.run.bus.set_step(training.step)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_evaluating = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        training = self._find(args, kwargs.get("model"))
        _log(training, state, kwargs.get("logs") or {}, "eval" if self._is_evaluating else "train")
        self._flush_before_saving(args, state, control, **kwargs)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if watcher := self._find(args, kwargs.get("model")).run.watcher:
            watcher.emit(state.global_step)
        self._flush_before_saving(args, state, control, **kwargs)

    def _flush_before_saving(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The Trainer calls nothing just before it saves, so flush at each call that may be the last."""
        if control.should_save:
            self._prepare_to_save(args, state, kwargs.get("model"))

    on_epoch_end = _flush_before_saving

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_evaluating = False
        self._prepare_to_save(args, state, kwargs.get("model"))  # A new best score leads to a save.

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _log(self._find(args, kwargs.get("model")), state, kwargs.get("metrics") or {}, "test")
        self.on_evaluate(args, state, control, **kwargs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The bus stays open for a later evaluation, until another training begins or the script ends.
        (run := self._find(args, kwargs.get("model")).run).end("finished")
        run.bus.flush()
        self._find(args, kwargs.get("model")).run_id = run.bus.state_dict().get("run_id")


def _hide_from_uploads(old: FrameworkRun) -> None:
    """Moves the runs of earlier releases to where a resume looks. Every rank tries, and one succeeds."""
    for folder in old.numbered_folders():
        with suppress(OSError, JournalError):
            if read(old.own_part(folder, 0)).status != "running":
                names = chain([f"_{folder.name}"], (f"_busylog-{number}" for number in count(2)))
                folder.rename(next(each for each in map(folder.with_name, names) if not each.exists()))


def _log(training: _Training, state: TrainerState, logs: Mapping[str, Any], default_phase: str) -> None:
    if not (training.run.is_training or training.run.has_ended):
        training.early_logs.append((copy(state), dict(logs), default_phase))
    prefixed = (each for each in _PHASES[1:] for name in logs if name.startswith(f"{each}_"))
    phase = next(prefixed, default_phase)
    named = {f"{phase}/{name.removeprefix(f'{phase}_')}": _charted(value) for name, value in logs.items()}
    values, bus = dict(leaves(named)), training.run.bus
    is_summary = phase == "train" and {"train_loss", "train_runtime"} <= logs.keys()
    # A second value at one step would hide the first, as when the best model is evaluated after training.
    repeats = set() if training.run.is_training else training.names_at_step
    numbers = {name: value for name, value in values.items() if not isinstance(value, str)}
    if results := {name: value for name, value in numbers.items() if is_summary or name in repeats}:
        bus.emit(HParams({}, metrics=results))
        values = {name: value for name, value in values.items() if name not in results}
    training.names_at_step.update(values)
    emit_mixed(bus, values, state.global_step or training.step)


def _charted(value: Any) -> Any:
    """Converts any value from `compute_metrics`, so that each number becomes a curve and the rest text."""
    if isinstance(value, Mapping):
        return {key: _charted(item) for key, item in value.items()}
    is_list = isinstance(value, list | tuple)
    size = len(value) if is_list else prod(getattr(value, "shape", ()))
    if is_list or size != 1:
        is_flat = getattr(value, "ndim", 1) == 1 and not any(isinstance(item, str | list) for item in value)
        return _charted(dict(enumerate(value))) if is_flat and size <= _MOST_CURVES_OF_A_LIST else str(value)
    is_real = hasattr(value, "__float__") and not isinstance(value, str | complex)
    is_real &= getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"  # An array may hold non-numbers.
    return value if is_real or value is None else str(value)
