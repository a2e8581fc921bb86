"""The same scripts, on the real SDK and on the drop-in, give the same W&B run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import command
from support.wandb_runs import described, flat
from support.wandb_server import serving

import busylog

SCRIPTS = {path.stem: path.read_text() for path in Path(__file__).with_name("wandb_scripts").glob("*.py")}
IMPORTS = {"sdk": "import wandb\n", "ours": "from busylog.integrations import wandb\n"}
EACH_IN_ITS_FOLDER = """
import os, runpy, sys
for folder in sys.argv[1:]:
    os.chdir(folder)
    runpy.run_path("train.py", run_name="__main__")
    if sdk := sys.modules.get("wandb"):
        sdk.teardown()
"""


def train(root, side, names):
    staging = {f"WANDB_{name}_DIR": str(root / side / name) for name in ("DATA", "CACHE")}
    for name in names:
        (root / side / name).mkdir(parents=True)
        (root / side / name / "train.py").write_text(SCRIPTS[name].replace("import wandb\n", IMPORTS[side]))
    folders = [root / side / name for name in names]
    result = subprocess.run(
        [sys.executable, "-c", EACH_IN_ITS_FOLDER, *folders],
        capture_output=True,
        text=True,
        env=os.environ | staging,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("scripts")
    train(root, "sdk", SCRIPTS)
    return root, train(root, "ours", SCRIPTS)


def our_folder(root, name):
    (folder,) = (root / "ours" / name / "runs").iterdir()
    return folder


def test_each_script_gives_the_same_run_and_a_journal(trained):
    root, errors = trained
    for name in SCRIPTS:
        theirs, ours = described(root / "sdk" / name), described(our_folder(root, name))
        assert len(theirs["history"]) > 2
        for part in theirs:
            assert ours[part] == theirs[part], f"the {part} of {name}"
        assert theirs["config"] and theirs["summary"]
    assert [line for line in errors.splitlines() if "busylog" in line] == [
        "busylog: WandB: W&B ignores steps below its highest one, but the journal has them. "
        "To chart a second counter, log it and name it in define_metric(step_metric=...)"
    ]

    letters, bandit = (busylog.read(our_folder(root, name)) for name in ("language_model", "policy_gradient"))
    assert letters.run_dir.name.startswith("tiny-gpt@")
    assert letters.scalars("iter") == [(0, 0), (1, 10), (2, 20), (3, 30)]
    best = letters.summary["val/loss"].min
    assert letters.results == {
        "best_val_loss": best,
        "verdict": "it learns",
        "sizes": "[16, 8]",
        "converged": 0,
    }
    assert bandit.scalars("too_late") == [(2, 1)]
    shapes = busylog.read(our_folder(root, "image_classifier"))
    assert len(described(shapes.run_dir)["pictures in tables"][0]) == 2
    assert (shapes.status, shapes.hparams["optimizer"]) == ("failed", {"name": "sgd"})

    command("sync", bandit.run_dir, "--to", "wandb", "-o", "id=again")
    next(bandit.run_dir.glob(f"wandb/*-{bandit.run_dir.name}/*.wandb")).unlink()
    again, theirs = described(bandit.run_dir), described(root / "sdk" / "policy_gradient")
    for part in ("history", "config", "definitions", "tags"):
        assert again[part] == theirs[part], f"the {part} of a replay"


@pytest.mark.slow
def test_online_the_service_gets_the_same_history_config_and_summary(tmp_path, monkeypatch):
    seen = {}
    for side in IMPORTS:
        with monkeypatch.context() as patch, serving(patch) as service:
            train(tmp_path, side, ["language_model", "policy_gradient"])
        seen[side] = {}
        for name, run in zip(("language_model", "policy_gradient"), service.runs.values(), strict=True):
            (files,) = (tmp_path / side / name).rglob("wandb/run-*/files")
            seen[side][name] = [[flat(row, files) for row in run.rows], run.config, flat(run.summary, files)]
    assert seen["ours"] == seen["sdk"]
    assert "charts/episodic_return.max" in seen["sdk"]["policy_gradient"][2]
