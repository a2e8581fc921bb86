"""What the drop-in for wandb does beyond the scripts that are compared with the SDK."""

import copy
import io
import json
import multiprocessing
import textwrap
import threading
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import PIL.Image
import pytest
import torch
from support.backends import board, records, wandb_run
from support.scripts import command, run
from support.waiting import wait_until
from support.wandb_server import serving

import busylog
from busylog import Bus, EventError, Metrics
from busylog.integrations import wandb
from busylog.integrations.wandb import _opening
from busylog.subscribers import TensorBoard, WandBCall
from busylog.testing import Recorder


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wandb.finish()


@pytest.fixture
def no_sdk(monkeypatch):
    """For tests of the journal and the folders, as the SDK takes seconds to start."""
    monkeypatch.setattr(_opening, "WandB", lambda **options: Recorder())


def logged(run, kind):
    run.bus.flush()
    return [event for event in busylog.read(run.bus.run_dir).events() if isinstance(event, kind)]


def pixels(path):
    with PIL.Image.open(path) as picture:
        return np.asarray(picture).tolist()


def test_runs_get_folders_of_their_own_and_resume_by_id(no_sdk, monkeypatch, warned):
    with wandb.init(name="../a b", config={"lr": 1, "depth": 2, "api_key": "k"}) as first:
        first.log({"loss": 1})
        first.log({"sample": "text"})
        first.summary.update({"best": "so far", "sizes": [1, 2], "done": False})
    with wandb.init(name="../a b") as second:
        assert (wandb.run, second.resumed) == (second, False)
    assert (wandb.run, {*Path("runs").iterdir()}) == (
        None,
        {Path(f"runs/a-b@{each.id}") for each in (first, second)},
    )

    monkeypatch.setenv("WANDB_RUN_ID", first.id)
    monkeypatch.setenv("WANDB_RESUME", "must")
    with wandb.init(name="renamed", config={"lr": 3}) as again:
        assert (again.resumed, again.step, again.summary["loss"], again.summary.best) == (
            True,
            2,
            1,
            "so far",
        )
        assert wandb.config.as_dict() == {"lr": 3, "depth": 2}
        assert [again.summary[name] for name in ("sample", "sizes", "done")] == ["text", [1, 2], False]
        again.log({"loss": 2})
    assert busylog.read(first.bus.run_dir).scalars("loss") == [(0, 1), (2, 2)]
    with pytest.raises(busylog.RunExistsError):
        wandb.init(resume="never")
    with wandb.init(resume_from=f"{first.id}?_step=0") as rewound:
        rewound.log({"loss": 3})
    assert (busylog.read(first.bus.run_dir).scalars("loss"), warned()) == ([(0, 1), (1, 3)], [])


def test_auto_resumes_only_a_run_that_did_not_finish(no_sdk, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", "elsewhere")
    with pytest.raises(KeyError), wandb.init(id=".@%", resume="auto") as first:
        raise KeyError("lost")
    assert first.bus.run_dir.parent == Path("elsewhere/runs").absolute()
    assert busylog.read(first.bus.run_dir).attempts[0].error == "KeyError: 'lost'"
    with wandb.init(resume=True) as second:
        assert (second.id, second.resumed) == (".@%", True)
    assert wandb.init(resume=True).id != first.id


def test_reinit_ends_the_run_or_starts_one_beside_it(no_sdk, warned):
    first, beside = wandb.init(config={"n": 1}), wandb.init(reinit="create_new", dir="other")
    second = wandb.init(reinit=True, config={"n": 2, "key": 0}, config_exclude_keys=["key"])
    beside.finish()
    assert wandb.init() is second and "still open" in warned()[0]
    assert (wandb.run, dict(wandb.config), busylog.read(first.bus.run_dir).status) == (
        second,
        {"n": 2},
        "finished",
    )
    with pytest.raises(busylog.BusylogError, match="finished"):
        first.log({"a": 1})


@pytest.mark.parametrize("how", [{"mode": "disabled"}, {"settings": {"mode": "disabled"}}])
def test_disabled_writes_nothing_and_the_script_still_runs(how, tmp_path):
    Path("config-defaults.yaml").write_text("depth: {value: 3}")
    with wandb.init(config=Namespace(lr=0.1), subscribers=[TensorBoard()], **how) as run:
        wandb.log({"loss": 2, "picture": wandb.Image(np.zeros((4, 4)))})
        wandb.summary["best"] = 1
        Path(run.dir, "model.pt").touch()
        wandb.save("config-defaults.yaml")
        wandb.log_artifact("config-defaults.yaml")
        assert (run.disabled, wandb.config.lr, wandb.config.depth, run.url) == (True, 0.1, 3, None)
        assert (run.summary["loss"], run.summary["best"]) == (2, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["config-defaults.yaml"]


def test_the_summary_reads_as_the_sdks_and_text_results_reach_every_view(no_sdk):
    for verdict in ("good", "=bad"):
        with wandb.init(config={"seed": verdict}, subscribers=[TensorBoard()]) as run:
            run.define_metric("val/*", summary="min,mean")
            for value in (4.0, 1.0, 7.0):
                run.log({"val/loss": torch.tensor(value), "loss": value, "phase": f"at {value}"})
            run.summary.update({"verdict": verdict, "api_key": "k" * 20}, best=(best := torch.ones(())))
            best += 1
            assert json.loads(json.dumps(dict(run.summary))) == {
                "_step": 2,
                "_runtime": ANY,
                "_timestamp": ANY,
                "val/loss": {"min": 1, "mean": 4},
                "loss": 7,
                "phase": "at 7.0",
                "verdict": verdict,
                "api_key": "k" * 20,
                "best": 1,
            }
    assert busylog.read(run.bus.run_dir).results == {"verdict": "=bad", "api_key": "***", "best": 1}
    with board(run.bus.run_dir) as loaded:
        assert "=bad" in loaded.texts()["verdict"][0][1]
    assert "=bad" in command("show", run.bus.run_dir).stdout
    table = command("ls", "runs", "--group-over", "seed", "--sort", "verdict").stdout
    assert "good" in table and "=bad" in table


def test_the_newest_value_wins_and_changes_in_place_are_kept(no_sdk, monkeypatch):
    with wandb.init(config={"optimizer": {"lr": 1}}) as run:
        run.summary.update({"best": 1, "nested": {"a": 1}})
        run.log({"best": 2, "inner": {"deep": {"value": 3}}, "when": Path("a")})
        run.summary["nested"]["b"] = 2
        run.config.optimizer["lr"] = 7
        copy.deepcopy(run.config).optimizer = "not the run's"
        assert (run.summary["best"], run.summary["inner"]) == (2, {"deep": {"value": 3}})
        run.summary["best"] = 4
        monkeypatch.setattr(run.bus, "flush", None)  # These must not wait.
        assert (run.summary["best"], run.summary.get("unset", 0)) == (4, 0)
    found = busylog.read(run.bus.run_dir)
    assert (found.hparams, found.results) == (
        {"optimizer": {"lr": 7}},
        {"best": 4, "nested.a": 1, "nested.b": 2},
    )


def test_a_forked_child_may_start_its_own_run_and_sigterm_keeps_the_last_saved_files(run_dir):
    script = """
        import multiprocessing
        from busylog.integrations import wandb

        def trial():
            with wandb.init(id="child"):
                wandb.log({"loss": 2})

        wandb._opening.WandB = lambda **options: Recorder()
        wandb.init(id="parent").log({"loss": 1})
        (child := multiprocessing.get_context("fork").Process(target=trial)).start()
        child.join()
        Path("out").mkdir()
        for version in "12":
            Path("new").write_text(version)
            Path("new").replace("out/last.pt")
            if version == "1":
                assert len(wandb.save("out")) == 1
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
    """
    run(script, run_dir, code=-15)
    assert [each.scalars("loss") for each in busylog.read_all("runs")] == [[(0, 2)], [(0, 1)]]
    assert Path("runs/parent/files/out/last.pt").read_text() == "2"


def test_an_event_that_the_sdk_refuses_does_not_repeat_those_before_it(impatient):
    with wandb.init() as run:
        run.alert("once", "")
        run.log({"loss": 1})
        run.bus.emit(WandBCall("define_metric", {"name": "*/*"}))
        run.log({"loss": 2})
        wait_until(lambda: run.bus.stats().subscribers["WandB"].errors > 1)
    assert sum(each.HasField("alert") for each in records(run.bus.run_dir)) == 1


def test_media_is_as_it_was_when_it_was_built(no_sdk):
    import matplotlib.pyplot as plt

    run, tensor = wandb.init(), torch.tensor([[0.0, 0.5], [1.0, 1.0]])
    PIL.Image.new("L", (2, 2), 9).save("same.png")
    plt.plot([1, 2])
    built = {
        "fractions": wandb.Image(tensor),
        "levels": wandb.Image(tensor.numpy() * 200),
        "normalised": wandb.Image(tensor * 4 - 2),
        "file": wandb.Image("same.png"),
        "figure": wandb.Image(plt),
        "three wide": wandb.Image(np.zeros((3, 5, 3), np.uint8)),
        "sizes": [wandb.Image(torch.ones(3, 3, 3)), wandb.Image(PIL.Image.new("L", (1, 2)), caption=7)],
        "clips": wandb.Video(torch.zeros(2, 3, 3, 4, 4), fps=2),
        "sounds": [wandb.Audio([0.0, 0.5], sample_rate=8000)] * 2,
        "page": wandb.Html(io.StringIO("<p>")),
    }
    plt.close()
    tensor.zero_()
    Path("same.png").unlink()
    run.log(built)
    images = {event.name: list(map(pixels, event.data)) for event in logged(run, busylog.Image)}
    assert images["fractions"] == images["normalised"] == [[[0, 128], [255, 255]]]
    assert (images["levels"], images["file"][0][0][0]) == ([[[0, 100], [200, 200]]], [9, 9, 9])
    assert np.shape(images["three wide"]) == (1, 3, 5, 3) and np.ptp(images["figure"]) == 255
    assert [np.shape(each) for each in images["sizes"]] == [(3, 3, 3), (2, 1, 3)]
    others = logged(run, (busylog.Video, busylog.Audio, busylog.Text))
    assert [event.name for event in others] == ["clips", "sounds/0", "sounds/1", "page"]


def test_a_sound_from_a_file_outlasts_the_file_and_leaves_no_copy(no_sdk, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    run = wandb.init()
    run.log({"samples": wandb.Audio([0.0, 0.5], sample_rate=8000)})
    contents = logged(run, busylog.Audio)[0].data.read_bytes()
    Path("sound.wav").write_bytes(contents)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    sound = wandb.Audio("sound.wav")
    Path("sound.wav").unlink()
    run.log({"file": sound})
    del sound
    assert list(temporary.iterdir()) == []
    assert logged(run, busylog.Audio)[1].data.read_bytes() == contents


def test_what_only_the_sdk_can_do_raises_at_init_and_names_the_way_round(no_sdk):
    with pytest.raises(wandb.NotCoveredError, match=r"Bus\.attach"):
        wandb.init(mode="shared")
    with pytest.raises(wandb.NotCoveredError, match="magic"):
        wandb.init(magic=True)


@pytest.mark.skipif(not version("wandb").startswith("0.32."), reason="other versions have other members")
def test_the_run_has_each_member_of_the_sdks(no_sdk):
    import wandb as sdk

    run = wandb.init()
    assert [name for name in dir(sdk.Run) if not name.startswith("_") and not hasattr(run, name)] == []
    assert isinstance(run, sdk.Run) and sdk.run is run
    assert (run.project, run.path) == (None, f"uncategorized/{run.id}")


def test_mistakes_raise_at_the_call(no_sdk):
    with pytest.raises(busylog.BusylogError, match=r"wandb\.init"):
        wandb.log({"a": 1})
    assert not hasattr(wandb, "config")
    for options in (
        {"mode": "ofline"},
        {"resume": "must"},
        {"id": "a/b"},
        {"project": "a#b"},
        {"tags": ["a", 1]},
        {"name": 1},
    ):
        with pytest.raises(busylog.ConfigError):
            wandb.init(**options)
    wandb.init()
    for call in (
        lambda: wandb.log([1]),
        lambda: wandb.log({"a": 1}, step=1.5),
        lambda: wandb.define_metric("*/loss"),
        lambda: wandb.define_metric("loss", summary="least"),
        lambda: wandb.alert("a", "b", level="LOUD"),
        lambda: wandb.save("../outside.txt"),
    ):
        with pytest.raises(EventError):
            call()
    for call in (  # The SDK's own code refuses these.
        lambda: wandb.log({"a": 1, "b": object()}),
        lambda: wandb.log({"a": wandb.Histogram(np.ones(3), num_bins=513)}),
        lambda: wandb.log_artifact(__file__, aliases=["epoch:1"]),
        lambda: wandb.log_artifact("missing.pt"),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
    assert logged(wandb.run, Metrics) == []


def test_errors_are_the_sdks_too(no_sdk):
    with pytest.raises(wandb.Error):
        wandb.log({"a": 1})
    with pytest.raises(wandb.UsageError):
        wandb.init(mode="ofline")
    with pytest.raises(wandb.Error), wandb.init() as run:
        run.define_metric("*/loss")
    with pytest.raises(wandb.Error):
        run.log({"a": 1})


def test_threads_get_a_step_each_and_a_watched_model_can_be_copied(no_sdk):
    run, model = wandb.init(), torch.nn.Linear(2, 1)
    threads = [threading.Thread(target=lambda: [run.log({"a": 1}) for _ in range(3000)]) for _ in range(3)]
    for start_or_join in ("start", "join"):
        for thread in threads:
            getattr(thread, start_or_join)()
    assert [event.step for event in logged(run, Metrics)] == list(range(9000))
    run.watch(model, log_freq=1)
    torch.save(model, io.BytesIO())
    for each in (copy.deepcopy(model), model):
        each(torch.ones(2)).backward()
    run.unwatch()
    model(torch.ones(2)).backward()
    assert sorted(event.name for event in logged(run, busylog.Histogram)) == [
        "gradients/bias",
        "gradients/weight",
    ]


def test_watch_follows_a_layer_that_is_lazy_or_is_unfrozen_later(no_sdk):
    run, model = (
        wandb.init(),
        torch.nn.Sequential(torch.nn.Linear(2, 2, False), torch.nn.LazyLinear(1, False)),
    )
    model[0].requires_grad_(False)
    run.watch(model, log_freq=1)
    for is_trained in (False, True):
        assert not model[0].weight.requires_grad
        model[0].requires_grad_(is_trained)
        model(torch.ones(2)).backward()
    names = [event.name for event in logged(run, busylog.Histogram)]
    assert names == ["gradients/1.weight", "gradients/1.weight", "gradients/0.weight"]


def test_alerts_are_printed_and_a_run_is_suggested_by_its_name(no_sdk, capfd):
    with wandb.init(name="wide", id="a") as run:
        run.log({"loss": 1})
        run.alert("Not finite", "in the first layer")
    printed = "".join(capfd.readouterr())
    assert "Not finite" in printed and "loss" not in printed
    with pytest.raises(busylog.JournalError, match=r"There is one in .*wide@a"):
        busylog.read("runs/wide")
    wandb.init(id="b", dir="other").finish()
    assert list(busylog.read_all([run.bus.run_dir, "other"]).summary().index) == ["runs/wide@a", "other/b"]


def log_from_a_child():
    wandb.log({"from the child": 1}, step=1)


def test_events_with_steps_of_their_own_are_whole_and_take_no_step_from_the_script(warned):
    with wandb.init() as run:
        model = torch.nn.Linear(1, 1, bias=False)
        watcher = run.bus.watch(model, every=1, modules=[])
        for step in range(6):
            run.log({"loss": step, "step": -1})
            watcher.emit(step)
            if step == 4:
                with Bus.attach(run.bus.run_dir, name="eval") as guest:
                    for checkpoint in range(3):
                        guest.emit(Metrics({"loss": 10 + checkpoint}, checkpoint))
                (child := multiprocessing.get_context("fork").Process(target=log_from_a_child)).start()
                child.join()
                run.bus.flush()
        run.bus.emit(Metrics({"accuracy": 1}, 7, axis="epoch"))
    found = wandb_run(run.bus.run_dir)
    assert [(row["_step"], row["loss"], row["step"]) for row in found.rows if "loss" in row] == [
        (n, n, -1) for n in range(6)
    ]
    assert found.scalars("loss_step") == [(0, 10), (1, 11), (2, 12)]
    assert [step for step, _ in found.scalars("weight_norm/weight")] == list(range(6))
    assert (found.scalars("from the child"), found.scalars("accuracy"), warned()) == ([(1, 1)], [(7, 1)], [])
    with Bus.attach(run.bus.run_dir) as guest:
        guest.emit(Metrics({"late": 1}, 0))
    assert warned()[0].endswith(f"Run: busylog sync {run.bus.run_dir}")


def test_online_a_row_arrives_without_the_next_and_a_job_resumes_on_another_machine(monkeypatch):
    settings = {"x_file_stream_transmit_interval": 1}
    with serving(monkeypatch) as service:
        with wandb.init(id="moved", resume="allow", config={"lr": 1}, settings=settings) as first:
            first.log({"loss": 0})
            wait_until(lambda: service.rows)
            assert first.url.endswith("/moved") and not first.resumed
            Path("model.pt").write_text("weights")
            first.log_artifact("model.pt", "model")
            first.log({"loss": 1})
        with wandb.init(id="moved", resume="must", dir="other") as second:
            assert (second.resumed, second.step) == (True, 2)
            second.log({"loss": 2})
    assert [(row["_step"], row["loss"]) for row in service.rows] == [(0, 0), (1, 1), (2, 2)]
    assert (service.artifacts, [*first.bus.run_dir.glob("artifacts/*/*")]) == (["model"], [])


def test_after_a_kill_sync_gives_the_run_that_the_script_meant(run_dir):
    script = """
        from busylog.integrations import wandb
        run = wandb.init(dir=run_dir, id="killed", project="p", tags=["t"], config={"lr": 1})
        for step in range(0, 30, 10):
            wandb.log({"loss": step, "phase": "train"}, step=step)
        Path("a.txt").write_text("kept")
        wandb.save("a.txt")
        wandb.log_artifact("a.txt", "kept")
        Path("a.txt").unlink()
        run.bus.flush(subscribers=False)
        os.system(f"pkill -KILL -P {os.getpid()}")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run(script, run_dir, code=-9)
    command("sync", folder := run_dir / "killed")
    found = wandb_run(folder)
    assert {(row["_step"], row["loss"], row["phase"]) for row in found.rows} == {
        (n, n, "train") for n in (0, 10, 20)
    }
    assert (found.config, found.info.project, [*found.info.tags]) == ({"lr": 1}, "p", ["t"])
    assert (found.files / "a.txt").read_text() == "kept"
    assert {each.artifact.name for each in records(folder) if each.HasField("artifact")} == {"kept"}


@pytest.mark.slow
def test_a_sweeps_trials_get_its_values_and_end_with_their_functions(run_dir, monkeypatch):
    script = """
        from busylog.integrations import wandb

        def train():
            wandb.init(config={"lr": 0, "steps": 2}, project="ignored")
            wandb.config.update({"lr": 5})
            wandb.log({"loss": 1 / wandb.config.lr})

        sweep = {"method": "grid", "parameters": {"lr": {"values": [0, 2]}}}
        wandb.agent(wandb.sweep(sweep, project="swept"), train, count=2)
    """
    with serving(monkeypatch) as service:
        service.trials = [{"one": {"lr": 0}, "two": {"lr": 2}}]
        run(script, run_dir)
    assert [(each.run_dir.name, each.status) for each in busylog.read_all("runs")] == [
        ("one", "failed"),
        ("two", "finished"),
    ]
    two = service.runs["two"]
    assert (two.config, two.sweep, two.rows[0]["loss"]) == ({"lr": 2, "steps": 2}, "sweep1", 0.5)


@pytest.mark.slow
def test_online_a_script_learns_the_runs_name_and_can_use_and_await_artifacts(run_dir, monkeypatch):
    script = """
        busylog.integrations.intercept()
        import wandb

        with wandb.init() as run:
            print(run.name, run.entity, run.project, run.url.endswith(run.id), run.id)
            print(run.use_artifact("file:v0").digest)
            Path("model.pt").write_text("weights")
            (artifact := wandb.Artifact("model", "model")).add_file("model.pt")
            artifact.save()
            print(artifact.wait().version, wandb.run is run)
    """
    with serving(monkeypatch) as service:
        result = run(
            "import busylog.integrations\n" + textwrap.dedent(script), run_dir, env={"WANDB_SILENT": "false"}
        )
    *facts, run_id, digest, version, is_open = result.stdout.split()
    assert (facts, digest, version, is_open) == (
        ["brisk-owl-1", "team", "project", "True"],
        "d",
        "v0",
        "True",
    )
    assert (service.used, service.artifacts) == ([run_id], ["model"])
    assert "View run at http://127.0.0.1" in result.stderr


def test_a_table_copies_its_tensors_and_may_mix_types(no_sdk):
    run, value = wandb.init(), torch.ones(())
    table = wandb.Table(("a",), ((each,) for each in (1, "two", value)))
    table.add_column("b", ["one", 2, None])
    value += 1
    run.log({"mixed": table})
    assert logged(run, busylog.Table)[0].data == [[1, "one"], ["two", 2], [1, None]]
