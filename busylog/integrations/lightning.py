"""A Lightning logger: `Trainer(logger=BusLogger("runs/a"))`."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from busylog import Bus, HParams, Metrics, Subscriber, read
from busylog.integrations._extras import require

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


def _axes_of(bus: Bus) -> set[str]:
    if bus.run_dir is None or not bus.stats().subscribers:  # This rank doesn't write.
        return set()
    return {event.axis for event in read(bus.run_dir).events() if hasattr(event, "axis")}


class _Hooks(Callback):  # type: ignore[misc]
    def __init__(self, logger: BusLogger, resumed: dict[str, Any] | None) -> None:
        self.logger, self._resumed = logger, resumed
        _ = logger.experiment  # Every rank builds its bus.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = self.logger.experiment.state_dict()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        bus, step = self.logger.experiment, trainer.fit_loop.epoch_loop._batches_that_stepped
        resumed, self._resumed = self._resumed, None
        if resumed:  # By step and not by the mark: Lightning saves a checkpoint before it logs that step.
            ends = {axis: last + 1 for axis, last in resumed["steps"].items()} | {"step": step}
            for axis in {*ends, *_axes_of(bus)} - {"seconds"}:
                bus.rewind(ends.get(axis, 0), axis)
        bus.set_step(step)
