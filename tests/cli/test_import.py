import math

import numpy as np
import PIL.Image
import pytest
import tensorboardX
import torch
from support.backends import board_scalars
from torch.utils.tensorboard import SummaryWriter

import busylog
from busylog import Bus, Image, Text


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_a_tree_comes_in_with_all_four_kinds_and_only_once(tmp_path, cli, writer_class):
    for name in ("a", "deep/b"):
        writer = writer_class(str(tmp_path / "old" / name))
        for step in range(5):
            writer.add_scalar("loss", math.inf if step == 3 else step / 4, step, walltime=100.0 + step)
            writer.add_scalar("acc", step, step)
        writer.add_text("note", "some *text* é", 2)
        writer.add_image("picture", np.full((3, 2, 4), 200, np.uint8), 4)
        writer.add_histogram("weights", np.arange(9), 1)
        writer.add_hparams(
            {"lr": 0.1, "depth": 3, "name": "x", "on": True},
            {"score": 0.5},
            **{"run_name" if writer_class is SummaryWriter else "name": "trial"},
        )
        writer.close()
    output = cli("import", "old", "new")
    assert "new/deep/b: 10 scalars, 1 text, 1 image\n  left out: histograms (1)" in output
    run = busylog.read("new/deep/b")
    assert {name: run.scalars(name) for name in run.names} == board_scalars(tmp_path / "old/deep/b")
    first, *_, text, image = run.events()
    assert (first.wall_time, type(text), text.name, text.data, text.step) == (
        100,
        Text,
        "note",
        "some *text* é",
        2,
    )
    with PIL.Image.open(image.data[0]) as picture:
        assert (type(image), picture.size, picture.getpixel((0, 0))) == (Image, (4, 2), (200, 200, 200))
    settings = busylog.read("new/a/trial").hparams
    assert settings == {"depth": 3, "lr": 0.1, "name": "x", "on": True} and type(settings["depth"]) is int
    before = contents(tmp_path)
    assert cli("import", "old", "new").count("up to date") == 4 and contents(tmp_path) == before


def test_a_restart_a_torn_end_and_a_source_that_has_grown(tmp_path, cli):
    with SummaryWriter("old") as writer:
        for step in range(6):
            writer.add_scalar("loss", 1, step)
    cli("import", "old", "new")
    with SummaryWriter("old", purge_step=3, filename_suffix="z") as writer:
        for step in range(3, 6):
            writer.add_scalar(
                "loss", torch.tensor(0.1, dtype=torch.float64), step, new_style=True, double_precision=True
            )
    last = next(tmp_path.glob("old/*z"))
    last.write_bytes(last.read_bytes()[:-5])
    assert "are torn or damaged" in cli("import", "old", "new")
    assert busylog.read("new").scalars("loss") == [(0, 1), (1, 1), (2, 1), (3, 0.1), (4, 0.1)]


def test_the_transformers_trainers_settings_become_hparams(cli):
    with SummaryWriter("old") as writer:
        writer.add_text("args", '{"learning_rate": 0.1, "hub_token": "abc"}')
    cli("import", "old", "new")
    assert busylog.read("new").hparams == {"learning_rate": 0.1, "hub_token": "***"}
    assert "imported" in cli("show", "new")


def test_no_run_of_the_users_own_is_replaced(tmp_path, cli):
    with SummaryWriter("old") as writer:
        writer.add_scalar("loss", 1, 0)
    Bus("mine", []).close()
    assert "Choose another folder" in cli("import", "old", "mine", code=1)
    cli("import", "old", "continued")
    Bus("continued", []).close()
    SummaryWriter("old", filename_suffix="z").close()
    assert "Choose another folder" in cli("import", "old", "continued", code=1)
    assert "holds no TensorBoard event file" in cli("import", "mine", "other", code=1)
