"""One table of scenarios, run with `TensorBoardLogger` and with `BusLogger`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.backends import board
from support.scripts import command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import busylog

STATUSES = {"ctrl_c": "interrupted", "sigterm": "interrupted", "exception": "failed"}
STATUSES |= {"tested_after_a_failure": "failed"}
QUICK = (
    "ddp_fork fabric fit_and_test resume_with_own_steps calls_before_fit pickling writer_calls "
    "hparams_with_metrics tuner a_new_folder_each_time two_loggers ctrl_c sigterm exception "
    "tested_after_a_failure a_test_that_fails watched"
)
NOT_THEIRS = ".*_final|(weight_norm|grad_norm|update_ratio|output_[a-z_]+)/"


def seen(folder):
    with board(folder / "run") as shown:
        scalars = shown.scalars()
        scalars = {name: points for name, points in scalars.items() if not re.match(NOT_THEIRS, name)}
        return {
            # Lightning repeats the epoch at a step with several calls, and busylog leaves the repeat out.
            "epochs": sorted(set(scalars.pop("epoch", []))),
            "scalars": {name: sorted(points) for name, points in scalars.items()},
            "texts": shown.texts(),
            "images": {name: [step for step, _ in found] for name, found in shown.images().items()},
            "has a graph": EventAccumulator(str(folder / "run")).Reload().Tags()["graph"],
            "checkpoints": sorted(path.relative_to(folder) for path in folder.rglob("*.ckpt")),
        }


@pytest.mark.parametrize(
    ("package", "scenarios"),
    [
        pytest.param("lightning", QUICK, id="lightning"),
        pytest.param("lightning", "ddp ddp_spawn", id="new processes"),
        pytest.param("pytorch_lightning", f"ddp {QUICK}", id="old name"),
    ],
)
@pytest.mark.slow
def test_tensorboard_shows_the_same_with_both_loggers(tmp_path, package, scenarios):
    script = Path(__file__).with_name("lightning_scenarios.py")
    result = subprocess.run(
        [sys.executable, script, package, *scenarios.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, "busylog:" in result.stderr) == (0, False), result.stderr
    if "fit_and_test" in scenarios:  # Lightning's own files can be imported.
        command("import", theirs := tmp_path / "fit_and_test" / "theirs" / "run", tmp_path / "imported")
        imported = busylog.read(tmp_path / "imported")
        assert imported.scalars("loss") == seen(theirs.parent)["scalars"]["loss"]
    for scenario in scenarios.split():
        ours, run = seen(tmp_path / scenario / "ours"), busylog.read(tmp_path / scenario / "ours" / "run")
        assert ours["scalars"] and ours == seen(tmp_path / scenario / "theirs"), scenario
        assert run.status == STATUSES.get(scenario, "finished"), scenario
        assert ("early" in run.hparams) == scenario.startswith(("ddp", "calls_before", "fabric")), scenario
        if scenario == "watched":  # The optimizer takes steps 0 to 3, each of two batches.
            assert run.scalars("grad_norm/layer.weight") == [(0, 2), (2, pytest.approx(2 * 0.6**2))]
            assert run.scalars("output_mean/layer") == [(0, 1), (2, pytest.approx(0.6**2))]
