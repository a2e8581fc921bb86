"""The `busylog` command, as a real process."""

import csv
import io
import json
import math
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas
import pytest
from support import scripts
from support.backends import board, board_scalars, csv_scalars, wandb_run
from support.scripts import command, log, points

from busylog import Bus, HParams, Metrics, Text, Video
from busylog.subscribers import Csv, TensorBoard


@pytest.fixture
def small_run(run_dir):
    with Bus(run_dir, []) as bus:
        bus.emit(HParams({"model": {"depth": 2}, "note": "[bold]\x1b[2J"}, metrics={"best": 0.75}))
        log(bus, range(200))
        bus.rewind(100)
        bus.emit(Metrics({"=odd\x1b": math.nan}, 1, axis="epoch"))
        bus.emit(Text("sample", "hi"))
        bus.emit(Video("clip", np.zeros((2, 3, 16, 16))))
    return run_dir


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("name", ["show", "tail", "export", "sync", "plot"])
def test_help_errors_and_exit_codes(name, tmp_path):
    assert f"{name} [OPTIONS] RUN" in command(name, "--help").stdout
    assert "Missing argument" in command(name, code=2).stderr
    assert "is not a busylog run" in command(name, tmp_path / "nowhere", code=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_tail_follows_a_live_run_until_it_ends(run_dir):
    arguments = [sys.executable, "-m", "busylog", "tail", run_dir, "-n", "2", "--every", "0"]
    with Bus(run_dir, []) as bus:
        log(bus, range(10_000))
        bus.flush()
        process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert [process.stdout.readline() for _ in "ab"] == [
            "step 9,998  loss 4999\n",
            "step 9,999  loss 5000\n",
        ]
        bus.rewind(2)
        log(bus, [2])
        assert [process.stdout.readline() for _ in "ab"] == ["rewound  to step 2\n", "step 2  loss 1\n"]
        log(bus, [3])
    assert (process.communicate(), process.returncode) == (("step 3  loss 1.5\n", "run finished\n"), 0)


def test_export(small_run, tmp_path):
    rows = list(csv.DictReader(io.StringIO(command("export", small_run).stdout)))
    assert [(int(row["step"]), float(row["value"])) for row in rows[:-1]] == points(range(100))
    assert (rows[-1]["name"], rows[-1]["axis"], rows[-1]["value"]) == ("'=odd\x1b", "epoch", "nan")

    command("export", small_run, "-o", tmp_path / "out.parquet")
    table = pandas.read_parquet(tmp_path / "out.parquet")
    assert list(zip(table.step, table.value, strict=True))[:-1] == points(range(100))

    lines = command("export", small_run, "-f", "jsonl").stdout.splitlines()
    events = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [event["type"] for event in events] == ["HParams", *["Metrics"] * 101, "Text", "Video"]
    assert (events[2]["values"], events[-3]["values"], events[-2]["data"]) == (
        {"loss": 0.5},
        {"=odd\x1b": "NaN"},
        "hi",
    )
    assert "--format" in command("export", small_run, "-o", tmp_path / "out.txt", code=2).stderr


def test_sync_finishes_what_close_named_and_then_changes_nothing(run_dir):
    source = """
        Csv.write = TensorBoard.write = lambda self, events: time.sleep(1000)
        bus = Bus(run_dir, [TensorBoard(), Csv(), WandB(project="late", settings={"x_nonsense": 1})])
        log(bus, range(10))
        bus.close(1)
    """
    assert f"To finish, run: busylog sync {run_dir}" in scripts.run(source, run_dir).stderr
    assert command("sync", run_dir).stdout.count("delivered 10 events") == 3
    expected = {"loss": points(range(10))}
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == expected
    assert (wandb_run(run_dir).scalars("loss"), wandb_run(run_dir).info.project) == (expected["loss"], "late")
    before = contents(run_dir)
    assert command("sync", run_dir).stdout.count("up to date") == 3
    assert contents(run_dir) == before


def test_sync_removes_what_a_kill_left_between_flushes(run_dir):
    source = """
        Subscriber.flush_interval = 1000
        bus = Bus(run_dir, [TensorBoard(), Csv()])
        log(bus, range(5))
        bus.flush()
        log(bus, range(5, 10))
        wait_until(lambda: all(figures.delivered == 10 for figures in bus.stats().subscribers.values()))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    command("sync", run_dir)
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(10))}
    assert "crashed" in command("show", run_dir).stdout


def test_sync_replays_a_whole_run_into_each_backend_once(small_run, tmp_path):
    replays = [["tensorboard"], ["csv", "-o", f"dir={tmp_path / 'out'}"], ["wandb", "-o", "project=p"]]
    for replay in replays:
        assert command("sync", small_run, "--to", *replay).stderr == ""
    with board(small_run) as loaded:
        assert (loaded.scalars()["loss"], list(loaded.images())) == (points(range(100)), ["clip"])
    assert csv_scalars(tmp_path / "out" / "metrics.csv") == {"loss": points(range(100))}
    assert (wandb_run(small_run).scalars("loss"), wandb_run(small_run).exit_code) == (points(range(100)), 0)
    before = contents(tmp_path)
    for replay in replays:
        assert "up to date" in command("sync", small_run, "--to", *replay).stdout
    assert contents(tmp_path) == before
    assert "it takes dir" in command("sync", small_run, "--to", "csv", "-o", "folder=x", code=2).stderr


def test_a_replay_gives_a_late_subscriber_the_start_too(run_dir):
    with Bus(run_dir, []) as bus:
        log(bus, range(5))
        bus.subscribe(Csv())
        log(bus, range(5, 10))
    command("sync", run_dir, "--to", "csv")
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(10))}


def test_sync_writes_only_inside_the_folder(run_dir, tmp_path):
    with Bus(run_dir, [Csv(dir=tmp_path / "outside"), TensorBoard(run_dir / "board")]) as bus:
        log(bus, range(3))
    moved = run_dir.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "outside")
    shutil.rmtree(moved / "board")
    (moved / "board").symlink_to(tmp_path)
    assert "link out of the run's folder" in command("sync", moved, code=1).stderr
    (moved / "board").unlink()
    assert "Csv: skipped" in command("sync", moved).stdout
    assert (list(tmp_path.iterdir()), board_scalars(moved / "board")) == ([moved], {"loss": points(range(3))})
