"""A run folder of each released format, which every later release must open. Never rewrite one."""

import json
import shutil
from pathlib import Path

import pytest
from support.backends import board, csv_scalars
from support.scripts import log, points

import busylog
from busylog import Bus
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
    assert (new[:start], new[start : len(old)]) == (format.file_header(2), old[start:])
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
