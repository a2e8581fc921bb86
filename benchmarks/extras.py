"""Video, the timer's error, start-up, and how costs grow."""

import compileall
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from time import perf_counter

import numpy as np
import steps
import torch
from method import Estimate, Table, in_rounds, ratios

import busylog
from busylog import Bus, Video
from busylog.subscribers import TensorBoard
from busylog.testing import RecordingBus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None


def video(scale: float) -> list[Table]:
    """The frames are smooth and moving, with a little noise."""
    count, rounds = max(int(64 * min(scale * 5, 1)), 2), max(int(7 * scale), 1)
    ramp = torch.arange(256) / 20
    waves = torch.sin(ramp + ramp[:, None] + torch.arange(count * 3).view(count, 3, 1, 1) / 3)
    floats = 0.5 + 0.45 * waves + 0.02 * torch.randn_like(waves)
    step, tables = steps.cpu_step(), []
    with tempfile.TemporaryDirectory() as folder, Bus(folder, [TensorBoard()], strict=True) as bus:
        bus.emit(Video("warm-up", floats))
        bus.flush()
        for frames in (floats, floats.mul(255).to(torch.uint8)):

            def call(name: str, frames: torch.Tensor = frames) -> float:
                start = perf_counter()
                _ = frames.clone() if name == "bare copy" else bus.emit(Video("clip", frames))
                seconds = perf_counter() - start
                bus.flush()
                return seconds * 1000

            title = (
                f"emit of a {count}x3x256x256 video of {str(frames.dtype).removeprefix('torch.')}, on the CPU"
            )
            tables.append(ratios(title, "ms", in_rounds(["bare copy", "emit"], rounds, call)))

        def mean_step(name: str) -> float:
            goal = bus.stats().subscribers["TensorBoard"].delivered + 1
            if name == "while encoding":
                bus.emit(Video("clip", floats))
            done, start = 0, perf_counter()
            while not done or (
                bus.stats().subscribers["TensorBoard"].delivered < goal
                and (name != "idle" or done < 200 * scale)
            ):
                step()
                done += 1
            return (perf_counter() - start) / done * 1000

        results = in_rounds(["idle", "while encoding"], 4 * rounds - 2, mean_step)
    return [*tables, ratios("A CPU step while that video is encoded as MP4 and GIF", "ms", results)]


def timer_error(scale: float) -> Table:
    """The same work under a timer, and between two synchronisations."""
    size = 4096 if DEVICE == "cuda" and scale >= 0.1 else 256
    matrix = torch.randn(size, size, device=DEVICE)

    def work(repeats: int) -> float:
        synchronize()
        start = perf_counter()
        for _ in range(repeats):
            matrix @ matrix
        synchronize()
        return perf_counter() - start

    repeats, outside = int(0.005 / (min(work(5), work(5)) / 5)) + 1, []
    with RecordingBus() as bus:
        for step in range(max(int(100 * scale), 3)):
            synchronize()
            start = perf_counter()
            with bus.timer("time", step, device=DEVICE):
                for _ in range(repeats):
                    matrix @ matrix
            synchronize()
            outside.append((perf_counter() - start) * 1000)
        timed = [seconds * 1000 for _, seconds in bus.recorded.scalars("time")]
    return ratios(f"A timer on the {DEVICE.upper()}", "ms", {"synchronised clock": outside, "timer": timed})


def _in_a_process(source: str, *arguments: object) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output(
            [sys.executable, "-c", source, folder, *map(str, arguments)], text=True
        )
    return list(map(float, output.split()))


_START = """
import sys, time
start = time.perf_counter()
import busylog
from busylog.subscribers import WandB
imported = time.perf_counter()
bus = busylog.Bus(sys.argv[1], [WandB()], strict=True)
print(imported - start, time.perf_counter() - imported)
bus.close()
"""


def start_up(scale: float) -> Table:
    compileall.compile_dir(Path(busylog.__file__).parent, quiet=1)  # As installing it does.
    found = np.array([_in_a_process(_START) for _ in range(max(int(7 * scale), 1))]) * 1000
    data = {"import busylog": Estimate.of(found[:, 0]), "Bus(...) with W&B": Estimate.of(found[:, 1])}
    return Table(
        "Start-up, in a fresh process",
        ["", "ms"],
        [[name, each.text(".0f")] for name, each in data.items()],
        data,
    )


_GROWTH = """
import sys, time
from pathlib import Path
from busylog import Bus, Metrics, read
from busylog.subscribers import TensorBoard
def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
events, keys = map(int, sys.argv[2:])
values = {f"train/metric{index}": index + 0.5 for index in range(keys)}
bus = Bus(sys.argv[1], [TensorBoard()], strict=True)
bus.flush()
idle, start = peak(), time.perf_counter()
for step in range(events):
    bus.emit(Metrics(values, step))
report = bus.close(None)
print((time.perf_counter() - start) / events / keys * 1e9, peak() - idle)
assert report.subscribers["TensorBoard"].delivered == sum(1 for _ in read(sys.argv[1]).events()) == events
"""


def growth(scale: float) -> Table:
    shapes = [(100_000, 10), (1_000_000, 10), (5_000, 1_000), (500, 10_000)]
    shapes = [(max(int(events * scale), 1), keys) for events, keys in shapes]
    results = in_rounds(shapes, max(int(3 * scale), 1), lambda shape: _in_a_process(_GROWTH, *shape))
    table = Table("Growth, through close", ["events", "keys", "ns a scalar", "peak MB above idle"])
    for (events, keys), found in results.items():
        table.data[f"{events} x {keys}"] = figures = [Estimate.of(column) for column in np.transpose(found)]
        table.rows.append([f"{events:,}", f"{keys:,}", *(each.text(",.0f") for each in figures)])
    return table


def lightning(scale: float) -> Table:
    """Ten tensors at every step of a tiny model, through `self.log` and round it."""
    import lightning

    from busylog.integrations.lightning import BusLogger

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    count = max(int(400 * scale), 4)

    class Model(lightning.LightningModule):
        def __init__(self, way: str) -> None:
            super().__init__()
            self.way, self.layer = way, torch.nn.Linear(8, 1)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            loss = self.layer(batch).square().mean()
            values = dict.fromkeys(steps.NAMES, loss.detach())
            {"nothing": len, "self.log_dict": self.log_dict, "self.logger.log": self.logger.log}[self.way](
                values
            )
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.01)

    def measure(way: str) -> float:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            logger = BusLogger(folder, [TensorBoard()], strict=True)
            quiet = dict.fromkeys(
                ["enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False
            )
            trainer = lightning.Trainer(logger=logger, max_epochs=1, log_every_n_steps=1, devices=1, **quiet)
            start = perf_counter()
            trainer.fit(Model(way), torch.utils.data.DataLoader(torch.randn(count, 8)))
            seconds = perf_counter() - start
            logger.close()
        return seconds / count * 1000

    results = in_rounds(["nothing", "self.log_dict", "self.logger.log"], max(int(7 * scale), 1), measure)
    return ratios(f"A Lightning step on the {DEVICE.upper()}, with ten tensors", "ms", results)
