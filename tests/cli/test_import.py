import io
import math

import numpy as np
import PIL.Image
import pytest
import tensorboardX
import torch
from support.backends import board_scalars
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG
from tensorboard.summary.writer.record_writer import RecordWriter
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


def record(step=1, wall_time=1.0, plugin=None, content=b"", **fields):
    metadata = plugin and {"plugin_data": {"plugin_name": plugin, "content": content}}
    value = {"tag": "bad", "metadata": metadata, **fields}
    return Event(step=step, wall_time=wall_time, summary={"value": [value]}).SerializeToString()


def png():
    PIL.Image.linear_gradient("L").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


HUGE = {"dtype": "DT_FLOAT", "float_val": [1], "tensor_shape": {"dim": [{"size": 2**40}]}}
MALFORMED = [
    ("unreadable records", b"\xff\xff"),
    ("unreadable records", record(wall_time=math.nan, simple_value=1)),
    ("unreadable hparams", record(plugin="hparams", tag=SESSION_START_INFO_TAG, content=b"\xff\xff")),
    ("unreadable hparams", record(plugin="hparams", tag=SESSION_START_INFO_TAG, content=b"")),
    ("unreadable hparams", record(plugin="hparams", tag=SESSION_START_INFO_TAG, content=b"\x08\x07")),
    ("unreadable scalars", record(tag="", simple_value=1)),
    ("unreadable scalars", record(plugin="scalars")),
    ("unreadable scalars", record(plugin="scalars", tensor={"dtype": 77})),
    ("unreadable scalars", record(plugin="scalars", tensor={"dtype": "DT_INT8", "int_val": [999]})),
    ("unreadable scalars", record(plugin="scalars", tensor={"dtype": "DT_FLOAT", "tensor_content": b"x"})),
    ("unreadable scalars", record(plugin="scalars", tensor=HUGE)),
    ("unreadable text", record(plugin="text", tensor=HUGE)),
    ("unreadable images", record(plugin="images", tensor={"dtype": "DT_STRING", "string_val": [b"1"]})),
    ("unreadable images", record(image={"encoded_image_string": b"no picture"})),
    ("unreadable images", record(image={"encoded_image_string": b"GIF89a"})),
    ("unreadable images", record(image={"encoded_image_string": png()[:-40]})),
    ("unreadable images", record(image={})),
    ("histograms", record(histo={"bucket": [1, 2, 3]})),
]


@pytest.mark.parametrize(("counted_as", "bad"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_record_that_is_malformed_inside_costs_only_itself(tmp_path, cli, counted_as, bad):
    if bad == MALFORMED[8][1] and np.__version__ < "2":
        pytest.skip("this NumPy lets an integer wrap around")
    with (tmp_path / "tfevents").open("wb") as file:
        for each in (record(0, tag="loss", simple_value=0), bad, record(2, tag="loss", simple_value=1)):
            RecordWriter(file).write(each)
    assert f"new: 2 scalars\n  left out: {counted_as} (1)\n" in cli("import", "tfevents", "new")
    assert [(each.step, each.values) for each in busylog.read("new").events()] == [
        (0, {"loss": 0}),
        (2, {"loss": 1}),
    ]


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
