import io

import pytest
from PIL import Image
from support.backends import LOADERS, board, csv_scalars, float32, wandb_run
from support.scripts import command

import busylog
from busylog import Text, Video


@pytest.mark.slow
def test_every_value_of_the_demo_matches_in_every_backend(run_dir):
    output = command("demo", run_dir, "--epochs", 4).stdout
    assert "µs a step" in output and "tensorboard --logdir" in output
    run = busylog.read(run_dir)
    by_step = {
        name: run.scalars(name)
        for name in ("train/loss", "train/lr", "train/images_per_s", "time/step", "time/data")
    }
    by_epoch = {name: run.scalars(name) for name in ("val/loss", "val/accuracy")}
    assert all([step for step, _ in series] == list(range(180)) for series in by_step.values())
    accuracy = by_epoch["val/accuracy"][3][1]
    assert accuracy > 0.8
    assert f"{accuracy:.1%}" in output
    [text] = [event for event in run.events() if isinstance(event, Text)]
    [video] = [event for event in run.events() if isinstance(event, Video)]

    names = next(event.values for event in run.events() if getattr(event, "detail", False))
    inside = {name: run.scalars(name) for name in names}
    assert [step for step, _ in inside["output_rms/relu1"]] == list(range(0, 180, 20))
    shown, everything = (command("show", run_dir, *more).stdout for more in ([], ["--all"]))
    assert ("relu1" in shown, "and 43 more metrics" in shown, "relu1" in everything) == (False, True, True)

    expected = by_step | by_epoch | inside | {"accuracy": [(0, accuracy)]}
    for loader in LOADERS:
        with board(run_dir, loader) as loaded:
            assert loaded.scalars() == {name: float32(series) for name, series in expected.items()}
            assert (
                loaded.hparams().items()
                >= {"epochs": 4, "system/device": run.hparams["system"]["device"]}.items()
            )
            assert text.data in loaded.texts()["confusion"][0][1]
            with Image.open(io.BytesIO(loaded.images()["learning"][0][1])) as gif:
                assert gif.n_frames > 20

    offline = wandb_run(run_dir)
    assert {name: offline.scalars(name) for name in by_step | by_epoch} == by_step | by_epoch
    assert {name: offline.scalars(name) for name in inside} == inside
    assert (offline.config, offline.summary["accuracy"], offline.exit_code) == (run.hparams, accuracy, 0)
    assert (offline.files / offline.scalars("learning")[0][1]["path"]).read_bytes() == video.data.read_bytes()

    assert csv_scalars(run_dir / "metrics.csv") == by_step
    assert csv_scalars(run_dir / "metrics_epoch.csv") == by_epoch
