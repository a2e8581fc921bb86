"""The real SDK: offline, or online against a stand-in for the service on loopback."""

import math

import numpy as np
import pytest
from support import scripts
from support.backends import wandb_run
from support.scripts import log, points
from support.wandb_server import serving

from busylog import Bus, HParams, Metrics, SubscriberError, Text, Video
from busylog.subscribers import WandB


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Holds no key, and shows anything that is written outside the run's folder."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def test_every_kind_of_event_arrives(run_dir, home, monkeypatch):
    monkeypatch.setenv("WANDB_NAME", "from the environment")
    logger = WandB(project="tests", tags=["a"], config={"path": run_dir, "api_key": "hunter2"})
    with Bus(run_dir, [logger], strict=True) as bus:
        bus.emit(HParams({"model": {"depth": 2, "width": 8}, "lr": 0.1}))
        bus.emit(Metrics({"early": 1.0}, 8000, wall_time=1234.5))
        bus.emit(Metrics({"late": 2.0, "loss": 3.0}, 0))
        bus.flush()
        bus.emit(Metrics({"late": 4.0, "a*b": math.nan, "step": 5.0, "_step": 6.0}, 0))
        bus.emit(Metrics({"loss": 7.0}, 2, axis="epoch"))
        bus.emit(Text("../../note", "<b>é</b>\n*"))
        bus.emit(Video("val/clip", np.zeros((2, 3, 16, 16))))
        bus.emit(HParams({"depth": 3}, name="model", metrics={"best": 0.5}))
    run = wandb_run(run_dir)
    assert (run.info.project, run.info.display_name, run.info.tags) == (
        "tests",
        "from the environment",
        ["a"],
    )
    assert (run.scalars("early"), run.scalars("late")) == ([(8000, 1)], [(0, 2), (0, 4)])
    assert (run.scalars("loss"), run.scalars("loss_epoch")) == ([(0, 3)], [(2, 7)])
    assert (run.scalars("step_step"), run.scalars("_step_step")) == ([(0, 5)], [(0, 6)])
    assert math.isnan(run.scalars("a\u2217b")[0][1])
    assert (run.step_metrics["loss_epoch"], run.rows[0]["_timestamp"]) == ("epoch", 1234.5)
    assert (run.config.pop("api_key"), logger.config["api_key"]) == ("***", "hunter2")
    assert run.config == {"model": {"depth": 3, "width": 8}, "lr": 0.1, "path": str(run_dir)}
    assert (run.summary["best"], run.exit_code) == (0.5, 0)
    assert "&lt;b&gt;é&lt;/b&gt;\n*</pre>" in (run.files / run.scalars("_/_/note")[0][1]["path"]).read_text()
    [stored] = (run_dir / "media").iterdir()
    assert (run.files / run.scalars("val/clip")[0][1]["path"]).read_bytes() == stored.read_bytes()
    assert [path for path in home.rglob("*") if path.is_file()] == []


def test_an_exception_marks_the_run_failed(run_dir):
    with pytest.raises(KeyError), Bus(run_dir, [WandB()]):
        raise KeyError
    assert wandb_run(run_dir).exit_code == 1


def test_a_live_run_is_used_and_left_open(run_dir):
    source = """
        import wandb
        run = wandb.init(dir=run_dir)
        with Bus(run_dir, [WandB(run=run)], strict=True) as bus:
            log(bus, range(3))
        run.log({"theirs": 1})
        log(Bus(run_dir, [WandB(run=run)]), range(3, 6))
    """
    run_dir.mkdir()
    scripts.run(source, run_dir)
    run = wandb_run(run_dir)
    assert (run.scalars("loss"), run.rows[3]["theirs"], len(run.ids)) == (points(range(6)), 1, 1)
    with pytest.raises(SubscriberError, match="not both"):
        WandB(run=object(), project="p")


def test_with_no_key_it_warns_once_and_goes_offline(run_dir, monkeypatch, warned):
    with serving(monkeypatch) as service:
        monkeypatch.delenv("WANDB_API_KEY")
        with Bus(run_dir, [WandB()], strict=True) as bus:
            log(bus, range(3))
    [warning] = warned()
    assert "no API key" in warning and "offline" in warning
    assert (wandb_run(run_dir).scalars("loss"), service.ids) == (points(range(3)), set())


def test_a_misspelt_option_is_named(run_dir, warned, impatient):
    assert "projet" in Bus(run_dir, [WandB(projet="p")]).close().problems[0]
    assert "projet" in warned()[0]


def test_reopening_continues_the_run_unless_the_environment_names_another(run_dir, monkeypatch):
    for steps, lr in ((range(3), 0.1), (range(3, 6), 0.2)):
        with Bus(run_dir, [WandB()], strict=True) as bus:
            bus.emit(HParams({"lr": lr}))
            log(bus, steps)
    run = wandb_run(run_dir)
    assert (run.scalars("loss"), run.config, len(set(run.ids))) == (points(range(6)), {"lr": 0.2}, 1)
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    Bus(run_dir, [WandB()], strict=True).close()
    assert wandb_run(run_dir).ids[-1] == "chosen"


def online_losses(service):
    return [(row["step"], row["loss"]) for row in service.rows if "loss" in row]


def test_online_it_has_a_url_resumes_and_rewinds(run_dir, monkeypatch, warned):
    with serving(monkeypatch) as service:
        with Bus(run_dir, [WandB(settings={"api_key": "1" * 40})], strict=True) as bus:
            log(bus, range(15))
            bus.emit(Metrics({"accuracy": 0.5}, 1, axis="epoch"))
            assert bus.flush().subscribers["WandB"].url.endswith(f"/team/project/runs/{min(service.ids)}")
            bus.set_status("interrupted")
        with Bus(run_dir, [WandB()], strict=True) as bus:
            bus.rewind(10)
            log(bus, range(10, 12))
            bus.flush()
    assert (online_losses(service), service.rewinds, len(service.ids)) == (points(range(12)), [9], 1)
    assert [row["_step"] for row in service.rows] == list(range(13))
    assert [row["accuracy"] for row in service.rows if "accuracy" in row] == [0.5]
    assert warned() == []
    for path in (run_dir / "journal.busylog", run_dir / "cursors" / "WandB.cursor"):
        assert b"1" * 40 not in path.read_bytes()


def test_where_the_service_refuses_a_rewind_it_says_so_and_logs_on(run_dir, monkeypatch, warned):
    with serving(monkeypatch, allows_rewind=False) as service, Bus(run_dir, [WandB()], strict=True) as bus:
        log(bus, range(5))
        bus.rewind(3)
        log(bus, [3])
        bus.flush()
    assert online_losses(service) == points([0, 1, 2, 3, 4, 3])
    assert ["rewound points stay" in warning for warning in warned()] == [True]


def test_offline_it_says_once_that_it_cannot_rewind_and_only_if_that_matters(run_dir, warned):
    with Bus(run_dir, [WandB()], strict=True) as bus:
        log(bus, range(5))
        bus.rewind(5)
        bus.flush()
        assert warned() == []
        bus.rewind(3)
        log(bus, range(3, 5))
        bus.rewind(2)
    assert ["rewound points stay" in warning for warning in warned()] == [True]


def test_thinning_keeps_spikes_nan_and_the_last_value_and_says_so(run_dir, warned):
    odd = {150: 99.0, 420: -99.0, 777: math.nan}
    wandb = WandB(thin=1)
    wandb.flush_interval = 1000
    with Bus(run_dir, [wandb], strict=True) as bus:
        for step in range(1000):
            bus.emit(Metrics({"loss": odd.get(step, 1.0)}, step, wall_time=1 + step // 500))
        bus.emit(Metrics({"accuracy": 0.5}, 0, axis="epoch"))
    run = wandb_run(run_dir)
    assert str(run.scalars("loss")) == str(
        [(150, 99), (420, -99), (499, 1), (500, 1), (777, math.nan), (999, 1)]
    )
    assert (run.scalars("accuracy"), run.summary["busylog/thinned"]) == ([(0, 0.5)], 994)
    assert ["thinned" in warning for warning in warned()] == [True]


def test_an_ascii_locale_changes_neither_names_nor_paths(tmp_path, home):
    source = """
        assert sys.getfilesystemencoding() == "ascii"
        import numpy
        logger = WandB(dir=Path("~", run_dir.name))
        os.chdir("/")
        with Bus(run_dir, [logger], strict=True) as bus:
            bus.emit(Text("\\u6587\\u672c", "\\u4f60\\u597d"))
            bus.emit(Image("\\u56fe\\u7247", numpy.zeros((8, 8))))
    """
    run_dir = tmp_path / "运行 [1]?#%41"
    scripts.run(source, run_dir, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    run = wandb_run(home / run_dir.name)
    text, image = (run.files / run.scalars(name)[0][1]["path"] for name in ("文本", "图片"))
    assert "你好" in text.read_text()
    assert image.read_bytes() == next(run_dir.glob("media/*.png")).read_bytes()
