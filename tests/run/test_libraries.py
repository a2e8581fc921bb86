"""Libraries, as they are, give W&B and TensorBoard the same under `busylog run` as without it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.backends import board, wandb_run
from support.scripts import command
from support.wandb_runs import described

import busylog

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")
LAUNCHERS = {"plain": [sys.executable], "ours": [sys.executable, "-m", "busylog", "run"]}
OF_THE_CLOCK = re.compile(r"runtime|per_second|Time taken|step_time|time/fps|start_time|logging_dir")


def train(folder, side, script, *arguments, code=0, env=None):
    (folder := folder / side).mkdir(exist_ok=True)
    places = {f"WANDB_{name}_DIR": str(folder / name) for name in ("DATA", "CACHE")} | {
        "HF_HOME": str(folder)
    }
    result = subprocess.run(
        [*LAUNCHERS[side], SCRIPTS / script, *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ | places | (env or {}),
    )
    assert result.returncode == code, result.stderr
    return result


def comparable(value, run_id):
    """Without what differs between any two runs: times, addresses and ids."""
    if isinstance(value, dict):
        return {
            key: 0 if OF_THE_CLOCK.search(key) else comparable(each, run_id) for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [comparable(each, run_id) for each in value]
    return re.sub(f"0x[0-9a-f]+|{run_id}", "", value) if isinstance(value, str) else value


def seen_by_wandb(folder):
    found = described(folder)
    # A checkpoint holds times and paths.
    found["artifacts"] = [(name, kind, aliases) for name, kind, *_, aliases in found["artifacts"]]
    return comparable(found, wandb_run(folder).info.run_id)


def both(tmp_path, script, *arguments):
    """The SDK's run and ours as W&B sees them, and ours as busylog does."""
    train(tmp_path, "plain", script, *arguments)
    assert "busylog:" not in train(tmp_path, "ours", script, *arguments).stderr
    (run,) = busylog.read_all(tmp_path / "ours")
    assert (run.status, run.run_dir.parent.name, len(wandb_run(run.run_dir).ids)) == ("finished", "runs", 1)
    return seen_by_wandb(tmp_path / "plain"), seen_by_wandb(run.run_dir), run


def assert_alike(theirs, ours, but=()):
    assert len(theirs["history"]) > 2
    for part in theirs.keys() - set(but):
        assert ours[part] == theirs[part], part


def boards(tmp_path, folder):
    found = []
    for side in LAUNCHERS:
        with board(tmp_path / side / folder) as loaded:
            found.append((comparable(loaded.scalars(), "-"), sorted(loaded.texts()), sorted(loaded.runs())))
    assert found[0][0]
    return found


def test_transformers_with_both_backends_and_a_restart(tmp_path):
    theirs, ours, run = both(tmp_path, "with_transformers.py")
    assert_alike(theirs, ours)
    plain_board, our_board = boards(tmp_path, "board")
    assert our_board == plain_board
    losses = run.scalars("train/loss", axis="train/global_step")
    assert [step for step, _ in losses] == [2, 4, 6, 8, 10, 12]
    assert re.findall(r"\ntrain/loss +(\S+ \d+)", command("show", run.run_dir).stdout) == [
        "train/global_step 12"
    ]

    again = {"WANDB_RUN_ID": run.run_dir.name.rpartition("@")[2], "WANDB_RESUME": "must"}
    assert (
        "restarted at"
        in (
            errors := train(tmp_path, "ours", "with_transformers.py", "output/checkpoint-6", env=again).stderr
        )
        or "branches off" in errors
    )
    assert run.scalars("train/loss", axis="train/global_step") == losses
    assert boards(tmp_path, "board")[1][0]["train/loss"] == plain_board[0]["train/loss"]


def test_trl_with_its_completions(tmp_path):
    theirs, ours, run = both(tmp_path, "with_trl.py")
    assert_alike(theirs, ours)
    tables = [event for event in run.events() if isinstance(event, busylog.Table)]
    assert [(each.name, each.step, len(each.data)) for each in tables[:3]] == [
        ("completions", n, 4) for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_on_two_ranks(tmp_path, strategy):
    theirs, ours, run = both(tmp_path, "with_lightning.py", strategy)
    assert_alike(theirs, ours)
    assert [step for step, _ in run.scalars("train/loss")] == list(range(8))
    assert [event.name for event in run.events() if isinstance(event, busylog.Image)] == ["samples"] * 3


def test_accelerate_with_a_list_of_pictures(tmp_path):
    theirs, ours, run = both(tmp_path, "with_accelerate.py")
    assert_alike(theirs, ours)
    (pictures,) = (event for event in run.events() if isinstance(event, busylog.Image))
    assert (pictures.caption, run.hparams) == (["0: a cat", "1: a cat"], {"lr": 0.1})


def by_global_step(history):
    """The SDK reads event files at a pace of its own. So it may repeat rows, and their order is chance."""
    return {(name, row["global_step"]): row[name] for row in history for name in row if name != "_step"}


def test_stable_baselines_with_a_second_learn(tmp_path):
    theirs, ours, run = both(tmp_path, "with_sb3.py")
    assert_alike(
        theirs, ours, but=("history", "summary", "code")
    )  # The SDK skips a script in another folder.
    assert by_global_step(ours["history"]) == by_global_step(theirs["history"])
    assert [row["global_step"] for row in ours["history"]] == [64, 128, 192, 256, 320]
    assert ours["summary"].keys() == theirs["summary"].keys()
    assert ours["summary"].items() >= ours["history"][-1].items()
    plain_board, our_board = boards(tmp_path, "board/PPO_1")
    assert our_board == plain_board
    saved = {path.name for path in wandb_run(run.run_dir).files.rglob("*")}
    assert {"model.zip", "with_sb3.py"} <= saved and any("tfevents" in name for name in saved)
    assert run.summary["rollout/ep_rew_mean"].last_step == 320


def test_tensorboardx_synced(tmp_path):
    theirs, ours, run = both(tmp_path, "with_tensorboardx.py")
    assert_alike(theirs, ours, but=("history", "summary"))
    assert by_global_step(ours["history"]) == by_global_step(theirs["history"])
    assert ours["summary"] | {"_step": 0} == theirs["summary"] | {"_step": 0}
    plain_board, our_board = boards(tmp_path, "board")
    assert our_board == plain_board
    assert run.scalars("mean_reward") == [(step, step) for step in range(0, 40, 10)]


@pytest.mark.parametrize(
    ("form", "statuses"), [("block", "finished failed finished"), ("bare", "finished finished")]
)
def test_a_hydra_multirun_in_which_a_trial_fails(tmp_path, form, statuses):
    """With no block, the failed trial's run stays open, and the SDK gives it to the next trial."""
    for side in LAUNCHERS:
        train(tmp_path, side, "with_hydra.py", "-m", "+lr=2,1,3", f"+form={form}", code=1)
    runs = sorted(busylog.read_all(tmp_path / "ours"), key=lambda run: run.attempts[0].start)
    assert " ".join(run.status for run in runs) == statuses
    for run, folder in zip(runs, sorted((tmp_path / "plain/trials").iterdir()), strict=False):
        assert seen_by_wandb(run.run_dir) == seen_by_wandb(folder)
