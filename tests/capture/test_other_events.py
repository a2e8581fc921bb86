"""Hparams, text and users' own events."""

import argparse
import dataclasses
import enum
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from support import scripts
from support.device import on_device

import busylog
from busylog import Event, EventError, GenericEvent, HParams, Text
from busylog.testing import RecordingBus


class Saved(Event):
    path: Path
    scores: list[float]
    step: int | None = None


class Anything(Event):
    value: object


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus


@dataclasses.dataclass
class AsDataclass:
    lr: float


class AsStruct(msgspec.Struct):
    lr: float


@pytest.mark.parametrize("config", [{"lr": 0.1}, argparse.Namespace(lr=0.1), AsDataclass(0.1), AsStruct(0.1)])
def test_hparams_take_each_kind_of_config(bus, config):
    bus.emit(HParams(config))
    bus.emit(HParams({"inner": config}, name="outer"))
    assert bus.recorded.hparams == {"lr": 0.1, "outer": {"inner": {"lr": 0.1}}}


def test_no_hparam_is_lost(bus):
    size = enum.Enum("Size", {"SMALL": 1, "BIG": "big"})
    given = {
        "list": (1, [None]),
        "path": Path("/data"),
        "enums": list(size),
        "dtype": torch.bfloat16,
        "class": torch.nn.ReLU,
        "huge": 2**70,
        "numpy": [np.float32(0.5), np.arange(2), np.zeros((40, 40))],
        "tensor": torch.tensor([1.0]),
        "set": {"b", "a"},
        "bad text": "\udc80",
        1: "int",
        "1": "str",
    }
    bus.emit(HParams(given))
    given["set"].clear()
    assert bus.recorded.hparams == {
        "list": [1, [None]],
        "path": "/data",
        "enums": ["SMALL", "big"],
        "dtype": "torch.bfloat16",
        "class": "torch.nn.modules.activation.ReLU",
        "huge": str(2**70),
        "numpy": [0.5, [0, 1], "ndarray of shape (40, 40)"],
        "tensor": [1.0],
        "set": ["a", "b"],
        "bad text": "\\udc80",
        "1": "int",
        "1_": "str",
    }


def test_hparams_merge_deeply(bus):
    bus.emit(HParams({"model": {"depth": 2, "width": 8}}))
    bus.emit(HParams({"depth": 3}, name="model", metrics={"best": torch.tensor(0.5)}))
    assert bus.recorded.hparams == busylog.read(bus.run_dir).hparams == {"model": {"depth": 3, "width": 8}}
    assert bus.recorded.events[1].metrics == {"best": 0.5}


def test_hparams_on_a_device_need_no_wait(bus, device):
    bus.emit(
        HParams({"groups": [{"lr": on_device(0.5)}], "w": on_device([1, 2])}, metrics={"best": on_device(3)})
    )
    [event] = bus.recorded.events
    assert event.values == {"groups": [{"lr": 0.5}], "w": "DeviceTensor of shape (2,)"}
    assert event.metrics == {"best": 3}


def test_text(bus):
    bus.emit(Text("note", "a\nb\udc80", 3, prefix="val", axis="epoch", markdown=True, wall_time=1.0))
    assert bus.recorded.events == [
        Text("val/note", "a\nb\\udc80", 3, axis="epoch", markdown=True, wall_time=1.0)
    ]


def test_a_users_event_is_snapshotted_and_comes_back_as_its_class(bus):
    scores = [np.float32(0.5), torch.tensor(2.0)]
    bus.set_step(4)
    bus.emit(Saved(Path("a.pt"), scores, wall_time=5.0))
    scores.clear()
    expected = [Saved(Path("a.pt"), [0.5, 2.0], 4, wall_time=5.0)]
    assert bus.recorded.events == list(busylog.read(bus.run_dir).events()) == expected


def test_where_its_class_is_not_loaded_it_is_generic(run_dir):
    source = """
        class Note(Event):
            text: str
        Bus(run_dir, []).emit(Note("hi"))
    """
    scripts.run(source, run_dir)
    [event] = busylog.read(run_dir).events()
    assert (type(event), event.kind, event.fields["text"]) == (GenericEvent, "__main__:Note", "hi")


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (Saved(Path(), [object()]), r"Saved\.scores .* not plain data"),
        (Saved(Path(), ["high"]), r"Expected `float`.*scores"),
        (Anything(2**70), r"Anything\.value"),
        (Anything("\udc80"), r"Anything\.value"),
        (Anything(on_device(1.0)), "would wait for the device"),
    ],
    ids=range(5),
)
def test_a_users_event_that_is_not_plain_data_raises(bus, device, event, cause):
    with pytest.raises(EventError, match=cause):
        bus.emit(event)
