"""The benchmarks run. Their figures are never judged here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gpu
import gpu_steps
import pytest

FOLDER = Path(gpu.__file__).parent


@pytest.mark.slow
def test_a_few_faults_take_no_row_from_the_drop_in():
    command = [sys.executable, FOLDER / "kills.py", "--faults", "5", "--seed", "1", "--only", "drop-in"]
    assert re.search(r"drop-in's [1-9][\d,]* safe rows", subprocess.check_output(command, text=True))


@pytest.mark.slow
def test_a_few_faults_lose_and_double_nothing():
    command = [sys.executable, FOLDER / "kills.py", "--faults", "5", "--seed", "1", "--only", "ranks"]
    assert re.search(r"guests' [1-9][\d,]* safe points", subprocess.check_output(command, text=True))


@pytest.mark.slow
def test_the_speed_benchmarks_run(tmp_path):
    command = [sys.executable, FOLDER / "speed.py", "--scale", "0.01", "--out", tmp_path]
    output = subprocess.check_output(command, text=True)
    assert all(
        title in output
        for title in (
            "usual loop",
            "after a step",
            "p99.9",
            "through close",
            "CPU step",
            "GPU",
            "video",
            "pandas",
        )
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latency.png", "speed.json", "steps.png"]


@pytest.mark.slow
def test_the_drill_runs():
    output = subprocess.check_output([sys.executable, FOLDER / "drill.py", "--jobs", "4"], text=True)
    assert re.search(r"Right in [1-4] of 4", output)


@pytest.mark.slow
def test_the_rank_benchmark_runs():
    command = [sys.executable, FOLDER / "ranks.py", "--ranks", "32", "--seconds", "1"]
    output = subprocess.check_output(command, text=True)
    assert "| 32 " in output and "missed" not in output


@pytest.mark.slow
def test_the_gpu_run_works_on_the_simulated_gpu_and_gives_no_figure(tmp_path):
    command = [sys.executable, FOLDER / "gpu.py", "--simulated", "--out", tmp_path, "--skip", "tests"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    stages, page = (
        json.loads((tmp_path / "gpu.json").read_text())["stages"],
        (tmp_path / "gpu.md").read_text(),
    )
    assert list(stages) == ["doctor", "demo", "collectives", *gpu_steps.BENCHMARKS]
    assert "on cuda" in stages["demo"]["stdout"]
    assert ("no figures" in page, "%" in page, "µs" in page) == (True, False, False)
    real_page = gpu.markdown(stages, simulated=False)
    assert len(re.findall(r"\| (met|missed|within the noise) \|", real_page)) == 8


def test_the_gpu_run_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    stages = {
        "fails": gpu.Stage(["-c", "raise KeyError('why')"], 60),
        "hangs": gpu.Stage(["-c", "import signal; signal.pause()"], 0.1),
        "passes": gpu.Stage(["-c", "pass"], 60),
    }
    monkeypatch.setattr(gpu, "stages", lambda scratch, simulated: stages)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--out", str(tmp_path)])
    assert gpu.main() == 1
    found = json.loads((tmp_path / "gpu.json").read_text())["stages"]
    assert [each["outcome"] for each in found.values()] == ["failed", "ran out of time", "passed"]
    assert "why" in found["fails"]["stderr"]
