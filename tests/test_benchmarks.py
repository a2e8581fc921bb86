"""The benchmarks run. Their figures are never judged here."""

import subprocess
import sys
from pathlib import Path

import kills

FOLDER = Path(kills.__file__).parent


def test_a_few_kills_lose_and_double_nothing():
    tally = kills.run(kills=10, seed=1)
    assert (tally.kills, tally.syncs >= 1) == (10, True)


def test_the_speed_benchmarks_run(tmp_path):
    command = [sys.executable, FOLDER / "speed.py", "--scale", "0.01", "--out", tmp_path]
    output = subprocess.check_output(command, text=True)
    assert all(title in output for title in ("p99.9", "through close", "CPU step", "GPU", "video", "pandas"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latency.png", "speed.json", "steps.png"]


def test_the_rank_benchmark_runs():
    command = [sys.executable, FOLDER / "ranks.py", "--ranks", "32", "--seconds", "1"]
    output = subprocess.check_output(command, text=True)
    assert "| 32 " in output and "missed" not in output
