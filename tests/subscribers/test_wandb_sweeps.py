"""The SDK's real agents, against a stand-in for the service on loopback."""

import sys
from pathlib import Path

import pytest
from support import scripts
from support.wandb_server import serving

import busylog
from busylog import SubscriberError
from busylog.subscribers import WandB

EXAMPLE = Path(__file__).parents[2] / "examples" / "wandb_sweep.py"
AGENTS = """
    import runpy, wandb, wandb.agents.pyagent, wandb.wandb_agent
    wandb.agents.pyagent.Agent.HEARTBEAT_SLEEP_SECONDS = wandb.wandb_agent.Agent.POLL_INTERVAL = 0.1

    logger = WandB(project="overruled", config={"lr": 1.0, "depth": 3})  # One for all trials.
    def train():
        if os.environ["WANDB_RUN_ID"] == "live":
            wandb.init()
            assert wandb.config.lr == logger.config["lr"]
        with Bus(run_dir, [logger], strict=True) as bus:  # And one folder.
            bus.emit(HParams({"lr": logger.config["lr"]}))
            bus.emit(Metrics({"loss": logger.config["lr"], "is_apart": int(logger.process)}, 0))
            if os.environ["WANDB_RUN_ID"] == "failing":
                raise KeyError
    wandb.agent("team/swept/sweep1", function=train, count=2)
    from wandb.cli.cli import cli  # Older ones send all logging to a file from here on.
    cli(["agent", "--count", "1", "team/swept/sweep1"], standalone_mode=False)
"""


def test_each_trial_is_a_run_of_its_own_with_the_sweeps_values(run_dir, monkeypatch):
    monkeypatch.setenv("HOME", str(run_dir.parent))
    monkeypatch.delenv("WANDB_SILENT")
    with serving(monkeypatch) as service:
        service.trials = [{"live": {"lr": 1e-05}, "failing": {"lr": 0.5}}, {"command": {"lr": 0.25}}]
        service.sweep_config = {"command": [sys.executable, str(EXAMPLE)]}
        errors = scripts.run(AGENTS, run_dir).stderr
    found = {
        name: (run.project, run.sweep, run.config, run.summary.get("loss"), len(run.rows), run.exit_codes)
        for name, run in service.runs.items()
        if name
    }
    assert found == {
        "live": ("swept", "sweep1", {"lr": 1e-05, "depth": 3}, 1e-05, 1, [0]),
        "failing": ("swept", "sweep1", {"lr": 0.5, "depth": 3}, 0.5, 1, [1]),
        "command": ("swept", "sweep1", {"lr": 0.25, "steps": 10}, 0.25**10, 10, [0]),
    }, errors
    assert [service.runs[name].summary["is_apart"] for name in ("live", "failing")] == [0, 1]
    own = busylog.read(run_dir.parent / "runs" / "sweep" / "command")
    assert (own.status, own.scalars("loss")[0]) == ("finished", (0, 0.25))
    [warning] = [line for line in errors.splitlines() if "busylog:" in line]
    assert "earlier run is now" in warning
    assert [run.scalars("loss") for run in busylog.read_all(run_dir)] == [[(0, 0.5)], [(0, 1e-05)]]
    assert "runs/command" in errors and "Ignoring" not in errors and "locked" not in errors


def test_config_has_the_defaults_under_the_sweeps_values(tmp_path, monkeypatch):
    (tmp_path / "defaults.yaml").write_text("lr:\n  value: 0.1\nsizes:\n  value: [1, 2]")
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 1.0e-05")
    monkeypatch.chdir(tmp_path)
    loggers = [WandB(config="defaults.yaml"), WandB(config={"lr": 0.1, "sizes": [1, 2]})]
    monkeypatch.chdir("/")
    loggers[1].config["sizes"].clear()
    assert ([each.config for each in loggers], WandB().config) == ([{"lr": 0.1, "sizes": [1, 2]}] * 2, {})
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "trial.yaml"))
    assert [each.config for each in loggers] == [{"lr": 1e-05, "sizes": [1, 2]}] * 2
    (tmp_path / "trial.yaml").write_text("lr: 1")
    with pytest.raises(SubscriberError, match=r"trial\.yaml can't be read"):
        _ = WandB().config


def test_the_agent_overrules_an_argument_which_overrules_settings_and_variables(monkeypatch):
    def project_of(**options):
        return WandB(**options).declare_output()[1]["project"]

    monkeypatch.setenv("WANDB_PROJECT", "variable")
    settings = {"project": "settings"}
    assert project_of() == "variable"
    assert project_of(settings=settings) == "settings"
    assert project_of(settings=settings, project="argument") == "argument"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    assert project_of(settings=settings, project="argument") == "variable"
