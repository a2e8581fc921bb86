"""What a long run costs to keep, to look at and to resume. It is written as real ones are, a step a frame."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from method import Table
from shapes import LAYERS, NORMS

import busylog
from busylog import Bus, HParams, Metrics, Vector
from busylog.cli.show import show
from busylog.runtime import dispatch
from busylog.subscribers import Csv, TensorBoard

NAMES = [f"train/metric{index}" for index in range(20)]
UNINDEXED_STEPS = 4500
"""Nearly the most that a killed job's index can lack."""


def _open(folder: Path) -> Bus:
    return Bus(folder, [TensorBoard(), Csv()], strict=True)


def _write(bus: Bus, steps: range) -> None:
    rows = np.random.default_rng(0).random((100, len(NAMES))).tolist()
    with mock.patch.object(dispatch, "_FRAME_BYTES", 1):
        for step in steps:
            bus.emit(Metrics(dict(zip(NAMES, rows[step % 100], strict=True)), step))
        bus.flush(None)


def _runs(root: Path, steps: int) -> Iterator[tuple[str, Path]]:
    """The crashed run is a copy from before its close, with the index and cursors of a while before."""
    run, earlier, crashed, last = (
        root / "run",
        root / "earlier",
        root / "crashed",
        min(UNINDEXED_STEPS, steps // 2),
    )
    with _open(run) as bus:
        bus.emit(HParams({"lr": 0.1}))
        _write(bus, range(steps - last))
    shutil.copytree(run, earlier, ignore=shutil.ignore_patterns("*.csv", "*tfevents*", "*.busylog"))
    with _open(run) as bus:
        _write(bus, range(steps - last, steps))
        shutil.copytree(run, crashed, ignore=shutil.ignore_patterns("*.index", ".*.part"))
    shutil.copytree(earlier, crashed, dirs_exist_ok=True)
    yield "closed", run
    yield "crashed", crashed


def _seconds(call: Callable[[], object]) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    call()
    return time.process_time() - cpu, time.perf_counter() - wall


def _restart(run: Path, steps: range) -> None:
    with _open(run) as bus:
        _write(bus, steps)


def _look_and_resume(run: Path, steps: int) -> dict[str, tuple[float, float]]:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        found = {
            "status": _seconds(lambda: busylog.read(run).status),
            "hparams": _seconds(lambda: busylog.read(run).hparams),
            "show": _seconds(lambda: show.main([str(run)], standalone_mode=False)),
            "one name": _seconds(lambda: busylog.read(run).scalars(NAMES[3])),
        }
    buses: list[Bus] = []
    found["reopening"] = _seconds(lambda: (buses.append(_open(run)), buses[0].flush(None)))
    found["rewinding ten steps"] = _seconds(lambda: (buses[0].rewind(steps - 10), buses[0].flush(None)))
    buses[0].set_status("interrupted")
    buses[0].close(None)
    found["a restart with no call"] = _seconds(lambda: _restart(run, range(steps - 20, steps - 10)))
    with (run / "metrics.csv").open("rb") as file:
        if not sum(1 for _ in file) - 1 == len(busylog.read(run).scalars(NAMES[0])) == steps - 10:
            raise RuntimeError("the rewound run is not whole")
    return found


def costs(scale: float) -> Table:
    table = Table("A run of 20 floats a step, with TensorBoard and CSV: CPU seconds (and on the clock)", [""])
    for steps in (max(int(30_000 * scale), 30), max(int(300_000 * scale), 300)):
        with tempfile.TemporaryDirectory() as root:
            for state, run in _runs(Path(root), steps):
                rounds = []
                for _ in range(max(int(3 * scale), 1)):
                    rounds.append(_look_and_resume(copy := shutil.copytree(run, Path(root, "copy")), steps))
                    shutil.rmtree(copy)
                figures = {
                    name: np.median([each[name] for each in rounds], axis=0).tolist() for name in rounds[0]
                }
                table.columns[1:], label = figures, f"{steps:,} steps, {state}"
                table.rows.append([label, *(f"{cpu:.3f} ({wall:.2f})" for cpu, wall in figures.values())])
                table.data[label] = figures
    return table


def sizes(scale: float) -> Table:
    table = Table("The journal's bytes for a value, at a step a frame", ["", "bytes"])
    events = {
        "a float32 Vector of 1,000": (1000, lambda step: Vector(LAYERS, NORMS, step)),
        "20 floats": (20, lambda step: Metrics(dict.fromkeys(NAMES, step / 7), step)),
    }
    for name, (width, event) in events.items():
        steps = max(int(5000 * scale), 1)
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(dispatch, "_FRAME_BYTES", 1):
            with Bus(folder, [], strict=True) as bus:
                for step in range(100_000, 100_000 + steps):
                    bus.emit(event(step))
            table.data[name] = size = Path(folder, "journal.busylog").stat().st_size / steps / width
        table.rows.append([name, f"{size:.1f}"])
    return table
