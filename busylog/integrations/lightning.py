"""A logger for Lightning, Fabric and `pytorch_lightning`: `Trainer(logger=BusLogger("runs/a"))`."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, wraps
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.context import get_spawning_popen
from secrets import token_hex
from typing import Any
from weakref import WeakSet

import torch

from busylog import Bus, DeliveryError, HParams, Metrics, Status, Subscriber, read
from busylog.integrations._extras import require
from busylog.integrations._lightning_marks import Marks
from busylog.integrations._runs import (
    FrameworkRun,
    close_ended_runs,
    is_a_rank,
    status_of_present_error,
    watch_options,
)
from busylog.integrations._values import emit_mixed

_PACKAGES = ("lightning", "pytorch_lightning")
_package = next(filter(sys.modules.get, _PACKAGES), None) or next(filter(find_spec, _PACKAGES), "lightning")
require(_package)
_lightning: Any = import_module("lightning.pytorch" if _package == "lightning" else _package)
_loggers: "WeakSet[BusLogger]" = WeakSet()


class _Experiment(Bus):
    """A bus that also takes `SummaryWriter`'s `add_*` calls, as Lightning code makes them."""

    step: int | None = None
    """The Trainer's step, to which the bus goes back after each `add_*` call."""

    @cached_property
    def _writer(self) -> Any:
        from busylog.integrations.summary_writer import _OnBus

        return _OnBus(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("add_") and name not in ("log_dir", "get_logdir", "file_writer"):
            raise AttributeError(f"a Bus has no {name!r}")
        found = getattr(self._writer, name)
        return self._without_moving(found) if name.startswith("add_") else found

    def _without_moving(self, method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> None:
            if self.enabled and self._ranks.writes:  # Some `add_*` methods write files of their own.
                method(*arguments, **options)
                if self.step is not None:
                    self.set_step(self.step)

        return call

    @property
    def missed_the_launch(self) -> bool:
        """Whether the bus opened before Lightning launched the other ranks, and so thinks it is alone."""
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return self.enabled and self._ranks.world == 1 < world


class BusLogger(_lightning.loggers.Logger):  # type: ignore[misc]
    """A Lightning logger that logs to a bus. Pass it as `Trainer(logger=BusLogger("runs/a"))`.

    It works wherever `TensorBoardLogger` does, including Fabric and the `pytorch_lightning` package.
    `fit(ckpt_path=...)` drops what was logged after that checkpoint. Lightning calls `.item()` on everything
    that `self.log` is given, so use `self.logger.log(...)` to log without waiting for the device.

    Args:
        run_dir: The run's folder, which is also `log_dir`. Checkpoints go to `checkpoints` inside it. There
            is no `version_0`: a `fit` that starts afresh there keeps the old run as `earlier-1`.
        subscribers: The subscribers to log to. The default is TensorBoard, CSV and the console.
        log_graph: If True, the model's graph is sent to TensorBoard. The model needs an
            `example_input_array`. The default is False.
        watch: True, or a mapping of options for `Bus.watch` such as `{"every": 50}`, logs each layer's
            statistics during a Trainer's `fit`. The default is False.
        **options: Any other arguments of `Bus`, such as `if_exists` or `strict`.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        subscribers: Iterable[Subscriber] | None = None,
        *,
        log_graph: bool = False,
        watch: bool | Mapping[str, Any] = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._run = FrameworkRun(os.fspath(run_dir), subscribers, options, _Experiment)
        self._finds_its_rank = options.get("rank") is None and options.get("ranks") != "local"
        self._logs_graph, self._writer_rank = log_graph, options.get("writer", 0)
        self._marks, self._watch_options = Marks(self._run), watch_options(watch)
        self._is_evaluating = self._follows_a_fit = False
        self._last_epoch: tuple[int | None, float | None] | None = None
        self._steps_logged: set[int | None] = set()
        """The first two since a training ended. In Fabric, nothing else shows that one is under way."""
        _loggers.add(self)

    @property
    def experiment(self) -> Bus:
        """The logger's `Bus`, which also takes the `add_*` calls of a `SummaryWriter`.

        The bus opens at first use, and stays open until `close`, another training or the end of the script.
        Its `add_scalars` logs the curves `main/tag` in this run.
        """
        bus: Bus = self._bus
        return bus

    @property
    def _bus(self) -> Any:
        run: Any = self._run
        if run.is_open and not (self._finds_its_rank and run.bus.missed_the_launch):
            return run.bus
        run.close()
        told = getattr(_lightning.utilities.rank_zero_only, "rank", 0)
        would_write_too = self._finds_its_rank and told and not Bus(None, enabled=False).rank
        return run.open(enabled=False) if would_write_too else run.bus

    def _begin(self, trainer: Any) -> None:
        run, self._is_evaluating = self._run, trainer.state.fn != "fit"
        if self._is_evaluating:  # It only adds to the run, and leaves the status of a `fit` alone.
            self._follows_a_fit = self._follows_a_fit and run.is_open
            run.is_training = True
            return
        # A second `fit` that starts again is an attempt of its own.
        if self._follows_a_fit and run.has_ended and not trainer.global_step:
            run.close()
        run.begin()
        self._follows_a_fit = True
        close_ended_runs()

    @property
    def log_dir(self) -> str:
        return str(self._run.folder)

    @property
    def save_dir(self) -> str:
        return self.log_dir

    @property
    def root_dir(self) -> str:
        return self.log_dir

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log(self, values: Mapping[str, Any], **options: Any) -> None:
        """Logs values at the Trainer's present step, without waiting for a device.

        Every call is logged. Callbacks don't see these values, so keep `self.log` for any that they monitor.

        Args:
            values: Names mapped to numbers, or to tensors of one element on any device.
            **options: Options of `Metrics`, such as `step`, `prefix` or `reduce`.
        """
        self._bus.emit(Metrics(values, **options))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values, step = dict(metrics), None if step is None else int(step)
        if isinstance(epoch := values.get("epoch"), int | float):
            # Lightning adds `epoch` to every call, but a test on its own must not look like training.
            if self._last_epoch == (step, epoch) or (
                self._is_evaluating and not (step and self._follows_a_fit)
            ):
                del values["epoch"]
            else:
                self._last_epoch = (step, epoch)
        if len(self._steps_logged) < 2:
            self._steps_logged.add(step)
        emit_mixed(self._bus, values, step)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Logs hyperparameters, with the same arguments as `TensorBoardLogger.log_hyperparams`.

        Args:
            params: The hyperparameters.
            *args: `metrics` and then `step`, if they are given by position.
            **kwargs: `metrics` are logged as points at `step`. Outside `fit`, they are also the run's
                results. Once a training has ended, they are logged as points only if `step` is given.
        """
        given = dict(zip(("metrics", "step"), args, strict=False)) | kwargs
        if not isinstance(metrics := given.get("metrics"), Mapping | None):
            metrics = {"hp_metric": metrics}
        if metrics and (given.get("step") is not None or not self._run.has_ended):
            self.log_metrics(metrics, given.get("step"))
        self._bus.emit(HParams(params or {}, metrics=None if self._run.is_training else metrics))

    def log_graph(self, model: torch.nn.Module, input_array: Any = None) -> None:
        inputs = getattr(model, "example_input_array", None) if input_array is None else input_array
        if not self._logs_graph:
            return
        if not isinstance(inputs, torch.Tensor | tuple):
            _lightning.utilities.rank_zero_warn(
                "busylog: to log a graph, set the model's example_input_array to a tensor or a tuple of them"
            )
            return
        place = next((parameter.device for parameter in model.parameters()), "cpu")
        with _lightning.core.module._jit_is_scripting():  # Otherwise tracing asks for `model.trainer`.
            self._bus.add_graph(model, _lightning.utilities.move_data_to_device(inputs, place))

    def finalize(self, status: str) -> None:
        # The bus stays open for a later `test` or `fit`, until `close`, another training or the exit.
        ending: Status | None = "finished" if status == "success" else None
        if status == "failed":
            is_stopped = type(sys.exception()).__name__ == "SIGTERMException"
            ending = "interrupted" if is_stopped else status_of_present_error() or "failed"
        if ending:
            self._run.end(self._status_after_evaluating(ending) if self._is_evaluating else ending)
            self._steps_logged.clear()
        if self._run.is_open:
            # After a failure, a strict bus's error would hide the training's own error.
            with suppress(*[DeliveryError] * (status == "failed")):
                self._run.bus.flush()

    def close(self) -> None:
        """Delivers what is left and closes the bus. If the logger is used again, the run is reopened."""
        self._run.close()

    def _status_after_evaluating(self, ending: Status) -> Status | None:
        """The run keeps the status that it has, unless the evaluation is all that it holds."""
        if self._follows_a_fit or not self._run.writes or (folder := self._run.bus.run_dir) is None:
            return self._run.status
        return ending if len(read(folder).attempts) <= 1 else None

    def _hand_over_if_idle(self) -> None:
        """`ddp_spawn` and `ddp_fork` give no warning, and the writer that they start has to own the run."""
        if not (self._run.is_training or len(self._steps_logged) > 1 or is_a_rank()):
            self._run.hand_over()

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            self._hand_over_if_idle()
        return self.__dict__


class _LoggerFinder(_lightning.Callback):  # type: ignore[misc]
    """Every Trainer gets one, through the entry point, as it tells its loggers nothing about itself."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self is not next(each for each in trainer.callbacks if isinstance(each, _LoggerFinder)):
            return  # The script has given one list of callbacks to several Trainers.
        loggers = [each for each in trainer.loggers if isinstance(each, BusLogger)]
        others = [each for each in trainer.callbacks if not isinstance(each, _Hooks)]
        trainer.callbacks = [*(_Hooks(logger, trainer) for logger in loggers), *others]


class _Hooks(_lightning.Callback):  # type: ignore[misc]
    def __init__(self, logger: BusLogger, trainer: Any) -> None:
        self.bus_logger, self._marks, run = logger, logger._marks, logger._run
        self._global_step = 0
        logger._begin(trainer)
        source = logger._writer_rank if logger._writer_rank in range(trainer.world_size) else 0
        folder, attempt = trainer.strategy.broadcast((run.folder, token_hex(6)), source)
        run.learn_folder(folder)
        alike = [each for each in trainer.loggers if type(each) is type(logger)]
        self._marks.begin(attempt, alike.index(logger))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._marks.note_saving(checkpoint, *_values_due(trainer))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._marks.go_back_to(checkpoint, str(trainer.ckpt_path))

    def on_train_epoch_start(self, trainer: Any, *arguments: Any) -> None:
        self._marks.note_going_on()
        bus = self.bus_logger._bus
        bus.step = _step_of(trainer)
        bus.set_step(bus.step)

    on_train_batch_start = on_train_epoch_start

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.bus_logger._run.watch(pl_module, trainer.optimizers, self.bus_logger._watch_options)
        if watcher := self.bus_logger._run.watcher:
            watcher._schedule.offset = 1
        self._global_step = trainer.global_step
        if not (trainer.global_step or trainer.ckpt_path):
            self.bus_logger._run.note_fresh_start()

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        if (watcher := self.bus_logger._run.watcher) and trainer.global_step != self._global_step:
            watcher.emit(_step_of(trainer))
            self._global_step = trainer.global_step


def _step_of(trainer: Any) -> int:
    """Returns the step that Lightning logs at. With several optimizers, `global_step` runs ahead of it."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def _values_due(trainer: Any) -> tuple[dict[str, float], int]:
    """Returns the values that Lightning will log only after it has saved a checkpoint, and their step."""
    connector = trainer._logger_connector
    is_in_epoch = connector._first_loop_iter is not None
    if not trainer.training or trainer._results is None or (is_in_epoch and not connector.should_update_logs):
        return {}, 0
    values = {name: float(value) for name, value in trainer._results.metrics(is_in_epoch)["log"].items()}
    if "step" in values:
        return values, int(values.pop("step"))
    return values and {"epoch": trainer.current_epoch, **values}, _step_of(trainer) - (not is_in_epoch)


def _before_fork() -> None:
    for logger in list(_loggers):
        logger._hand_over_if_idle()


os.register_at_fork(before=_before_fork)
