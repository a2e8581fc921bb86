"""A run folder of each released format, which every later release must open. Never rewrite one."""

import shutil
from pathlib import Path

import pytest
from support.backends import board, csv_scalars
from support.scripts import log, points

import busylog
from busylog import Bus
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
