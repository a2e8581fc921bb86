import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scripts

from busylog import Bus, Metrics
from busylog.cli import plot
from busylog.tools.charts.lines import Line, smoothed, thinned


@pytest.fixture
def charts(cli, monkeypatch):
    """What the command hands over to be drawn."""

    def call(*arguments):
        found = []
        monkeypatch.setattr(
            sys.modules[plot.callback.__module__], "_draw", lambda *each, **_: found.append(each[0])
        )
        cli("plot", *arguments)
        return found[0]

    return call


def test_one_spike_and_one_nan_in_a_long_curve_are_drawn_in_their_places(run_dir, cli, monkeypatch):
    with Bus(run_dir, []) as bus:
        for step in range(20_001):
            bus.emit(Metrics({"loss": {15_000: 9, 5001: math.nan}.get(step, 1)}, step))
    monkeypatch.setenv("COLUMNS", "90")
    title, top, *rest = cli("plot", "run").splitlines()
    marks = [at for at, character in enumerate(top[9:]) if character != " "]
    assert (title, marks, top[9 + 20]) == ("loss", [20, 59], "!")
    assert "1 value of loss NaN or infinite, from step 5,001" in rest[-1]


@given(st.lists(st.floats(allow_infinity=False), min_size=50, max_size=200), st.integers(1, 10))
def test_thinning_keeps_each_columns_extremes_and_gaps(values, columns):
    x, y = np.arange(len(values), dtype=float), np.array(values)
    kept = thinned(Line("", 0, x, y, x[np.isnan(y)]), 0, x[-1], columns)
    assert len(kept.x) <= 5 * (columns + 1) and np.array_equal(kept.y, y[kept.x.astype(int)], equal_nan=True)
    for column in range(columns + 1):
        whole, few = (ys[(xs * (columns / x[-1])).round() == column] for xs, ys in ((x, y), (kept.x, kept.y)))
        for pick in (np.fmin, np.fmax, np.maximum):
            assert np.array_equal(pick.reduce(whole), pick.reduce(few), equal_nan=True)


@pytest.mark.parametrize("count", [2, 3, 7, 1000])
def test_smoothing_is_a_centred_mean_that_a_huge_spike_doesnt_spoil(count):
    values = np.array([1, 2, 1e300, math.nan, *range(20), math.inf, 3])
    windows = [values[max(at - count // 2, 0) : at - count // 2 + count] for at in range(len(values))]
    means = [
        each[np.isfinite(each)].mean() if math.isfinite(own) else own
        for each, own in zip(windows, values, strict=True)
    ]
    assert smoothed(values, count) == pytest.approx(means, nan_ok=True)


def test_a_group_has_a_mean_and_a_band_over_runs_whose_steps_differ(sweep, charts):
    (chart,) = charts(
        "sweep", "-m", "val/loss", "--group-over", "seed", "--group-over", "*x*", "--steps", "2:9"
    )
    low, high = chart.lines
    assert (low.label, low.x.tolist()) == ("optim/lr=0.5 (3 runs)", list(range(2, 10)))
    assert low.y == pytest.approx([1.5 + (8 - step) / 2 for step in range(2, 9)] + [1.5])  # Two reach step 9.
    assert low.deviation == pytest.approx([1] * 7 + [0.5**0.5])
    assert len(high.bad_x) == 8 and high.y[0] == 14.5


def test_each_guest_has_a_line_of_its_own(run_dir, charts):
    Bus(run_dir, []).close()
    for name in "ab":
        with Bus.attach(run_dir, name=name) as guest:
            scripts.log(guest, range(3))
    lines = charts("run")[0].lines
    assert [(line.label, line.x.tolist()) for line in lines] == [
        (f"run [{name}]", [0, 1, 2]) for name in "ab"
    ]


def test_time_or_another_metric_as_x(run_dir, charts):
    with Bus(run_dir, []) as bus:
        for step in range(4):
            bus.emit(Metrics({"tokens": 100 * step}, 2 * step, wall_time=1 + 600 * step))
            bus.emit(Metrics({"loss": step}, 2 * step + 1, wall_time=301 + 600 * step))
        bus.emit(Metrics({"score": 1}, 0, axis="epoch", wall_time=151))
    by_step, by_time = charts("run", "-m", "loss", "-m", "score", "-x", "tokens")
    assert (by_step.lines[0].x.tolist(), by_time.lines[0].x.tolist()) == ([50, 150, 250], [25])
    assert by_step.notes == ["run: 1 value of loss with no tokens to go by"]
    (chart,) = charts("run", "-m", "loss", "-x", "time")
    assert (chart.x_label, np.diff(chart.lines[0].x).tolist()) == ("minutes", [10, 10, 10])


@pytest.mark.parametrize(
    "values",
    [
        [1],
        [0, 0],
        [math.nan],
        [-1.7e308, -1e300, 1e300, 1.7e308],
        [1, 1 + 1e-15],
        [5e-324, 1e-320],
        [1e-30, 1e30, -1],
    ],
)
@pytest.mark.parametrize("options", [[], ["--log"], ["--smooth", 2, "-x", "loss"]])
def test_any_numbers_are_drawn(run_dir, cli, values, options):
    with Bus(run_dir, [], provenance=False) as bus:
        for step, value in enumerate(values):
            bus.emit(Metrics({"loss": value}, step))
    has_no_x = math.isnan(values[0]) and "-x" in options
    output = cli("plot", "run", *options, code=int(has_no_x))
    assert ("no point to draw" if has_no_x else "└") in output
    assert ("too low for a log scale" in output) == ("--log" in options and min(values) <= 0)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_figures_keep_text_as_text(sweep, cli, tmp_path):
    for name in ("figure.svg", "figure.png"):
        cli("plot", "sweep", "-m", "*", "--group-over", "seed", "--log", "-o", name)
    assert r"[b]$x^$\x1b[2J" in (tmp_path / "figure.svg").read_text()
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert ".pdf, .png or .svg" in cli("plot", "sweep", "-o", "figure.doc", code=2)
    assert "Did you mean 'val/loss'?" in cli("plot", "sweep", "-m", "val/los", code=1)


def test_a_terminal_without_unicode(sweep, on_a_terminal):
    shown = on_a_terminal(80, "plot", "sweep", "-m", "val/acc", PYTHONIOENCODING="ascii")
    assert shown.isascii() and "***" in shown and "\\u" not in shown and "f: lr10.0-s2" in shown


def test_follow_waits_for_a_metric_and_ends_with_the_run(run_dir):
    command = [sys.executable, "-m", "busylog", "plot", run_dir, "-m", "loss", "--follow"]
    with Bus(run_dir, []) as bus:
        bus.flush()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert process.stderr.readline().startswith("Waiting")
        scripts.log(bus, range(3))
        scripts.hear(process, "loss")
        scripts.log(bus, [900])
    assert "800" in scripts.finished(process).stdout
