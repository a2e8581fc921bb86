"""Things that people do with a Lightning logger: `lightning_scenarios.py PACKAGE SCENARIO...`.

Each runs with each logger, in the folder `SCENARIO/LOGGER`, and logs to `run` there.
"""

import copy
import gc
import importlib
import os
import pickle
import signal
import sys
from contextlib import chdir, suppress
from pathlib import Path

import hydra
import torch
import torch.utils.tensorboard

PACKAGE = os.environ.get("SCENARIO", "").partition(" ")[0] or sys.argv[1]
if PACKAGE == "pytorch_lightning":
    sys.modules["lightning"] = None
pl = importlib.import_module("lightning.pytorch" if PACKAGE == "lightning" else PACKAGE)

import busylog  # noqa: E402
from busylog.integrations.lightning import BusLogger  # noqa: E402
from busylog.subscribers import TensorBoard  # noqa: E402

LOGGERS = {
    "theirs": lambda **options: pl.loggers.TensorBoardLogger(
        "run", name="", version="", default_hp_metric=False, **options
    ),
    "ours": lambda **options: BusLogger("run", [TensorBoard()], **options),
}


class Model(pl.LightningModule):
    def __init__(self, lr=0.1, batch_size=1):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.example_input_array = torch.nn.Linear(1, 1), torch.ones(1)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        self.log("loss", float(self.global_step))
        self.on_step()
        return self(batch).square().sum()

    def on_step(self):
        pass

    def validation_step(self, batch):
        self.log("val", float(self.current_epoch), sync_dist=True)

    def test_step(self, batch):
        self.log("test", 7.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 1), self.hparams.batch_size)

    val_dataloader = test_dataloader = train_dataloader


def doing(on_step):
    model = Model()
    model.on_step = lambda: on_step(model)
    return model


def trainer(logger, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(logger=logger, **{"max_epochs": 2, "log_every_n_steps": 1} | quiet | options)


def survive_a_fork(logger):
    """`TensorBoardLogger` hangs in a child if it is open, as its thread is not there."""
    if not isinstance(logger, BusLogger):
        logger.experiment.close()


def fit_and_test(make):
    (fitted := trainer(make())).fit(model := Model())
    fitted.test(model)
    assert Path(fitted.log_dir).absolute() == Path(fitted.logger.log_dir).absolute() == Path("run").absolute()


def resume_with_own_steps(make):
    class OwnSteps(Model):
        def on_step(self):
            self.log("step", 1000.0 * (self.global_step + 1))

    trainer(make(), max_epochs=1, limit_val_batches=0).fit(OwnSteps())
    saved = next(Path("run/checkpoints").iterdir())
    trainer(make(), limit_val_batches=0).fit(OwnSteps(), ckpt_path=saved)


def calls_before_fit(make, **options):
    (logger := make()).log_hyperparams({"early": 1})
    logger.log_metrics({"before": 1.0}, 0)
    logger.experiment.add_text("note", "early")
    survive_a_fork(logger)
    (fitted := trainer(logger, **options)).fit(model := Model())
    fitted.test(model)


def ddp(make):
    calls_before_fit(make, strategy="ddp", devices=2)


def ddp_spawn(make):
    (logger := make()).log_hyperparams({"early": 1})
    survive_a_fork(logger)
    trainer(logger, strategy="ddp_spawn", devices=2).fit(Model())
    logger.log_metrics({"after": 1.0}, 9)
    logger.finalize("success")


def ddp_fork(make):
    calls_before_fit(make, strategy="ddp_fork", devices=2)


def pickling(make):
    (logger := pickle.loads(pickle.dumps(make()))).log_metrics({"before": 1.0}, 0)
    fitted = trainer(logger)
    (fitted := pickle.loads(pickle.dumps(fitted))).fit(Model())
    for step, again in enumerate([copy.deepcopy(fitted.logger), pickle.loads(pickle.dumps(fitted.logger))]):
        again.log_metrics({"after": 1.0}, step)
        again.finalize("success")


def writer_calls(make):
    def on_step(model):
        writer, step = model.logger.experiment, model.global_step
        writer.add_image("image", torch.full((3, 2, 2), step, dtype=torch.uint8), step)
        writer.add_scalar("samples", step, 100 * step)
        writer.add_text("text", "words", step)

    trainer(make(log_graph=True)).fit(doing(on_step))


def hparams_with_metrics(make):
    (logger := make()).log_hyperparams({"a": 1}, metrics=0.5)
    logger.log_hyperparams({"b": 1}, {"best": torch.tensor(2.0)})
    logger.log_graph(Model())
    logger.save()
    logger.finalize("success")


def a_new_folder_each_time(make):
    for _ in range(2):
        logger = make()
        logger = BusLogger("run", [TensorBoard()], if_exists="new") if type(logger) is BusLogger else logger
        if type(logger) is not BusLogger and Path("run").exists():
            logger = pl.loggers.TensorBoardLogger("run-2", name="", version="")
        trainer(logger, max_epochs=1).fit(Model())


def tuner(make):
    tuned, model = trainer(make()), Model()
    pl.tuner.Tuner(tuned).lr_find(model, num_training=3, update_attr=False)
    pl.tuner.Tuner(tuned).scale_batch_size(model, init_val=1, max_trials=1, steps_per_trial=1)
    tuned.fit(model)


def two_loggers(make):
    trainer([make(), pl.loggers.CSVLogger("other")], enable_checkpointing=False).fit(Model())


def fabric(make):
    package = importlib.import_module("lightning.fabric" if PACKAGE == "lightning" else "lightning_fabric")

    def work(fabric):
        for step in range(3):
            fabric.log_dict({"loss": torch.tensor(step + fabric.global_rank)}, step)
        fabric.logger.finalize("success")

    (logger := make()).log_hyperparams({"early": 1})
    survive_a_fork(logger)
    package.Fabric(loggers=logger, strategy="ddp_fork", devices=2).launch(work)


def ended_by(ending, make):
    @hydra.main(version_base=None)  # It prints an exception and exits.
    def main(config):
        trainer(make()).fit(doing(lambda model: model.global_step == 2 and ending()))

    with suppress(SystemExit):
        main()


def ctrl_c(make):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ended_by(lambda: signal.raise_signal(signal.SIGINT), make)


def sigterm(make):
    ended_by(lambda: signal.raise_signal(signal.SIGTERM), make)


def exception(make):
    ended_by(lambda: 1 / 0, make)


def tested_after_a_failure(make):
    with suppress(ZeroDivisionError):
        trainer(make()).fit(doing(lambda model: 1 / (model.global_step - 5)))
    gc.collect()  # The first logger goes, and its bus is still open.
    trainer(make()).test(Model())


def a_test_that_fails(make):
    (fitted := trainer(make(), max_epochs=1)).fit(model := Model())
    model.test_step = lambda batch: 1 / 0
    for each in (fitted, trainer(make())):
        with suppress(ZeroDivisionError):
            each.test(model)


def watched(make):
    logger = make()
    if isinstance(logger, BusLogger):
        logger = make(watch={"every": 3})
    model = Model()
    torch.nn.init.ones_(model.layer.weight), torch.nn.init.zeros_(model.layer.bias)
    (fitted := trainer(logger, accumulate_grad_batches=2)).fit(model)
    fitted.test(model)
    assert not model.layer._forward_hooks


def run(scenario, logger):
    (folder := Path(scenario, logger)).mkdir(parents=True)
    with chdir(folder):
        os.environ["SCENARIO"] = f"{PACKAGE} {scenario} {logger}"
        globals()[scenario](LOGGERS[logger])
    while (bus := busylog.current()).enabled:  # As the exit would.
        bus.close()


if __name__ == "__main__":
    if "SCENARIO" in os.environ:  # The "ddp" strategy starts this script again for each further rank.
        _, scenario, logger = os.environ["SCENARIO"].split()
        sys.exit(globals()[scenario](LOGGERS[logger]))
    scenarios = sys.argv[2:]
    del sys.argv[1:]  # Hydra would read them.
    for scenario in scenarios:
        for logger in LOGGERS:
            if scenario != "ddp":
                run(scenario, logger)
            elif os.fork() == 0:  # It leaves its process a rank for good.
                sys.exit(run(scenario, logger))
            else:
                assert os.wait()[1] == 0, f"ddp failed with {logger}"
