"""One training is one run, however many writers, libraries and ranks log to it."""

import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support.backends import board, board_scalars, wandb_run
from support.scripts import ENVIRONMENT, command
from support.waiting import wait_until

import busylog

RUN = [sys.executable, "-m", "busylog", "run"]
TORCHRUN = ["--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
WRITER = "import os, sys, numpy as np, torch\nfrom torch.utils.tensorboard import SummaryWriter\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(source, *arguments, launcher=RUN, code=0):
    Path("train.py").write_text(WRITER + textwrap.dedent(source))
    result = subprocess.run(
        [*launcher, "train.py", *arguments], capture_output=True, text=True, env=os.environ | ENVIRONMENT
    )
    assert result.returncode == code, result.stderr
    return result


def runs():
    return {str(run.run_dir.relative_to(Path.cwd())): run for run in busylog.read_all(".")}


def shown(folder):
    with board(folder) as loaded:
        images = {
            tag: np.asarray(PIL.Image.open(io.BytesIO(found[0][1])).convert("RGB")).tolist()
            for tag, found in loaded.images().items()
        }
        return sorted(loaded.runs()), loaded.scalars(), loaded.texts(), images


def test_tensorboard_gets_the_same_from_several_writers():
    source = """
        class Own(SummaryWriter):
            def add_both(self, step):
                self.add_scalars("both/x", {"a": step, "b": torch.tensor(-1.0)}, step)

        train, val = Own(f"{sys.argv[1]}/train"), SummaryWriter(f"{sys.argv[1]}/val")
        train.add_text("note", "*a*")
        for step in range(3):
            train.add_scalar("loss", torch.tensor(step / 3), step)
            val.add_scalar("loss", str(step), np.int64(step))
            train.add_both(step)
        train.add_scalar("before", 1, -1)
        train.add_scalar("exact", 0.1, 1, new_style=True, double_precision=True)
        train.add_images("grid", torch.linspace(0, 1, 480).view(10, 3, 4, 4), 1)
        train.add_image_with_boxes("boxes", torch.zeros(3, 8, 8), torch.tensor([[0, 0, 2, 2]]))
        train.add_histogram("spread", np.linspace(-5, 5, 1000), 1)
        train.add_pr_curve("curve", torch.tensor([0, 1]), torch.tensor([0.2, 0.8]))
        train.add_hparams({"lr": 0.1}, {"best": 0.5}, run_name="trial")
        train.close()
        val.close()
        assert os.path.getsize(next(__import__("pathlib").Path(sys.argv[1], "val").glob("*tfevents*"))) > 150
    """
    train(source, "plain", launcher=[sys.executable])
    assert "busylog" not in train(source, "logs").stderr
    for part in ("train", "val", "train/both_x_b", "train/trial"):
        assert shown(f"logs/{part}") == shown(f"plain/{part}"), part
    ((name, run),) = runs().items()
    assert (name, run.status, run.hparams, run.results) == (
        "runs/logs",
        "finished",
        {"lr": 0.1},
        {"best": 0.5},
    )
    assert run.scalars("val/loss") == [(0, 0), (1, 1), (2, 2)]
    assert {"train/loss", "train/both_x_a/both/x", "train/exact"} <= set(run.names)


def test_a_restart_is_clean_and_a_sweeps_trials_are_apart():
    source = """
        for folder in sys.argv[3:]:
            writer = SummaryWriter(folder)
            for step in range(int(sys.argv[1]), int(sys.argv[2])):
                writer.add_scalar("loss", step + 1000 * int(sys.argv[1]), step)
        assert sys.argv[1] != "0"
    """
    train(source, "0", "30", "runs/a", "logs/b", code=1)
    assert {name: run.status for name, run in runs().items()} == {
        "runs/a": "finished",
        "runs/logs/b": "failed",
    }
    train(source, "20", "40", "logs/b")
    expected = [(step, step + 20_000 * (step >= 20)) for step in range(40)]
    assert runs()["runs/logs/b"].scalars("loss") == board_scalars("logs/b")["loss"] == expected


def test_no_call_waits_for_a_device():
    source = """
        import wandb
        from support.device import FAKE_PLACE, FakeDevice, on_device
        from busylog.devices import finding
        finding.known[FAKE_PLACE] = device = FakeDevice()
        device.paused = True
        wandb.init(id="quick", sync_tensorboard=True)
        writer = SummaryWriter("logs")
        writer.add_scalar("loss", on_device(1.0), 3)
        writer.add_scalars("both", {"a": on_device(2.0)}, 3)
        writer.add_image("picture", on_device(torch.ones(3, 4, 4)), 3)
        writer.add_histogram("spread", on_device(torch.ones(8)), 3)
        wandb.log({"own": on_device(4.0)})
        device.resume()
    """
    train(source, launcher=[*RUN, "--local"])
    (run,) = runs().values()
    assert [run.scalars(name)[0][1] for name in ("loss", "both_a/both", "own")] == [1, 2, 4]
    assert not list(run.run_dir.rglob("*.wandb")) and board_scalars("logs") == {"loss": [(3, 1)]}


@pytest.mark.parametrize("first", ["writer.add_text('args', '{}')", "writer.add_scalar('early', 1, 0)"])
def test_a_writer_that_begins_before_wandb_shares_its_run(first):
    source = f"""
        from busylog.integrations import intercept
        import wandb
        intercept()
        writer = SummaryWriter("logs")
        {first}
        wandb.init(id="shared", config={{"lr": 1}})
        for step in range(3):
            writer.add_scalar("reward", step, step)
            wandb.log({{"loss": step}})
        wandb.finish()
        writer.add_scalar("after", 1, 0)
        writer.close()
    """
    train(source, launcher=[sys.executable])
    (run,) = runs().values()
    assert (len(run.scalars("reward")), len(run.scalars("loss")), run.hparams) == (3, 3, {"lr": 1})
    assert [{key for key in row if key[0] != "_"} for row in wandb_run(run.run_dir).rows] == [{"loss"}] * 3
    assert {"reward", "after"} <= board_scalars("logs").keys()


def test_an_early_writer_leaves_resuming_and_other_experiments_alone():
    source = """
        import wandb
        SummaryWriter("logs").add_scalar("parameters", 5, 0)
        run = wandb.init(id=sys.argv[1], resume="allow")
        print(run.resumed, run.step)
        for step in range(3):
            wandb.log({"loss": step})
    """
    printed = [train(source, name, launcher=[*RUN, "--local"]).stdout for name in "aab"]
    assert printed == ["False 0\n", "True 3\n", "False 0\n"]
    assert {name: len(run.scalars("loss")) for name, run in runs().items()} == {"runs/a": 6, "runs/b": 3}


def test_a_restart_is_clean_if_wandb_is_imported_and_not_used():
    source = """
        import wandb
        writer = SummaryWriter("logs")
        for step in range(int(sys.argv[1]), int(sys.argv[2])):
            writer.add_scalar("loss", step + 1000 * int(sys.argv[1]), step)
        assert sys.argv[1] != "0"
    """
    train(source, "0", "30", code=1)
    train(source, "20", "40")
    expected = [(step, step + 20_000 * (step >= 20)) for step in range(40)]
    assert runs()["runs/logs"].scalars("loss") == board_scalars("logs")["loss"] == expected


def test_tensorboardx_writers_that_are_dropped_or_forked():
    source = """
        import multiprocessing, tensorboardX

        def child(writer, number):
            for each in (writer, tensorboardX.SummaryWriter("children")):
                for step in range(3):
                    each.add_scalar(f"child{number}", step, step)

        def train(seed):
            writer = tensorboardX.SummaryWriter(f"logs/{seed}")
            writer.add_scalar("loss", seed, 0)
            return writer

        train(0)
        writer, fork = train(1), multiprocessing.get_context("fork")
        children = [fork.Process(target=child, args=(writer, number)) for number in range(2)]
        [each.start() for each in children], [each.join() for each in children]
    """
    assert train(source).stderr == ""
    assert [runs()[f"runs/logs/{seed}"].scalars("loss") for seed in (0, 1)] == [[(0, 0)], [(0, 1)]]
    curves = {name: [(0, 0), (1, 1), (2, 2)] for name in ("child0", "child1")}
    assert (board_scalars("logs/1"), board_scalars("children")) == (curves | {"loss": [(0, 1)]}, curves)


def test_trials_are_set_up_as_on_the_sdk():
    source = """
        import json, pathlib, wandb
        wandb.setup(wandb.Settings(project="set-up", reinit=True))
        wandb.tensorboard.patch(root_logdir="logs")
        kept = []
        for name in "ab":
            run = wandb.init(id=name, config={"out": pathlib.Path("o"), "lr": [np.float32(0.5)]})
            run.summary["best"] = {}
            run.summary["best"]["loss"] = 1
            print(run.id, run.project, repr(run.group), json.dumps(run.config.items()))
            kept.append(SummaryWriter(f"logs/{name}"))
            kept[-1].add_scalar("loss", 1, 0)
        wandb.watch(model := torch.nn.Linear(1, 1), log_graph=True)
        model(torch.ones(1))
        wandb.unwatch(model)
        torch.save(model, "model.pt")
    """
    assert train(source, launcher=[sys.executable]).stdout.startswith(printed := train(source).stdout)
    assert printed.count("set-up") == 2
    for name in "ab":
        found = wandb_run(f"runs/{name}")
        assert found.rows[0][f"{name}/loss"] == 1 and list(found.files.rglob("*tfevents*"))


CLEANRL = """
    import gymnasium as gym
    {imports}

    class Blank(gym.Env):
        metadata, render_mode = {{"render_modes": ["rgb_array"], "render_fps": 4}}, "rgb_array"
        observation_space = action_space = gym.spaces.Discrete(1)
        reset = lambda self, **options: (0, {{}})
        step = lambda self, action: (0, 1.0, False, False, {{}})
        render = lambda self: np.zeros((16, 16, 3), np.uint8)

    wandb.init(config={{"seed": 1}}, sync_tensorboard=True, monitor_gym=True, save_code=True)
    writer = SummaryWriter("runs/ppo")
    writer.add_text("hyperparameters", "|seed|1|")
    env = gym.wrappers.RecordVideo(Blank(), "videos", episode_trigger=lambda episode: True)
    env.reset()
    for step in range(3):
        env.step(0)
        writer.add_scalar("charts/episodic_return", step, 100 * step)
    env.close()
    writer.close()
"""
DROP_INS = (
    "from busylog.integrations import wandb; from busylog.integrations.summary_writer import SummaryWriter"
)


@pytest.mark.slow
@pytest.mark.parametrize(("imports", "launcher"), [("import wandb", RUN), (DROP_INS, [sys.executable])])
def test_a_script_in_cleanrls_manner_is_one_run_with_its_videos_and_code(imports, launcher):
    train(CLEANRL.format(imports=imports), launcher=launcher)
    (run,) = runs().values()
    *curve, video = (found := wandb_run(run.run_dir)).rows
    assert [(row["global_step"], row["charts/episodic_return"]) for row in curve] == [
        (0, 0),
        (100, 1),
        (200, 2),
    ]
    assert (found.files / video["videos"]["path"]).stat().st_size and (
        found.files / "code/train.py"
    ).is_file()
    assert (found.config, run.hparams) == ({"seed": 1}, {"seed": 1})
    assert run.scalars("charts/episodic_return") == board_scalars("runs/ppo")["charts/episodic_return"]


@pytest.mark.slow
def test_the_real_sdk_gets_from_our_writer_what_it_gets_from_torchs():
    source = """
        import wandb
        if sys.argv[1] == "ours":
            from busylog.integrations.summary_writer import SummaryWriter
        wandb.init(sync_tensorboard=True, dir=sys.argv[1])
        writer = SummaryWriter(f"{sys.argv[1]}/logs")
        for step in range(3):
            writer.add_scalar("a/loss", step / 3, 10 * step)
            writer.add_image("picture", np.zeros((3, 4, 4), np.uint8), 10 * step)
        writer.close() if sys.argv[1] == "theirs" else None
        wandb.finish()
    """
    rows = {}
    for side in ("theirs", "ours"):
        train(source, side, launcher=[sys.executable])
        rows[side] = [
            (row["global_step"], row["a/loss"], row["picture"]["_type"]) for row in wandb_run(side).rows
        ]
    assert rows["ours"] == rows["theirs"] and len(rows["ours"]) == 3


def test_a_script_with_a_bus_of_its_own_runs_as_usual():
    source = """
        from busylog import Bus, Metrics
        from busylog.subscribers import WandB
        with Bus("runs/own", [WandB()]) as bus:
            bus.emit(Metrics({"loss": 1}, 5))
    """
    train(source)
    assert (list(runs()), wandb_run("runs/own").scalars("loss")) == (["runs/own"], [(5, 1)])


RANKS = """
    import time, wandb, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""


@pytest.mark.slow
def test_every_rank_logs_to_the_one_run():
    source = """
    wandb.init(id="all", config={"rank": rank})
    writer = SummaryWriter(f"logs/{rank}")
    for step in range(5):
        wandb.log({"loss": step + 10 * rank})
        writer.add_scalar("speed", rank, step)
        dist.barrier()
    wandb.finish()
    dist.barrier()
    writer.close()
    """
    train(RANKS + source, launcher=RUN + TORCHRUN)
    (run,) = runs().values()
    assert (run.status, run.hparams) == ("finished", {"rank": 0})
    assert [[value for _, value in run.scalars(name)] for name in ("loss", "rank1/loss")] == [
        [*range(5)],
        [*range(10, 15)],
    ]
    assert [row["loss"] for row in wandb_run(run.run_dir).rows] == list(range(5))
    assert [len(board_scalars(f"logs/{rank}")["speed"]) for rank in (0, 1)] == [5, 5]


@pytest.mark.slow
def test_ranks_with_only_writers_make_one_run():
    source = """
    writer = SummaryWriter("logs")
    for step in range(5):
        writer.add_scalar(f"speed{rank}", rank, step)
        dist.barrier()
    writer.close()
    dist.barrier()
    """
    train(RANKS + source, launcher=RUN + TORCHRUN)
    (run,) = runs().values()
    assert [len(run.scalars(name)) for name in ("speed0", "rank1/speed1")] == [5, 5]
    assert sorted(board_scalars("logs")) == ["speed0", "speed1"]


FAULT = """
    if rank == 0:
        wandb.init(id="job")
    for step in range(10**6):
        if rank == 0:
            wandb.log({"loss": step})
        elif os.path.exists("go"):
            FAULT
        time.sleep(0.01)
        dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise KeyError('batch')", "time.sleep(1000)"])
def test_why_names_a_rank_that_logs_nothing(fault):
    Path("train.py").write_text(WRITER + textwrap.dedent(RANKS + FAULT.replace("FAULT", fault)))
    with subprocess.Popen([*RUN, "--local", *TORCHRUN, "train.py"], stderr=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: list(Path().glob("runs/job/attempts/*.rank1")), 120)
            Path("go").touch()
            if "raise" in fault:
                assert (job.wait(), busylog.read("runs/job").status) == (1, "failed")
            wait_until(lambda: busylog.read("runs/job").why()["rank"] == 1, 120)
        finally:
            job.terminate()
    assert "rank 1" in (printed := command("why", "runs/job").stdout) and "train.py:" in printed
