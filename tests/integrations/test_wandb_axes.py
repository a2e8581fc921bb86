"""A `step_metric` is the axis of busylog's own commands, and local runs need no SDK."""

import sys

import optuna
import psutil
import pytest
import torch
from support.backends import board_scalars, wandb_run
from support.scripts import command

import busylog
from busylog.integrations import wandb


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wandb.finish()


def train(steps, mode="local", **options):
    with wandb.init(mode=mode, **options) as run:
        run.define_metric("*", step_metric="iter")
        for step in steps:
            run.log({"loss": step + steps[0] / 1000, "sample": f"at {step}"}, commit=False)
            run.log({"iter": torch.tensor(step)})
            run.log({"val/loss": -step})
    return busylog.read(run.bus.run_dir)


def test_commands_go_by_the_step_metric_and_wandb_by_its_rows():
    run = train(range(0, 500, 100), mode="offline")
    assert run.scalars("val/loss") == [(step, -step) for step in range(0, 500, 100)]
    assert run.scalars("loss") == [(step, step) for step in range(0, 500, 100)]
    assert [event.step for event in run.events() if isinstance(event, busylog.Text)] == [*range(0, 500, 100)]
    assert "iter 400" in command("show", run.run_dir).stdout
    assert "iter" in (chart := command("plot", run.run_dir, "-m", "loss").stdout) and "400" in chart
    rows = [
        (row["_step"], row["iter"], row.get("loss"), row.get("sample")) for row in wandb_run(run.run_dir).rows
    ]
    assert rows[2:4] == [(2, 100, 100, "at 100"), (3, 100, None, None)]
    assert busylog.read(busylog.fork(run.run_dir, "fork", step=250)).scalars("loss")[-1] == (200, 200)


def test_each_name_may_have_an_axis_of_its_own():
    with wandb.init(mode="local") as run:
        run.define_metric("train/*", step_metric="train/step")
        run.define_metric("train/epoch_loss", step_metric=run.define_metric("epoch"))
        run.log({"train/loss": 1, "train/step": 50, "train/epoch_loss": 2, "epoch": 1.5, "other": 3})
    summary = busylog.read(run.bus.run_dir).summary
    found = {name: (summary[name].axis, summary[name].last_step) for name in ("train/epoch_loss", "other")}
    assert found == {"train/epoch_loss": ("epoch", 1), "other": ("step", 0)}


def test_a_restart_goes_by_the_step_metric_while_the_rows_go_on():
    with pytest.raises(KeyError), wandb.init(mode="local", id="job") as run:
        run.define_metric("*", step_metric="iter")
        for step in range(30):
            run.log({"loss": step, "iter": step})
        raise KeyError
    again = train(range(20, 40), id="job", resume="must")
    expected = [(step, step + 0.02 * (step >= 20)) for step in range(40)]
    assert again.scalars("loss") == expected
    assert [step for step, _ in board_scalars(again.run_dir)["loss"]] == list(range(40))


@pytest.mark.parametrize("how", ["resume_from", "fork_from"])
def test_going_back_to_a_row_goes_back_on_the_step_metric(how):
    train(range(0, 1000, 10), id="job")
    with wandb.init(mode="local", **{how: "job?_step=192"}) as run:
        assert run.step == 194  # The next row has the same step.
    assert busylog.read(run.bus.run_dir).scalars("loss")[-1] == (960, 960)


def test_a_local_run_starts_no_process_and_a_pruned_trial_is_interrupted(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "local")
    before = psutil.Process().children()

    def objective(trial):
        with wandb.init(id="pruned") as run:
            assert wandb.login() and run.url is None
            run.log({"loss": 1, "page": wandb.Html("<p>")})
            run.log_artifact(sys.modules[__name__].__file__)
            run.bus.flush()
            assert [
                each
                for each in psutil.Process().children()
                if each not in before and "git" not in each.name()
            ] == []
            raise optuna.TrialPruned

    optuna.create_study().optimize(objective, n_trials=1)
    assert (busylog.read("runs/pruned").status, board_scalars("runs/pruned")) == (
        "interrupted",
        {"loss": [(0, 1)]},
    )
