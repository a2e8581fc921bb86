"""A Lightning logger: `Trainer(logger=BusLogger("runs/a"))`."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from busylog import Bus, HParams, Metrics, Subscriber, read
from busylog.integrations._extras import require
from busylog.integrations._saving import flush_journal

require("lightning")

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402
from lightning.pytorch.loggers import Logger  # noqa: E402

_KEY = "busylog"


class BusLogger(Logger):  # type: ignore[misc]
    """Takes `Bus`'s arguments. It keeps its place in checkpoints, and rewinds the run when one is resumed.

    Lightning calls `.item()` on all that `self.log` is given. `self.logger.log(...)` goes round that.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], subscribers: Iterable[Subscriber] | None = None, **options: Any
    ) -> None:
        super().__init__()
        self._run_dir, self._options = os.fspath(run_dir), options
        self._subscribers = None if subscribers is None else list(subscribers)
        self._bus: Bus | None = None
        self._last_epoch: tuple[int | None, float | None] | None = None

    @property
    def experiment(self) -> Bus:
        """Built at first use, by when each rank knows which it is."""
        if self._bus is None:
            self._bus = Bus(self._run_dir, self._subscribers, **self._options)
        return self._bus

    @property
    def save_dir(self) -> str:
        return self._run_dir

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log(self, values: Mapping[str, Any], **options: Any) -> None:
        """Logs tensors as they are, at the present step. The options are those of `Metrics`."""
        self.experiment.emit(Metrics(values, **options))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        bus, values = self.experiment, dict(metrics)
        # Lightning adds the epoch to every call, so it would repeat at a step that has several.
        if self._last_epoch == (step, values.get("epoch")):
            values.pop("epoch", None)
        self._last_epoch = (step, metrics.get("epoch"))
        bus.emit(Metrics(values, step))

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        self.experiment.emit(HParams(params, metrics=args[0] if args else kwargs.get("metrics")))

    def log_graph(self, model: LightningModule, input_array: Any = None) -> None:
        """Lightning calls this as a run starts. It is a logger's one chance to reach the trainer."""
        trainer: Any = model.trainer
        others = [
            each for each in trainer.callbacks if not (isinstance(each, _Hooks) and each.logger is self)
        ]
        trainer.callbacks = [
            _Hooks(self, trainer._checkpoint_connector._loaded_checkpoint.get(_KEY)),
            *others,
        ]

    def finalize(self, status: str) -> None:
        """The bus stays open for a later `test` or `fit`, until `close` or the end of the script."""
        if self._bus is not None:
            self._bus.flush()

    def close(self) -> None:
        if self._bus is not None:
            self._bus.close()
            self._bus = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bus": None}


def _survey(bus: Bus, step: int) -> tuple[set[str], set[str]]:
    """The run's axes, and the names that it has at a step."""
    axes: set[str] = set()
    names: set[str] = set()
    for event in read(bus.run_dir).events() if bus.run_dir and bus.stats().subscribers else ():
        axes.add(getattr(event, "axis", "step"))
        if isinstance(event, Metrics) and (event.axis, event.step) == ("step", step):
            names.update(event.values)
    return axes, names


class _Hooks(Callback):  # type: ignore[misc]
    def __init__(self, logger: BusLogger, resumed: dict[str, Any] | None) -> None:
        self.logger, self._resumed = logger, resumed
        _ = logger.experiment  # Every rank builds its bus.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        bus, connector = self.logger.experiment, trainer._logger_connector
        checkpoint[_KEY] = bus.state_dict()
        # Lightning logs a step or an epoch only after saving it, so the checkpoint carries those values.
        if trainer.training and trainer._results is not None:
            is_in_epoch = connector._first_loop_iter is not None
            step = trainer.fit_loop.epoch_loop._batches_that_stepped - (not is_in_epoch)
            due = (
                trainer._results.metrics(is_in_epoch)["log"]
                if connector.should_update_logs or not is_in_epoch
                else {}
            )
            values = {name: float(value) for name, value in due.items()}
            checkpoint[_KEY] |= {
                "due": {"epoch": trainer.current_epoch, **values} if values else {},
                "due_at": step,
            }
        flush_journal(bus)

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        bus, step = self.logger.experiment, trainer.fit_loop.epoch_loop._batches_that_stepped
        resumed, self._resumed = self._resumed, None
        if resumed:  # By step and not by the mark: Lightning saves a checkpoint before it logs that step.
            ends = {axis: last + 1 for axis, last in resumed["steps"].items()} | {"step": step}
            due = dict(resumed.get("due", {}))
            axes, logged = _survey(bus, due_at := int(due.pop("step", resumed.get("due_at", 0))))
            for axis in {*ends, *axes} - {"seconds"}:
                bus.rewind(ends.get(axis, 0), axis)
            bus.emit(Metrics({name: due[name] for name in due.keys() - logged}, due_at))
        bus.set_step(step)
