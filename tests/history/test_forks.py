"""A fork has another run's history, and needs nothing of that run afterwards."""

import json
import shutil

import numpy as np
import pytest
from support.backends import board, csv_scalars, wandb_run
from support.scripts import command, log, points
from support.wandb_server import serving

import busylog
from busylog import Bus, HParams, Image, JournalError, Metrics, RunExistsError
from busylog.integrations import wandb
from busylog.subscribers import Csv, TensorBoard, WandB


@pytest.fixture
def states(run_dir):
    """Makes the parent, and gives its checkpoints by step."""
    found = {}
    with Bus(run_dir, [TensorBoard(), Csv()]) as bus, Bus.attach(run_dir, name="eval") as guest:
        bus.emit(HParams({"lr": 1}))
        for step in range(30):
            log(bus, [step])
            if step % 10 == 9:
                bus.emit(Image("picture", np.full((4, 4), step, np.uint8)))
                bus.emit(Metrics({"accuracy": step}, step // 10, axis="epoch"))
                found[step] = bus.state_dict()
        for step in found:
            guest.emit(Metrics({"score": 1}, step))
        bus.emit(HParams({}, metrics={"best": 1}))
    return found


def test_a_fork_outlives_its_parent_and_takes_its_checkpoints(run_dir, states, warned):
    parent_id, target = busylog.read(run_dir).id, run_dir.with_name("fork")
    assert "up to step 19" in command("fork", run_dir, target, "--step", 19).stdout
    shutil.rmtree(run_dir)
    run = busylog.read(target)
    assert (run.scalars("loss"), run.hparams, run.results) == (points(range(20)), {"lr": 1}, {})
    assert (run.scalars("accuracy"), run.scalars("score")) == ([(0, 9), (1, 19)], [(9, 1), (19, 1)])
    with board(target) as loaded:
        assert [step for step, _ in loaded.images()["picture"]] == [9, 19]
    with Bus(target, [TensorBoard(), Csv()], strict=True) as bus:
        bus.load_state_dict(states[9])
        log(bus, range(10, 12))
    assert csv_scalars(target / "metrics.csv")["loss"] == run.scalars("loss") == points(range(12))
    assert (run.id != parent_id, run.status, warned(), list(target.glob("earlier*"))) == (
        True,
        "finished",
        [],
        [],
    )
    assert len(list(target.glob("media/*"))) == 2


def test_the_commands_know_the_parent(run_dir, states):
    busylog.fork(run_dir, run_dir.with_name("fork"), step=9)
    listed = {
        each["run"]: each["parent"] for each in json.loads(command("ls", run_dir.parent, "--json").stdout)
    }
    assert listed == {"run": None, "fork": {"id": busylog.read(run_dir).id, "dir": str(run_dir), "step": 9}}
    assert "run@9" in command("ls", run_dir.parent).stdout
    assert "fork (from run@9)" in command("plot", run_dir.parent, "-m", "loss").stdout
    assert str(run_dir) in command("show", run_dir.with_name("fork")).stdout


def test_a_whole_fork_is_a_copy_and_leaves_the_parent_alone(run_dir, states):
    before = {path: path.read_bytes() for path in run_dir.glob("*.*") if path.suffix != ".index"}
    run = busylog.read(busylog.fork(run_dir, run_dir.with_name("fork")))
    assert (run.status, run.results, run.scalars("loss")) == ("finished", {"best": 1}, points(range(30)))
    assert before == {path: path.read_bytes() for path in before}


def test_a_running_job_can_be_forked_on_another_axis(run_dir, states):
    with Bus(run_dir, []) as bus:
        bus.flush()
        run = busylog.read(busylog.fork(run_dir, run_dir.with_name("fork"), step=0, axis="epoch"))
    assert (run.scalars("accuracy"), run.status) == ([(0, 9)], "interrupted")
    assert run.scalars("loss")[:10] == points(range(10))


def test_a_fork_replays_into_wandb_as_a_run_of_its_own(run_dir, states):
    target = busylog.fork(run_dir, run_dir.with_name("fork"), step=19)
    with Bus(target, [WandB()], strict=True) as bus:
        log(bus, range(20, 25))
    sent = wandb_run(target)
    assert (sent.ids[0], sent.config) == (busylog.read(target).id, {"lr": 1})
    assert (sent.scalars("loss"), len(sent.scalars("picture"))) == (points(range(25)), 2)


def test_mistakes_are_refused_and_leave_nothing(run_dir, states):
    target = run_dir.with_name("fork")
    with pytest.raises(RunExistsError, match="new or empty"):
        busylog.fork(run_dir, run_dir)
    with pytest.raises(JournalError, match=r"no axis 'epcoh'.*epoch"):
        busylog.fork(run_dir, target, step=1, axis="epcoh")
    with pytest.raises(JournalError):
        busylog.fork(target, run_dir.with_name("other"))
    assert [path.name for path in run_dir.parent.iterdir()] == ["run"]


def test_the_drop_in_forks_without_wandbs_preview(tmp_path, monkeypatch):
    with serving(monkeypatch, allows_rewind=False) as service:
        with wandb.init(id="a", dir=tmp_path, config={"lr": 1}) as run:
            for _ in range(10):
                run.log({"loss": 1})
        with wandb.init(id="b", dir=tmp_path, fork_from="a?_step=4", config={"lr": 2}) as run:
            assert run.step == 5
            run.log({"loss": 2})
    expected = [(step, 1 + (step == 5)) for step in range(6)]
    assert [(row["_step"], row["loss"]) for row in service.runs["b"].rows] == expected
    assert (busylog.read(run.bus.run_dir).scalars("loss"), len(service.runs["a"].rows)) == (expected, 10)
    assert (service.runs["a"].config, service.runs["b"].config) == ({"lr": 1}, {"lr": 2})
