"""Reopening a folder, rewinding it, and going back to a checkpoint."""

import json
import signal
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scripts
from support.backends import LOADERS, board, board_scalars, csv_scalars
from support.device import on_device
from support.scripts import log, points
from support.waiting import wait_until
from torch.utils.tensorboard import SummaryWriter

import busylog
from busylog import Bus, Event, EventError, HParams, Metrics, Rewind, RunExistsError, Text
from busylog.subscribers import Csv, TensorBoard
from busylog.testing import Recorder


class Saved(Event):
    step: int


def open_bus(run_dir, *others):
    return Bus(run_dir, [TensorBoard(), Csv(), *others], strict=True)


def assert_everywhere(run_dir, expected):
    assert busylog.read(run_dir).scalars("loss") == expected
    assert csv_scalars(run_dir / "metrics.csv")["loss"] == expected
    for loader in LOADERS:
        assert board_scalars(run_dir, loader)["loss"] == expected


def test_reopening_continues_the_same_files(run_dir, warned):
    for steps, lr in ((range(5), 0.1), (range(5, 10), 0.1)):
        with open_bus(run_dir) as bus:
            bus.emit(HParams({"lr": lr}))
            log(bus, steps)
    assert len(list(run_dir.glob("*tfevents*"))) == 1
    with open_bus(run_dir) as bus:
        bus.emit(HParams({"lr": 0.2}))
    assert_everywhere(run_dir, points(range(10)))
    with board(run_dir) as loaded:
        assert loaded.hparams() == busylog.read(run_dir).hparams == {"lr": 0.2}
    assert warned() == []


def test_if_exists(run_dir):
    folders = [Bus(run_dir, [], if_exists="new").run_dir for _ in range(3)]
    assert [folder.name for folder in folders] == ["run", "run-2", "run-3"]
    with pytest.raises(RunExistsError, match="already holds a run"):
        Bus(run_dir, if_exists="error")
    (run_dir / "other").mkdir()
    (run_dir / "other" / "checkpoint.pt").touch()
    assert Bus(run_dir / "other", [], if_exists="error").close().ok


def test_restarting_from_an_earlier_step_gives_one_curve(run_dir, warned):
    with open_bus(run_dir) as bus:
        log(bus, range(151))
        for event in (Metrics({"never again": 1.0}, 120), Text("note", "", 100), Saved(99), Saved(100)):
            bus.emit(event)
    with open_bus(run_dir, recorder := Recorder()) as bus:
        bus.rewind(100)
        log(bus, range(100, 110))
    assert_everywhere(run_dir, points(range(110)))
    assert [event.step for event in busylog.read(run_dir).events() if not isinstance(event, Metrics)] == [99]
    assert list(csv_scalars(run_dir / "metrics.csv")) == ["loss"]
    for loader in LOADERS:
        with board(run_dir, loader) as loaded:
            assert (list(loaded.scalars()), loaded.texts()) == (["loss"], {})
    assert (type(recorder.events[0]), recorder.events[0].step, warned()) == (Rewind, 100, [])


def test_rewinding_the_epoch_axis_leaves_the_step_curve_whole(run_dir):
    with open_bus(run_dir) as bus:
        log(bus, range(1000))
        for epoch in range(6):
            bus.emit(Metrics({"val": epoch / 2}, epoch, axis="epoch"))
        bus.rewind(3, axis="epoch")
    assert_everywhere(run_dir, points(range(1000)))
    assert (
        board_scalars(run_dir)["val"] == csv_scalars(run_dir / "metrics_epoch.csv")["val"] == points(range(3))
    )


@pytest.mark.parametrize("loader", LOADERS)
def test_a_running_tensorboard_follows_rewinds(run_dir, loader):
    with open_bus(run_dir) as bus:
        log(bus, range(20))
        bus.flush()
        with board(run_dir, loader) as loaded:
            assert loaded.scalars() == {"loss": points(range(20))}
            for step in (15, 5):
                bus.rewind(step)
                bus.flush()
                log(bus, [step])
                wait_until(lambda: loaded.scalars() == {"loss": points(range(step + 1))})  # noqa: B023


def test_a_rebuild_touches_only_our_own_files(run_dir):
    with SummaryWriter(run_dir) as writer:
        writer.add_scalar("theirs", 1.0, 3)
    [theirs] = run_dir.iterdir()
    theirs = theirs.rename(run_dir / "events.out.tfevents.1000000000.host")
    content = theirs.read_bytes()
    with open_bus(run_dir) as bus:
        log(bus, range(5))
        bus.rewind(2)
    assert theirs.read_bytes() == content
    assert board_scalars(run_dir) == {"theirs": [(3, 1.0)], "loss": points(range(2))}


def test_a_checkpoint_marks_a_place_in_emit_order_without_waiting(run_dir, device, tmp_path, warned):
    device.paused = True
    with open_bus(run_dir) as bus:
        bus.emit(HParams({"lr": 0.1}))
        log(bus, range(7))
        bus.emit(Metrics({"val": on_device(1.0)}, 2, axis="epoch"))
        torch.save({"bus": bus.state_dict()}, tmp_path / "checkpoint.pt")
        bus.emit(Metrics({"same step, but later": 1.0}, 6))
        bus.emit(Metrics({"earlier step": 1.0}, 0, axis="other"))
        bus.emit(HParams({"stale": True}))
        log(bus, range(7, 12))
        device.resume()
    with open_bus(run_dir) as bus:
        bus.emit(HParams({"lr": 0.2}))
        bus.load_state_dict(torch.load(tmp_path / "checkpoint.pt", weights_only=True)["bus"])
        bus.emit(Metrics({"next": 2.0}, axis="epoch"))
        log(bus, [7])
    assert_everywhere(run_dir, points(range(8)))
    assert board_scalars(run_dir) == {"loss": points(range(8)), "val": [(2, 1.0)], "next": [(2, 2.0)]}
    assert sorted(path.name for path in run_dir.glob("*.csv")) == ["metrics.csv", "metrics_epoch.csv"]
    assert (busylog.read(run_dir).hparams, warned()) == ({"lr": 0.2}, [])


def test_a_checkpoint_whose_mark_never_reached_the_journal(run_dir):
    source = """
        import json
        from support.device import *
        busylog.devices.finding.known[FAKE_PLACE] = device = FakeDevice()
        device.paused = True
        bus = Bus(run_dir, [TensorBoard(), Csv()])
        log(bus, range(5))
        bus.flush()
        bus.emit(Metrics({"stuck": on_device(1.0)}))
        say(json.dumps(bus.state_dict()))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    state = json.loads(scripts.run(source, run_dir, code=-signal.SIGKILL).stdout)
    for steps in (range(5, 9), range(5, 7)):
        with open_bus(run_dir) as bus:
            bus.load_state_dict(state)
            log(bus, steps)
    assert_everywhere(run_dir, points(range(7)))


def test_another_runs_checkpoint_sets_the_step_and_drops_nothing(run_dir):
    with Bus(None, []) as other:
        other.set_step(40)
    with Bus(run_dir, []) as bus:
        log(bus, range(3))
        bus.load_state_dict(other.state_dict())
        bus.emit(Metrics({"loss": 20.0}))
        with pytest.raises(EventError, match="state_dict"):
            bus.load_state_dict({"model": 1})
    assert busylog.read(run_dir).scalars("loss") == points([0, 1, 2, 40])


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["emit", "emit", "emit", "rewind", "save", "load", "reopen"]),
            st.integers(0, 5),
            st.sampled_from(["step", "epoch"]),
        ),
        min_size=8,
        max_size=30,
    )
)
def test_any_mix_of_rewinds_and_checkpoints_matches_a_plain_list(actions):
    with tempfile.TemporaryDirectory() as folder:
        bus, model, saved = open_bus(folder), [], []
        for value, (action, number, axis) in enumerate(actions):
            if action == "emit":
                bus.emit(Metrics({f"on {axis}": value}, number, axis=axis))
                model.append((axis, number, value))
            elif action == "rewind":
                bus.rewind(number, axis)
                model = [point for point in model if point[0] != axis or point[1] < number]
            elif action == "save":
                saved.append((bus.state_dict(), list(model)))
            elif action == "load" and saved:
                state, kept = saved[number % len(saved)]
                bus.load_state_dict(state)
                model = list(kept)
            elif action == "reopen":
                bus.close()
                bus = open_bus(folder)
        bus.close()
        assert [(e.axis, e.step, *e.values.values()) for e in busylog.read(folder).events()] == model
        in_csv = {
            name: found for path in bus.run_dir.glob("*.csv") for name, found in csv_scalars(path).items()
        }
        for backend in (in_csv, board_scalars(folder)):
            assert sorted((name[3:], *point) for name, found in backend.items() for point in found) == sorted(
                model
            )
