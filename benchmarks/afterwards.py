"""What it takes to look at runs once they are over. Commands are timed as whole processes."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from method import Table, in_rounds, ratios
from steps import seconds_of

import busylog
from busylog import Bus, HParams, Metrics
from busylog.runtime import dispatch
from busylog.subscribers import TensorBoard

NAMES = ["val/loss", "val/accuracy", *(f"train/metric{index}" for index in range(8))]


def _write(folder: Path, steps: int, names: list[str], *subscribers: busylog.Subscriber) -> None:
    rows = np.random.default_rng(0).random((997, len(names))).tolist()
    with Bus(folder, subscribers, strict=True) as bus:
        bus.emit(HParams({f"setting{index}": index for index in range(30)}))
        for step in range(steps):
            bus.emit(Metrics(dict(zip(names, rows[step % 997], strict=True)), step))
        bus.flush(None)


def _command(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "busylog", *map(str, arguments)], text=True)


def commands(scale: float) -> Table:
    count, points = max(int(1000 * scale), 2), max(int(1_000_000 * scale), 100)
    lengths = (200, 100_000) if scale >= 0.1 else (200,)
    with tempfile.TemporaryDirectory() as scratch:
        root, calls = Path(scratch), {"`--version`, which only starts": ["--version"]}
        for steps in lengths:
            _write(root / str(steps), steps, NAMES)
            for number in range(count):
                shutil.copytree(root / str(steps), root / f"{steps}s" / str(number), copy_function=_link)
            calls[f"`ls` of {count:,} runs of {steps:,} steps"] = [
                "ls",
                root / f"{steps}s",
                "--sort",
                "val/loss:min",
            ]
            if len(_command(*calls[[*calls][-1]]).splitlines()) != count + 1:
                raise RuntimeError("ls left runs out")
        _write(root / "long", points, NAMES[:1])
        calls[f"`plot` of {points:,} points"] = ["plot", root / "long"]
        with mock.patch.object(dispatch, "_FRAME_BYTES", 1):
            _write(root / "slow", points, NAMES[:1])
        calls["The same, if they were written a step at a time"] = ["plot", root / "slow"]
        rounds = max(int(7 * scale), 1)
        found = in_rounds([*calls], rounds, lambda name: seconds_of(lambda: _command(*calls[name])))
    return ratios("Commands", "s", found)


def _link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)


def one_scalar(scale: float) -> list[Table]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def of(names: list[str], steps: int) -> Table:
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder), steps, names, TensorBoard())
            readers = {
                "busylog": lambda: busylog.read(folder).scalars(names[0]),
                "EventAccumulator": lambda: (
                    EventAccumulator(folder, {"scalars": 0}).Reload().Scalars(names[0])
                ),
            }
            if any(len(read()) != steps for read in readers.values()):
                raise RuntimeError("a reader left points out")
            found = in_rounds(
                [*readers], max(int(7 * scale), 1), lambda name: 1000 * seconds_of(readers[name])
            )
        return ratios(f"Reading one name of {len(names)}, over {steps:,} steps", "ms", found)

    return [of(names, max(int(20_000 * scale), 10)) for names in (NAMES[:1], NAMES)]
