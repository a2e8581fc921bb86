"""Runs all that needs a GPU: the doctor, the demo, the CUDA tests and the GPU benchmarks.

It takes under 10 minutes, goes on past a failure, and writes gpu.json and gpu.md. It needs no network, and
busylog need not be installed. A wheel in `wheels/` stands in for a package that this Python lacks.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 570
BENCHMARKS = {
    "emit": 40,
    "usual": 120,
    "timer": 40,
    "graphed": 100,
    "gpu-bound": 100,
    "launch-bound": 100,
    "watched": 80,
    "reduce-overhead": 150,
}


class Stage(NamedTuple):
    arguments: list[object]
    seconds: float
    """Its own limit, so that one that hangs leaves time for the rest."""
    result: Path | None = None


def stages(scratch: Path, simulated: bool) -> dict[str, Stage]:
    """A later check that needs a GPU goes here, or among the tests marked `cuda` in these folders."""
    tests = ["-m", "cuda", "-q", "-rs", "-p", "no:cacheprovider", "-W", "default", "--tb=short"]
    found = {
        "doctor": Stage(["-m", "busylog", "doctor", "--json", scratch], 60),
        "demo": Stage(["-m", "busylog", "demo", scratch / "demo", "--epochs", 1 if simulated else 10], 60),
        "tests": Stage(
            ["-m", "pytest", *tests, ROOT / "tests/devices", ROOT / "tests/cli/test_doctor.py"], 150
        ),
        "collectives": Stage([ROOT / "benchmarks/gpu_ranks.py"], 60),
    }
    for name, seconds in BENCHMARKS.items():
        script, out = ROOT / "benchmarks/gpu_steps.py", scratch / f"{name}.json"
        found[name] = Stage([script, name, out, "--scale", 0.01 if simulated else 1], seconds, out)
    return found


def install_missing(wheels: Path, target: Path) -> list[str]:
    missing = []
    for wheel in sorted(wheels.glob("*.whl")):
        try:
            metadata.version(wheel.name.partition("-")[0])
        except metadata.PackageNotFoundError:
            missing.append(wheel)
    for wheel in missing:  # One by one, so that a wheel for another Python costs only itself.
        options = ["--quiet", "--no-index", "--no-deps", "--disable-pip-version-check", "--target", target]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=False)
    return [wheel.name for wheel in missing]


def run(stage: Stage, launcher: list[str], environment: dict[str, str], seconds: float) -> dict[str, Any]:
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        command = [sys.executable, *launcher, *map(str, stage.arguments)]
        process = subprocess.Popen(command, stdout=out, stderr=err, env=environment, start_new_session=True)
        try:
            outcome = "passed" if process.wait(max(seconds, 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0), err.seek(0)
        found = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        found |= {"stdout": out.read()[-50_000:], "stderr": err.read()[-50_000:]}
    with suppress(OSError, ValueError):
        found["result"] = json.loads(stage.result.read_text() if stage.result else found["stdout"])
    return found


def markdown(results: dict[str, dict[str, Any]], simulated: bool) -> str:
    checks = results.get("doctor", {}).get("result", {}).get("checks", {})
    lines = [f"{checks[name]['text']}." for name in ("gpus", "versions") if name in checks]
    lines += ["", "| Stage | Outcome |", "| --- | --- |"]
    lines += [f"| {name} | {found['outcome']} |" for name, found in results.items()]
    tables = [found["result"] for name, found in results.items() if name in BENCHMARKS and "result" in found]
    if simulated:
        lines += ["", "This ran on the simulated GPU, so there are no figures."]
    elif tables:
        lines += ["", "| Goal | Figure | |", "| --- | --- | --- |"]
        lines += [f"| {' | '.join(goal)} |" for table in tables for goal in table["goals"]]
        lines += ["", *(table["markdown"] for table in tables)]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or ROOT / "benchmarks/results")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--simulated", action="store_true", help="only show that it runs, with no GPU")
    parser.add_argument("--skip", nargs="+", default=[], choices=list(stages(Path(), False)))
    options = parser.parse_args()
    deadline, results = time.monotonic() + TOTAL_SECONDS, {}
    launcher = ["-m", "support.simulated_gpu"] if options.simulated else []
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheels = install_missing(options.wheels, Path(scratch, "packages"))
        paths = [ROOT, ROOT / "tests", Path(scratch, "packages"), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        for name, stage in stages(Path(scratch), options.simulated).items():
            if name in options.skip:
                continue
            found = run(stage, launcher, environment, min(stage.seconds, deadline - time.monotonic()))
            if name == "doctor" and found["outcome"] == "passed" and not found["result"]["gpus"]:
                print("torch sees no GPU here. With --simulated, this runs on the simulated one.")
                return 1
            print(f"{name}: {found['outcome']}, after {found['seconds']} s", flush=True)
            if found["outcome"] != "passed":
                print(found["stdout"][-1000:], found["stderr"][-1000:], sep="\n", flush=True)
            # Written after each stage, in case the machine is taken away.
            results[name] = found
            report = {"simulated": options.simulated, "wheels": wheels, "stages": results}
            (options.out / "gpu.json").write_text(json.dumps(report, indent=2))
            (options.out / "gpu.md").write_text(markdown(results, options.simulated), "utf-8")
    print(f"\n{markdown(results, options.simulated)}\nThis is gpu.md, beside gpu.json in {options.out}")
    return int(any(found["outcome"] != "passed" for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())
