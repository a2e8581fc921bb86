import itertools
import math
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import csv_rows, csv_scalars
from support.scripts import log, points

from busylog import Bus, Metrics
from busylog.subscribers import Csv
from busylog.subscribers.csv import order


@pytest.fixture
def bus(run_dir):
    with Bus(run_dir, [Csv()], strict=True) as bus:
        yield bus


def test_a_late_column_gives_one_header_and_empty_cells(bus, run_dir):
    log(bus, range(500))
    bus.flush()
    bus.emit(Metrics({"late": 7, "loss": 1.0}, 500))
    bus.flush()
    rows = csv_rows(run_dir / "metrics.csv")
    assert rows[:2] + rows[-2:] == [
        ["step", "loss", "late"],
        ["0", "0.0", ""],
        ["499", "249.5", ""],
        ["500", "1.0", "7"],
    ]
    assert len(rows) == 502


def test_a_closed_file_splits_a_step_only_for_repeats(bus, run_dir):
    for step, name, value in [(0, "a", 1), (0, "b", 2), (1, "a", 3), (1, "a", 4), (2, "a", 5), (0, "c", 6)]:
        bus.emit(Metrics({name: value}, step))
        bus.flush()
    bus.close()
    assert (run_dir / "metrics.csv").read_text() == "step,a,b,c\n0,1,2,6\n1,3,,\n1,4,,\n2,5,,\n"


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.floats(allow_nan=False), min_size=1),
            st.integers(0, 3),
            st.booleans(),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_every_value_is_kept_exactly_and_in_order_within_its_step(events):
    with tempfile.TemporaryDirectory() as folder:
        with Bus(folder, [Csv()]) as bus:
            for values, step, flush in events:
                bus.emit(Metrics(values, step))
                if flush:
                    bus.flush()
        found = csv_scalars(Path(folder, "metrics.csv"))
    for name in "abc":
        expected = [(step, values[name]) for values, step, _ in events if name in values]
        assert sorted(found.get(name, []), key=lambda p: p[0]) == sorted(expected, key=lambda p: p[0])


def closed_file(run_dir, script):
    """`a0` logs `a` at step 0, a capital is a guest's, and a bar ends an attempt. Values count from 0."""
    values = itertools.count()
    for attempt in script.split("|"):
        with Bus(run_dir, [Csv()], strict=True) as bus, Bus.attach(run_dir) as guest:
            for name, *digits in attempt.split():
                writer = guest if name.isupper() else bus
                writer.emit(Metrics({name.lower(): next(values)}, int("".join(digits))))
                writer.flush()
                bus.flush()
    return " ".join((run_dir / "metrics.csv").read_text().split()[1:])


@pytest.mark.parametrize(
    ("script", "rows"),
    [
        ("a0 a1 G4 a2 a3", "0,0, 1,1, 2,3, 3,4, 4,,2"),
        ("a0 G3 a1 a2 a3 a10", "0,0, 1,2, 2,3, 3,4,1 10,5,"),
        ("a0 a1 A4 a2 a3", "0,0, 1,1, 2,3, 3,4, 4,,2"),
        ("a0 G4 a1 b0 G2 a2 G1", "0,0,,3 1,2,6, 2,5,4, 4,,1,"),
        ("a0 G2 a1 | a2 a3", "0,0, 1,2, 2,3,1 3,4,"),
        ("G2 G3 a0 a1", "0,,2 1,,3 2,0, 3,1,"),
    ],
    ids=["ahead", "overtaken", "one name", "in any order", "resumed", "first"],
)
def test_a_closed_file_has_a_guests_steps_in_order(run_dir, script, rows):
    assert closed_file(run_dir, script) == rows


@pytest.mark.parametrize(
    ("script", "rows"),
    [
        ("a0 a1 a0 a1", "0,0 1,1 0,2 1,3"),
        ("a0 a4 a8 a6 a2", "0,0 4,1 8,2 6,3 2,4"),
        ("a0 a1 a2 a0 a1 b1 a2", "0,0, 1,1, 2,2, 0,3, 1,4,5 2,6,"),
        ("b0 a1 a2 b0 a1 a2", "0,0, 1,,1 2,,2 0,3, 1,,4 2,,5"),
        ("a0 G2 a1 a2 a0 G2 a1 a2", "0,0, 1,2, 2,3,1 0,4, 1,6, 2,7,5"),
        ("a0 a1 a0 a1 | G2 a1", "0,0, 1,1, 0,2, 1,3, 1,5, 2,,4"),
        ("G0 G1 G0 G1", "0,0 1,1 0,2 1,3"),
    ],
    ids=["epochs", "doubles back", "late name", "rare name", "with a guest", "resumed", "only a guest"],
)
def test_laps_stay_apart(run_dir, script, rows):
    assert closed_file(run_dir, script) == rows


def test_a_file_that_is_in_order_is_not_read_or_written_again(run_dir, monkeypatch):
    monkeypatch.setattr("busylog.subscribers.csv.file.in_order", None)
    assert closed_file(run_dir, "a0 G0 a1 a1 G2 | a3") == "0,0,1 1,2, 1,3, 2,,4 3,5,"


@pytest.mark.slow
def test_any_number_of_late_rows_are_put_in_order_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "_BYTES_AT_A_TIME", 20_000)
    count, expected, found = 30_000, 0, 0
    for step in range(count):
        expected = zlib.crc32(b"%d,1,2\n" % step, expected)
    lines = (form % step for form in (b"%d,,2\n", b"%d,1,\n") for step in range(count))
    tracemalloc.start()
    try:
        for chunk in order.in_order(lines, frozenset([1, 2]), tmp_path):
            found = zlib.crc32(chunk, found)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found, peak < 1_000_000, list(tmp_path.iterdir())) == (expected, True, [])


def test_nan_and_large_integers(bus, run_dir):
    bus.emit(Metrics({"nan": math.nan, "inf": -math.inf, "int": 2**63 + 1}))
    bus.flush()
    assert csv_rows(run_dir / "metrics.csv")[1] == ["0", "nan", "-inf", str(2**63 + 1)]


def test_each_axis_has_a_file_inside_the_folder(bus, run_dir):
    log(bus, range(2))
    bus.emit(Metrics({"loss": 0.5}, 3, axis="epoch"))
    bus.emit(Metrics({"loss": 0.5}, 3, axis="../up"))
    bus.close()
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(2))}
    assert csv_rows(run_dir / "metrics_epoch.csv") == [["epoch", "loss"], ["3", "0.5"]]
    assert csv_rows(run_dir / "metrics_..%2Fup.csv")[0] == ["../up", "loss"]


def test_names_stay_text(bus, run_dir):
    bus.emit(Metrics(dict.fromkeys(["=1+1", "@a", "-b", 'c,"d"', "e\nf", "g\rh", "step", "é"], 1)))
    bus.flush()
    bus.emit(Metrics({"late": 1}, 1))
    bus.close()
    header, *rows = csv_rows(run_dir / "metrics.csv")
    assert header == ["step", "'=1+1", "'@a", "'-b", 'c,"d"', "e\nf", "g\rh", "step_step", "é", "late"]
    assert [len(row) for row in rows] == [10, 10]


def test_someone_elses_file_is_kept(run_dir, warned):
    run_dir.mkdir()
    (run_dir / "metrics.csv").write_text("theirs")
    with Bus(run_dir, [Csv()]) as bus:
        log(bus, [1])
    assert (run_dir / "metrics.1.csv").read_text() == "theirs"
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points([1])}
    assert "metrics.1.csv" in warned()[0]


def test_a_file_saved_over_by_a_spreadsheet_is_written_again(bus, run_dir):
    log(bus, range(3))
    bus.flush()
    (run_dir / "metrics.csv").write_bytes(b"\xef\xbb\xbfstep;loss\r\n0;0\r\n")
    log(bus, range(3, 6))
    bus.close()
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(6))}


def test_runs_that_share_a_folder_keep_each_others_files(tmp_path):
    for name, step in (("a", 0), ("b", 0), ("a", 1)):
        with Bus(tmp_path / name, [Csv(dir=tmp_path / "shared")]) as bus:
            bus.emit(Metrics({name: 1}, step))
    assert csv_scalars(tmp_path / "shared" / "metrics.csv") == {"a": [(0, 1), (1, 1)]}
    assert csv_scalars(tmp_path / "shared" / "metrics.2.csv") == {"b": [(0, 1)]}
