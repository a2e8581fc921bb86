"""Each framework's example, for real, and then again from a checkpoint."""

import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support import scripts
from support.backends import board_scalars, wandb_run

import busylog

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder, *arguments):
    result = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert (result.returncode, "busylog:" in result.stderr) == (0, False), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder", "checkpoint", "series", "kept", "hparam"),
    [
        (
            "lightning",
            "lightning",
            "checkpoints/step=8.ckpt",
            {"loss": range(15), "direct/loss": range(15), "late": range(80, 120, 8)},
            8,
            "lr",
        ),
        (
            "transformers",
            "transformers/_busylog",
            "../checkpoint-4",
            {"train/loss": range(1, 9), "eval/loss": [4, 8]},
            4,
            "model",
        ),
        ("accelerate", "accelerate", "checkpoint", {"loss": range(10)}, 5, "lr"),
    ],
    ids=["lightning", "transformers", "accelerate"],
)
def test_a_resumed_run_has_one_whole_curve(tmp_path, name, folder, checkpoint, series, kept, hparam):
    run_example(f"with_{name}.py", tmp_path)
    run, loss = busylog.read(tmp_path / "runs" / folder), next(iter(series))

    def times():
        return [event.wall_time for event in run.events() if loss in getattr(event, "values", ())]

    before = times()
    run_example(f"with_{name}.py", tmp_path, run.run_dir / checkpoint)
    for key, steps in series.items():
        assert (
            [step for step, _ in run.scalars(key)]
            == [step for step, _ in board_scalars(run.run_dir)[key]]
            == list(steps)
        )
    assert times()[:kept] == before[:kept]
    assert (times()[kept] > before[-1], hparam in run.hparams, run.status) == (
        True,
        True,
        "finished",
    )


@pytest.mark.slow
def test_the_summary_writer_example_reaches_wandb(tmp_path):
    run_example("summary_writer.py", tmp_path)
    folder = tmp_path / "runs" / "writer"
    assert (
        len(board_scalars(folder)["loss"])
        == len(wandb_run(folder / ".busylog" / "writer").scalars("loss"))
        == 20
    )


def test_a_missing_extra_names_the_command(run_dir):
    source = """
        import importlib, pytest
        sys.modules["pytorch_lightning"] = None
        for name in ("lightning", "transformers", "accelerate", "mlflow"):
            sys.modules[name] = None
            with pytest.raises((ImportError, SubscriberError), match=rf"pip install '.\\[{name}\\]'"):
                MLflow() if name == "mlflow" else importlib.import_module(f"busylog.integrations.{name}")
        say("all")
    """
    assert scripts.run(source, run_dir).stdout == "all\n"


@pytest.mark.filterwarnings("ignore")
def test_a_cell_run_twice_in_a_jupyter_kernel(run_dir):
    cell = f"""
import busylog
bus = busylog.Bus({str(run_dir)!r})
step = globals().get("step", -1) + 1
bus.emit(busylog.Metrics({{"loss": step / 2}}, step))
assert (await bus.aflush()).ok and bus.flush().ok
"""
    manager, client = start_new_kernel(startup_timeout=120)
    messages = []
    try:
        for source in (cell, cell, "bus.close()"):
            assert (
                client.execute_interactive(source, output_hook=messages.append, timeout=120)["content"][
                    "status"
                ]
                == "ok"
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert "still open" in "".join(message["content"].get("text", "") for message in messages)
    assert board_scalars(run_dir) == {"loss": scripts.points(range(2))}


def test_lightning_killed_as_a_checkpoint_is_saved_loses_no_point(run_dir):
    source = """
        import lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from busylog.integrations.lightning import BusLogger
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                self.log("loss", float(self.global_step), on_epoch=True, batch_size=1)
                return self.layer(batch).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        class Fatal(ModelCheckpoint):
            def _save_checkpoint(self, trainer, path):
                trainer.save_checkpoint("saved.ckpt")
                os.kill(os.getpid(), signal.SIGKILL)
        def fit(*callbacks):
            if os.fork() == 0:  # So that Lightning is imported only once.
                options = {"callbacks": list(callbacks), "max_epochs": 3, "log_every_n_steps": 1}
                trainer = lightning.Trainer(logger=BusLogger(run_dir, [Csv()]), **options)
                data, saved = torch.utils.data.DataLoader(torch.ones(4, 1)), Path("saved.ckpt")
                trainer.fit(Model(), data, ckpt_path=saved if saved.exists() else None)
                sys.exit()
            os.wait()
        fit(Fatal())
        fit(Fatal(every_n_train_steps=6))
        fit()
    """
    errors, run = scripts.run(source, run_dir).stderr, busylog.read(run_dir)
    assert run.scalars("loss_step") == [(step, step) for step in range(12)], errors
    assert [step for step, _ in run.scalars("loss_epoch")] == [3, 7, 11]


def test_transformers_and_accelerate_have_the_journal_whole_before_they_save(run_dir):
    source = """
        import accelerate, torch, transformers
        from busylog.integrations.accelerate import BusTracker
        from busylog.integrations.transformers import BusCallback
        busylog.runtime.loop.TICK_SECONDS = 1000  # Nothing is written unless it is asked for.
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum()}
        class Trainer(transformers.Trainer):
            def _save_checkpoint(self, *arguments, **options):
                say([step for step, _ in read(run_dir).scalars("train/loss")])
        options = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments("out", **options)
        data = [{"x": torch.ones(1)}] * 8
        Trainer(Model(1, 1), arguments, train_dataset=data, callbacks=[BusCallback(run_dir, [])]).train()
        (tracker := BusTracker(run_dir / "other", [], strict=True)).log({"loss": 1})
        tracker.tracker._live.queue.shed = 1  # A problem must not stop the checkpoint.
        tracker.state_dict()
        say(read(run_dir / "other").scalars("loss"))
    """
    said = [
        line for line in scripts.run(source, run_dir).stdout.splitlines() if line.startswith(("[1", "[("))
    ]
    assert said == ["[1]", "[1, 2]", "[(0, 1)]"]
