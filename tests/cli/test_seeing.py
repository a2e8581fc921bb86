"""Texts, tables, media, tags and progress, as a terminal shows them."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
from support.backends import records
from support.scripts import command, log

import busylog
from busylog import Alert, Bus, Histogram, HParams, Image, Log, Metrics, Progress, Table, Text
from busylog.integrations import wandb
from busylog.tools import catalog
from busylog.tools.charts import figure
from busylog.tools.charts.request import Request


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(*arguments, **options):
    result = command(*arguments, **options)
    return " ".join((result.stdout + result.stderr).split())


def test_all_that_was_logged_is_listed_and_can_be_read():
    with Bus("run", []) as bus:
        for step in (0, 100, 700):
            bus.emit(Text("sample", f"line\n\x1b[2Jat {step}", step))
            bus.emit(
                Table(
                    "rollouts", [{"prompt": "p", "answer": "long\nanswer", "reward": 0.5}], step, append=True
                )
            )
            bus.emit(Image("../val/猫.x", np.zeros((2, 3, 8, 8)), step, caption=["one", "two"]))
        bus.emit(Histogram("spread", np.arange(5)))
        bus.emit(Log("hello"))
    listed = words("show", "run")
    for each in (
        "sample text 3 step 0 to 700",
        "rollouts table 3",
        "x image 3",
        "spread histogram 1",
        "log line: 1",
    ):
        assert each in listed
    assert command("show", "run", "-m", "sample").stdout == "step 700  sample\n    line\n    \\x1b[2Jat 700\n"
    rows = "step 100  rollouts\n    prompt  p\n    answer  long\n            answer\n    reward  0.5\n"
    assert command("show", "run", "-m", "rollouts", "--step", 100).stdout.startswith(rows)
    assert "The nearest: 100 and 700" in words("show", "run", "-m", "rollouts", "--step", 101, code=1)
    picture = r"run/media/val-x_step000700_\w{12}.png one run/media/\S+-1.png two"
    assert re.search(picture, words("show", "run", "-m", "*猫*"))
    assert re.search(picture, followed := words("tail", "run")) and "answer long answer" in followed
    fork = busylog.fork("run", "fork", step=100)
    assert (
        sorted(re.search(r"step(\d+)", each.name)[1] for each in fork.glob("media/*"))
        == ["000000"] * 2 + ["000100"] * 2
    )


def test_tags_change_no_status_and_stay_with_their_experiment():
    with Bus("runs/other", []) as bus:
        log(bus, range(3))
    with pytest.raises(KeyError), Bus("runs/a", []) as bus:
        log(bus, range(50))
        bus.flush()
        assert (
            words("tag", "runs/a", "baseline", "old", "--note", "before the fix")
            == "tags baseline, old note before the fix"
        )
        assert busylog.read("runs/a").status == "running"
        raise KeyError
    command("tag", "runs/a", "old", "--remove")
    assert "no tag 'old'" in words("tag", "runs/a", "old", "--remove", code=2)
    run = busylog.read("runs/a")
    assert (run.status, run.tags, run.note, len(run.attempts)) == (
        "failed",
        ("baseline",),
        "before the fix",
        1,
    )
    assert "baseline before the fix" in words("ls", "runs") and "tags baseline" in words("show", "runs/a")
    for test, expected in {"tag=base*": ["a"], "tag!=baseline": ["other"], "note=*fix": ["a"]}.items():
        assert [
            each["run"] for each in json.loads(command("ls", "runs", "--where", test, "--json").stdout)
        ] == expected
    with Bus("runs/a", []) as bus:
        log(bus, range(50))
    assert [busylog.read(each).tags for each in ("runs/a", "runs/a/earlier-1")] == [(), ("baseline",)]


def test_the_drop_in_has_the_same_tags():
    with wandb.init(id="a", tags=["first"], notes="why", group="sweep") as run:
        assert "first sweep why" in words("ls", "runs", "--where", "group=sweep")
        command("tag", "runs/a", "second")
        run.bus.flush()
        assert run.tags == ("first", "second")
        run.tags = ["second", "third"]
    assert (busylog.read("runs/a").tags, busylog.read("runs/a").note) == (("second", "third"), "why")
    sent = [list(each.run.tags) for each in records(run.bus.run_dir) if each.HasField("run")]
    assert ["first", "second"] in sent and sent[-1] == ["second", "third"]


def test_ls_gives_the_share_done_and_the_time_left():
    with Bus("runs/a", []) as bus:
        for step in range(1, 26):
            bus.emit(Progress("train", step, 100, wall_time=time.time() + 60 * step))
        bus.emit(Progress("val", 9, 10))
        bus.flush()
        (found,) = json.loads(command("ls", "runs", "--json").stdout)
        assert found["progress"]["share"] == 0.25 and found["progress"]["seconds_left"] == pytest.approx(
            75 * 60, rel=0.02
        )
        assert re.search(r"25%, 1.* left", words("ls", "runs"))
    assert "%" not in words("ls", "runs")


def make(folder, rows, **hparams):
    with Bus(folder, []) as bus:
        bus.emit(HParams(hparams))
        for step, values in rows:
            bus.emit(Metrics(values, step))


def charts(root, name="loss", over=()):
    entries = catalog.load(catalog.folders([root]), with_detail=False)
    return Request([name], None, (0, np.inf), False, 1, over).charts(entries)


def test_several_values_at_a_step_are_averaged_over_seeds(tmp_path):
    for seed in (0, 1):
        make(f"runs/{seed}", [(step, {"loss": value}) for step in range(3) for value in (100, 0)], seed=seed)
    assert charts(tmp_path, over=["seed"])[0].lines[0].y.tolist() == [50] * 3


@pytest.mark.parametrize(
    ("values", "is_flat"),
    [
        ([0.3, 0.1 + 0.2], True),
        ([1.0, 1 - 2**-24], True),
        ([10**9, 10**9 + 1], False),
        ([1.0, 1 + 1e-9], False),
    ],
)
def test_rounding_error_is_flat(tmp_path, values, is_flat):
    make("run", [(step, {"loss": values[step % 2]}) for step in range(4)])
    assert (len(set(charts(tmp_path)[0].lines[0].y)) == 1) == is_flat


def test_each_command_follows_links_once(tmp_path):
    with Bus("real/a") as bus:
        log(bus, range(2))
    (tmp_path / "tree").mkdir()
    for name, target in {"one": "real/a", "two": "real/a", "up": "tree"}.items():
        (tmp_path / "tree" / name).symlink_to(tmp_path / target)
    assert (
        len(json.loads(command("ls", "tree", "real", "--json").stdout))
        == len(busylog.read_all(["tree", "real"]))
        == 1
    )
    assert len(command("export", "tree/one", "tree/two", "real").stdout.splitlines()) == 3
    assert "finished" in words("why", "tree")
    command("import", "tree", "imported")
    assert len(busylog.read_all("imported")) == 1


def test_ticks_are_whole_and_legends_have_hparams_in_place_of_ids(tmp_path, monkeypatch):
    for lr in (0.0012345678901234, 0.1):
        with wandb.init(mode="local", config={"lr": lr, "same": 1}) as run:
            for _ in range(4):
                run.log(
                    {
                        "train/rewards/cats/mean": lr,
                        "train/rewards/cats/std": lr,
                        "train/loss": lr,
                        "train/reward": lr,
                    }
                )
    assert sorted(line.label for line in charts(tmp_path / "runs", "train/loss")[0].lines) == [
        "lr=0.001235",
        "lr=0.1",
    ]
    monkeypatch.setenv("COLUMNS", "140")
    assert " 0 1 2 3 step " in words("plot", "runs", "-m", "train/loss")
    listed = words("ls", "runs")
    assert (
        "train/reward:max" in listed
        and "std" not in listed
        and "0.001235 " in listed
        and "5678" not in listed
    )


def test_an_old_alert_says_when_and_json_has_no_packages():
    with Bus("run", []) as bus:
        bus.emit(Alert("old"))
    with Bus("run", []):
        assert re.search(r"alert \d{4}-\d\d-\d\d \d\d:\d\d, in attempt 1: old", words("show", "run"))
    assert ["packages" in words("show", "run", "--json", *more) for more in ([], ["--all"])] == [False, True]


def test_a_figure_finds_a_font_or_says_that_it_has_none(tmp_path, monkeypatch):
    from matplotlib import font_manager

    stix = font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [stix])
    assert figure._fonts_for("loss \u2a0f \u29bf") == (["DejaVu Sans", "STIXGeneral"], "")
    make("run", [(0, {"损失": 1})])
    assert "No installed font has 损失" in figure.save(charts(tmp_path, "损失"), tmp_path / "a.png")[0]


def test_a_fork_of_a_script_has_its_pictures_and_artifacts_but_not_its_death(monkeypatch, capfd):
    import wandb as sdk

    monkeypatch.delenv("WANDB_SILENT", raising=False)
    with pytest.raises(KeyError), wandb.init(id="a") as run:
        for step in range(3):
            run.log({"loss": step, "guesses": sdk.Table(["picture"], [[sdk.Image(np.zeros((4, 4)))]])})
            run.bus.emit(Alert(f"about {step}", step=step)), run.bus.emit(Alert("about the job"))
        raise KeyError
    assert not re.search("Symlinked|Adding directory", capfd.readouterr().err)
    assert "give wandb.init id='b'" in words("fork", "runs/a", "runs/b", "--step", 1)
    fork = busylog.read("runs/b")
    assert fork.why()["verdict"] == "It is a fork at step 1, and no job has continued it."
    assert [each.title for each in fork.events() if type(each) is Alert] == ["about 0", "about 1"]
    assert [Path(each).is_file() for each in fork.table("guesses").picture] == [True, True]
    assert len(list(fork.run_dir.glob("artifacts/*.json"))) >= 2
    assert re.search("<td[^>]*><figure><img", page := command("export", "runs/b", "-f", "html").stdout)
    assert "guesses/pictures" not in page
