"""A loop that logs every kind of event: from a GPU with no wait, and from other accelerators by waiting."""

import pytest
import torch
from support.gpu import never_waits, simulated_only
from support.simulated_gpu import driver

import busylog
from busylog import (
    Alert,
    Audio,
    Bus,
    File,
    Histogram,
    HParams,
    Image,
    Log,
    Metrics,
    Progress,
    Table,
    Text,
    Vector,
    Video,
)
from busylog.integrations import wandb
from busylog.subscribers import Console, Csv, TensorBoard, WandB
from busylog.testing import Recorder, RecordingBus

pytestmark = pytest.mark.cuda

STEPS = range(3)
EXPECTED = {
    "loss": [(step, step + 1.0) for step in STEPS],
    "layer/d": [(step, step + 4.0) for step in STEPS],
    "reduced": [(step, step + 1.75) for step in STEPS],
    "train/return": [(step, step + 2.5) for step in STEPS],
}


class Note(busylog.Event):
    value: float


def training_step(bus, place):
    values, done = torch.arange(4.0).to(place), torch.tensor([True, False, False, True]).to(place)
    frames, train = torch.ones(2, 3, 8, 8).to(place), bus.tracker("train")

    def run(step):
        with bus.timer("time", step, rates={"rate": values[3]}), train.timer("forward"):
            values.add_(1)
        train.update({"return": values}, weight=done)
        train.emit(step, memory=True)
        for event in (
            Metrics({"loss": values[0]}),
            Metrics({"reduced": values[0]}, reduce="mean"),
            Metrics({"reduced": values[1]}, reduce="mean", weight=values[3] - values[0]),
            Vector(list("abcd"), values, prefix="layer"),
            Histogram("spread", values, bins=2),
            Image("picture", frames),
            Video("clip", frames),
            Audio("sound", values / 8, sample_rate=8000),
            Table("table", {"a": values}),
            HParams({"lr": values[0]}, metrics={"best": values[1]}),
            Progress("train", step, values={"loss": values[0]}),
            Text("text", "words"),
            Log("a line"),
            Alert("an alert"),
            File("file", __file__),
            Note(1.0),
        ):
            bus.emit(event)

    return run


def check_journal(run_dir):
    run = busylog.read(run_dir)
    events = list(run.events())
    assert {name: run.scalars(name) for name in EXPECTED} == EXPECTED
    assert [event.data.counts for event in events if isinstance(event, Histogram)] == [[2, 2]] * 3
    assert [event.data[3] for event in events if isinstance(event, Table)] == [[4.0], [5.0], [6.0]]
    assert [event.values for event in events if isinstance(event, Progress)][-1] == {"loss": 3.0}
    assert (run.hparams, len(set(map(type, events)))) == ({"lr": 3.0}, 13)
    return run


def test_from_a_gpu_into_every_backend_with_no_wait(run_dir):
    from support.backends import board, csv_scalars, wandb_run

    with Bus(run_dir, [TensorBoard(), Csv(), WandB()], strict=True) as bus:
        never_waits(training_step(bus, "cuda"))
    run, offline = check_journal(run_dir), wandb_run(run_dir)
    timed = {"time", "rate", "train/forward", "train/gpu_memory_gib"}
    assert all(len(run.scalars(name)) == 3 for name in timed)
    with board(run_dir) as loaded:
        for found in (loaded.scalars(), csv_scalars(run_dir / "metrics.csv")):
            assert found.items() >= EXPECTED.items() and found.keys() >= timed
        assert {name: len(images) for name, images in loaded.images().items()} == {"picture": 3, "clip": 3}
    assert {name: offline.scalars(name) for name in EXPECTED} == EXPECTED
    assert all(len(offline.scalars(name)) == 3 for name in ("picture", "clip", "sound", "spread", *timed))


def test_the_usual_loop_reaches_every_backend_with_no_wait(run_dir):
    from support.backends import board_scalars, csv_scalars, wandb_run

    weight, others = torch.zeros((), device="cuda", requires_grad=True), torch.arange(9.0).cuda().unbind()
    counter, names = torch.zeros((), device="cuda"), [f"metric{index}" for index in range(9)]

    def epoch(number):
        for step in bus.timed(range(10 * number, 10 * number + 10), "time/data"):
            with bus.timer("time/step", step):
                loss = weight + counter.add_(1)
            bus.emit(Metrics({"loss": loss, **dict(zip(names, others, strict=True))}, step))

    with Bus(run_dir, [TensorBoard(), Csv(), Console(), WandB()], strict=True) as bus:
        never_waits(epoch)
    expected = {name: [(step, index) for step in range(30)] for index, name in enumerate(names)}
    expected["loss"], offline = [(step, step + 1) for step in range(30)], wandb_run(run_dir)
    in_wandb = {name: offline.scalars(name) for name in (*expected, "time/data", "time/step")}
    for found in (board_scalars(run_dir), csv_scalars(run_dir / "metrics.csv"), in_wandb):
        assert found.items() >= expected.items()
        for name in ("time/data", "time/step"):
            assert [step for step, seconds in found[name] if seconds >= 0] == list(range(30))


@simulated_only
@pytest.mark.usefixtures("unused_gpu")
def test_from_a_device_with_no_float64(run_dir):
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1).to("mps").double()
    with Bus(run_dir, [], strict=True) as bus:
        run = training_step(bus, "mps")
        for step in STEPS:
            run(step)
        bus.emit(Note(torch.ones(()).to("mps")))
    check_journal(run_dir)


@simulated_only
@pytest.mark.parametrize("form", [torch.as_tensor, list])
def test_a_video_on_such_a_device_waits_once(form):
    frames = form(torch.ones(6, 3, 8, 8).to("mps"))
    with RecordingBus() as bus:
        driver.state.waits.clear()
        bus.emit(Video("clip", frames))
        assert (len(driver.state.waits), len(bus.recorded.of(Video))) == (1, 1)


def test_the_drop_in_for_wandb_never_waits(run_dir, monkeypatch):
    monkeypatch.setattr("busylog.integrations.wandb._opening.WandB", lambda **options: Recorder())
    values = torch.arange(48.0).to("cuda")

    def log(step):
        picture = values.view(3, 4, 4)
        run.log({"loss": values[1]})
        run.log(
            {
                "few": values[:2],
                "many": values,
                "picture": wandb.Image(picture - 1),
                "clip": wandb.Video(picture[None]),
            }
        )
        run.summary["best"] = values[2]

    with wandb.init(dir=run_dir) as run:
        never_waits(log)
    found = busylog.read(run.bus.run_dir)
    assert (found.scalars("loss"), found.results) == ([(0, 1), (2, 1), (4, 1)], {"best": 2})
    assert [each.arguments for each in found.events() if getattr(each, "method", "") == "log"] == [
        {"few": [0, 1]}
    ] * 3
