"""A run folder of each released format, which every later release must open. Never rewrite one."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from support.backends import board, csv_scalars, wandb_run
from support.scripts import command, log, points

import busylog
from busylog import Bus
from busylog.integrations import wandb
from busylog.journal import format
from busylog.subscribers import Csv, TensorBoard


@pytest.fixture
def format_1(run_dir):
    return shutil.copytree(Path(__file__).parents[1] / "runs_by_format" / "1", run_dir)


def test_format_1_reads_whole(format_1):
    run = busylog.read(format_1)
    assert (run.status, run.hparams) == ("finished", {"lr": 0.1, "model": {"depth": 2}, "data": {"seed": 1}})
    assert (run.scalars("loss"), run.scalars("accuracy")) == (points(range(6)), points(range(2)))
    assert run.scalars("tokens") == [(step, 2**60 + step) for step in range(5)]
    (
        *_,
        timer,
        _,
        _,
        alert,
        line,
        progress,
        image,
        audio,
        histogram,
        table,
        averages,
        text,
        video,
        saved,
        final,
    ) = run.events()
    assert (line.message, line.level, progress.total, progress.values) == ("a line", 30, 2, {"loss": 1})
    assert (len(image.data), image.caption, audio.sample_rate) == (2, ["a", "b"], 8000)
    assert (histogram.data.counts, table.data, averages.values["val/mean"], averages.note) == (
        [1, 2],
        [[1]],
        2,
        "a note",
    )
    assert (alert.title, alert.level) == ("an alert", "warning")
    assert timer.span.host_seconds == timer.values["time"]
    assert (text.data, video.fps, video.data.suffix) == ("é *text*", 2, ".mp4")
    assert (saved.fields["path"], final.metrics, run.damage) == ("5.pt", {"best": 0.5}, [])


def test_format_1_resumes(format_1, warned):
    with Bus(format_1, [TensorBoard(), Csv()], strict=True) as bus:
        log(bus, [6])
    with board(format_1) as loaded:
        assert loaded.scalars()["loss"] == csv_scalars(format_1 / "metrics.csv")["loss"] == points(range(7))
        assert (len(loaded.images()), loaded.hparams()["data/seed"], warned()) == (3, 1, [])


def test_format_1_goes_back_to_a_checkpoint_of_its_own(format_1):
    state = {"run_id": "0d8244ed7abc", "session": "433ac1ba89d730cf", "number": 1}
    with Bus(format_1, [TensorBoard(), Csv()], strict=True) as bus:
        log(bus, [6])
        bus.flush()
        bus.load_state_dict(state | {"time": 1798219247.5107977, "steps": {"step": 7}})
        log(bus, [8])
    with board(format_1) as loaded:
        assert loaded.scalars()["loss"] == csv_scalars(format_1 / "metrics.csv")["loss"] == points(range(9))
    assert busylog.read(format_1).scalars("loss") == points(range(9))


def test_the_migration_survives_a_kill_at_any_byte(format_1):
    path = format_1 / format.FILE_NAME
    old = path.read_bytes()
    Bus(format_1, []).close()
    with Bus(format_1, []) as bus:
        log(bus, [6])
    new, start = path.read_bytes(), format.FILE_HEADER_SIZE
    assert (new[:start], new[start : len(old)]) == (format.file_header(), old[start:])
    for size in range(len(old), len(new)):  # The header is one write, which comes before any new frame.
        path.write_bytes(new[:size])
        run = busylog.read(format_1)
        assert (run.scalars("loss") in (points(range(6)), points(range(7))), run.damage) == (True, [])
        if size % 50 == 0:
            with Bus(format_1, []) as bus:
                log(bus, [7])
            assert (run.scalars("loss")[-1:], run.damage) == (points([7]), [])


@pytest.fixture
def format_2(run_dir):
    return shutil.copytree(Path(__file__).parents[1] / "runs_by_format" / "2", run_dir)


def test_format_2_reads_whole(format_2):
    run, tenth = busylog.read(format_2), 0.10000000149011612
    assert (run.status, run.hparams) == ("finished", {"lr": 0.1, "model": {"depth": 2}})
    *_, last, vector, averages, timer, text, image, reduced = run.events()
    assert repr(last.values) == repr({"loss": 2.5, "tokens": 2**60 + 5, "huge": 2**63 + 5, "single": tenth})
    assert vector.values == {"norm/a": tenth, "norm/b": 5, "norm/c": float("inf")}
    assert (averages.values["val/mean"], averages.note, timer.span.host_seconds) == (
        2,
        "a note",
        timer.values["time"],
    )
    assert (text.data, len(image.data), reduced.values, reduced.axis) == (
        "é *text*",
        1,
        {"accuracy": 0.5},
        "epoch",
    )
    assert (run.scalars("loss"), run.damage) == (points(range(6)), [])


def test_format_2_resumes_from_its_checkpoint(format_2):
    with Bus(format_2, [TensorBoard(), Csv(max_columns=6)], strict=True) as bus:
        bus.load_state_dict(json.loads((format_2 / "checkpoint.json").read_text()))
        log(bus, [4])
    with board(format_2) as loaded:
        assert loaded.scalars()["loss"] == csv_scalars(format_2 / "metrics.csv")["loss"] == points(range(5))
    assert len(busylog.read(format_2).scalars("norm/c")) == 4


@pytest.fixture
def with_features(tmp_path):
    """By 0.2.0: two attempts of the drop-in with a watcher, a guest that was taken in and one that was not.

    The SDK's own folder is left out. `events.jsonl` is what 0.2.0 read from the run.
    """
    source = Path(__file__).parents[1] / "runs_by_format" / "2-with-features"
    return shutil.copytree(source, tmp_path / "whole@abc")


def assert_begins_as_it_was_read(folder):
    stored = list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))
    events = list(busylog.read(folder).events())
    # The guest that was not taken in comes last until an owner takes it, which may be after that one's start.
    events = events[: len(stored) - 1] + [event for event in events if event.guest == "late"]
    for (kind, fields), event in zip(stored, events, strict=True):
        found = json.loads(msgspec.json.encode(event, enc_hook=lambda path: path.name))
        assert (type(event).__name__, {name: found[name] for name in fields}) == (kind, fields)


def test_format_2_with_features_reads_whole(with_features):
    assert_begins_as_it_was_read(with_features)
    run = busylog.read(with_features)
    assert (run.hparams, run.results, run.damage) == ({"lr": 0.1}, {"best": 0.25}, [])
    first, second = run.attempts
    assert (first.status, first.error, second.status) == ("failed", "KeyError: 'loss'", "finished")
    assert (second.command, "+# tuned" in second.diff.read_text()) == (["python", "train.py", "second"], True)
    assert run.scalars("val/accuracy", guest="evaluator") == [(2, 0.5)]
    assert run.scalars("test/accuracy", guest="late") == [(5, 0.75)]
    assert "grad_norm/0.weight" in command("show", with_features, "--all").stdout


def test_format_2_with_features_resumes_in_the_drop_in(with_features):
    options = {"dir": with_features.parent, "subscribers": [TensorBoard(), Csv()]}
    with wandb.init(id="abc", resume="allow", **options) as run:
        assert (run.step, dict(run.config)) == (6, {"lr": 0.1})
        run.log({"loss": 3.0})
    assert_begins_as_it_was_read(with_features)
    with board(with_features) as loaded:
        for found in (loaded.scalars(), csv_scalars(with_features / "metrics.csv")):
            assert (found["loss"], found["test/accuracy"]) == (points(range(7)), [(5, 0.75)])
    assert [row["loss"] for row in wandb_run(with_features).rows if "loss" in row] == [3]


@pytest.fixture
def format_3(run_dir):
    """A run that another replaced, which was then restarted with no call, and later given an hparam."""
    return shutil.copytree(Path(__file__).parents[1] / "runs_by_format" / "3", run_dir)


def test_format_3_reads_whole(format_3):
    old, run = busylog.read(format_3 / "earlier-1"), busylog.read(format_3)
    assert (old.status, old.hparams, old.scalars("loss")) == ("finished", {"lr": 9}, [(0, 9), (1, 9), (2, 9)])
    assert (run.status, run.hparams, len(run.attempts)) == ("failed", {"lr": 0.1, "note": "added"}, 3)
    assert (run.scalars("loss"), run.scalars("score"), run.damage) == (points(range(8)), [(5, 1)], [])


def test_format_3_resumes_from_its_checkpoint(format_3):
    with Bus(format_3, [TensorBoard(), Csv()], strict=True) as bus:
        bus.load_state_dict(json.loads((format_3 / "checkpoint.json").read_text()))
        log(bus, [4])
    assert csv_scalars(format_3 / "metrics.csv") == {"loss": points(range(5))}


def test_format_2_with_features_goes_back_to_its_checkpoint(with_features):
    with Bus(with_features, [Csv()], strict=True) as bus:
        bus.load_state_dict(json.loads((with_features / "checkpoint.json").read_text()))
    found = csv_scalars(with_features / "metrics.csv")
    assert (found["loss"], found["val/accuracy"]) == (points(range(3)), [(2, 0.5)])
    assert [step for step, _ in busylog.read(with_features).scalars("grad_norm/total")] == [0, 2]
