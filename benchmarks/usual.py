"""The loop that the manual teaches: a timed loader, a timer and ten tensors at every step.

A real step leaves a logger's code out of the caches, so a call costs several times what it does back to back.
"""

import io
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from time import perf_counter, process_time, thread_time
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from loggers import Wandb, Writer, tensorboard_scalars, wandb_rows
from method import Estimate, Table, in_rounds
from torch import nn

import busylog
from busylog import Bus, Metrics
from busylog.devices import finding
from busylog.devices.slots import Device, Pinned
from busylog.integrations import wandb as drop_in
from busylog.subscribers import Console, Csv, TensorBoard, WandB

Train = Callable[[], torch.Tensor]
Loop = Callable[[range], None]
NOTHING, OURS, WITH_WANDB = "nothing", "busylog", "busylog with W&B too"


def training(device: str, depth: int = 16) -> Train:
    torch.set_num_threads(1)
    model = nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(128, 128), nn.GELU())))
    optimizer, batch = torch.optim.AdamW(model.to(device).parameters()), torch.randn(32, 128, device=device)

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        return loss

    return train


def _scalars(count: int, device: str = "cpu") -> dict[str, torch.Tensor]:
    return {f"metric{index}": torch.rand((), device=device) for index in range(count)}


@contextmanager
def _unlogged(folder: Path, train: Train, device: str) -> Iterator[Loop]:
    def loop(steps: range) -> None:
        for _ in steps:
            train()

    yield loop


@contextmanager
def _in_busylog(folder: Path, train: Train, device: str, *more: busylog.Subscriber) -> Iterator[Loop]:
    others = _scalars(9, device)
    with Bus(folder, [TensorBoard(), Csv(), Console(file=io.StringIO()), *more], strict=True) as bus:

        def loop(steps: range) -> None:
            for step in bus.timed(steps, "time/data"):
                with bus.timer("time/step", step):
                    loss = train()
                bus.emit(Metrics({"loss": loss, **others}, step))
            bus.flush(None)

        yield loop


@contextmanager
def _in_a_peer(kind: type[Writer | Wandb], folder: Path, train: Train, device: str) -> Iterator[Loop]:
    """A peer has no timer, so the script has to wait for the device and read the clock."""
    others, logger = _scalars(9, device), kind(folder)
    wait = torch.cuda.synchronize if device == "cuda" else bool

    def loop(steps: range) -> None:
        asked = perf_counter()
        for step in steps:
            began = perf_counter()
            loss = train()
            wait()
            values = {"time/data": began - asked, "time/step": perf_counter() - began, "loss": loss.item()}
            logger.log(values | {name: value.item() for name, value in others.items()}, step)
            asked = perf_counter()
        logger.drain()

    yield loop
    logger.close()


_LOOPS: dict[str, Callable[..., Any]] = {
    NOTHING: _unlogged,
    OURS: _in_busylog,
    WITH_WANDB: lambda *given: _in_busylog(*given, WandB()),
    "SummaryWriter": lambda *given: _in_a_peer(Writer, *given),
    "wandb": lambda *given: _in_a_peer(Wandb, *given),
}


def _is_whole(name: str, folder: Path, steps: int) -> bool:
    has_board = name in (NOTHING, "wandb") or tensorboard_scalars(folder) == 12 * steps
    return has_board and (name not in (WITH_WANDB, "wandb") or wandb_rows(folder) >= steps)


def _others_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def whole_loop(scale: float, device: str = "cpu", seconds: float = 10, rounds: int = 5) -> Table:
    """CPU time outside the steps, as a share of the steps' own. The machine's drift hardly moves that.

    Each block has a logger of its own, so that an idle one never counts against another. It is long enough
    for the loggers' own periodic work, and it ends with a drain.
    """
    bare, in_steps = training(device, 16 if scale >= 0.1 else 1), 0.0
    wait = torch.cuda.synchronize if device == "cuda" else bool

    def train() -> torch.Tensor:
        nonlocal in_steps
        began = thread_time()
        loss = bare()
        in_steps += thread_time() - began
        return loss

    def clocks() -> np.ndarray:
        wait()
        return np.array([perf_counter(), in_steps, thread_time(), process_time()])

    warm_up = max(int(50 * min(scale, 1)), 2)
    for _ in range(2):
        began = perf_counter()
        [train() for _ in range(warm_up)], wait()
    count = max(int(seconds * min(scale, 1) * warm_up / (perf_counter() - began)), 2)

    def measure(name: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            with _LOOPS[name](Path(folder), train, device) as loop:
                loop(range(warm_up))
                # Asking after other processes takes time, so that stays outside this one's clocks.
                others, before = _others_seconds(), clocks()
                loop(range(warm_up, warm_up + count))
                clock, steps, caller, process = clocks() - before
                others = _others_seconds() - others
            if not _is_whole(name, Path(folder), warm_up + count):
                raise RuntimeError(f"{name} lost part of what it was given")
        return [*(100 * np.array([process - steps, caller - steps, others]) / steps), clock / count]

    found = in_rounds([*_LOOPS], max(round(rounds * scale), 1), measure)
    results = {name: np.array(each).T for name, each in found.items()}
    table = Table(
        f"The usual loop on {device}: % added to a step of {np.median(results[NOTHING][3]) * 1000:.1f} ms",
        ["", "the trainer's process", "of that, the caller", "other processes", "on the clock"],
    )
    for name, (*shares, clock) in results.items():
        table.data[name] = figures = list(
            map(Estimate.of, [*shares, 100 * (clock / results[NOTHING][3] - 1)])
        )
        table.rows.append([name, *(each.text(".2f") for each in figures[:3]), figures[3].text("+.1f")])
    return table


class _Elsewhere(torch.Tensor):
    """Claims to be on a device. With `_FreeDevice`, all that is left of a call is the host's Python."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, device = False, torch.device("xpu", 7)


class _FreeDevice(Device):
    selected, is_capturing, prepare_reader = nullcontext, bool, bool

    def pin(self, size: int) -> Pinned:
        return Pinned((memory := torch.zeros(size, dtype=torch.uint8)).numpy(), memory, None)

    def new_fence(self, timing: bool) -> Any:
        return SimpleNamespace(record=bool, query=lambda: True)

    def copy_scalars(self, slot: Any, tensors: Any) -> None:
        pass


def _calls(bus: Bus, run: Any) -> dict[str, tuple[Callable[[int], object], str]]:
    """Each call, and the one that it is compared with."""
    tensors = _scalars(10)
    floats = {name: value.item() for name, value in tensors.items()}
    nested, with_graph = {"train": floats}, {**tensors, "metric0": torch.rand((), requires_grad=True) * 2}
    elsewhere = {f"far/{name}": value.as_subclass(_Elsewhere) for name, value in tensors.items()}
    tracker, loader = bus.tracker(), iter(bus.timed(itertools.count(), "time/data"))

    def timer(step: int) -> None:
        with bus.timer("time/step", step):
            pass

    bare, flat, near = "a bare `tolist` of ten tensors", "ten floats", "ten CPU tensors"
    return {
        bare: (lambda step: [each.tolist() for each in tensors.values()], bare),
        near: (lambda step: bus.emit(Metrics(tensors, step, prefix="near")), bare),
        "one of them requiring grad": (lambda step: bus.emit(Metrics(with_graph, step, prefix="grad")), near),
        "in the drop-in's `log`": (lambda step: run.log(tensors), near),
        "in `tracker.update`": (lambda step: tracker.update(tensors), near),
        "with `reduce=`": (lambda step: bus.emit(Metrics(tensors, step, reduce="mean")), near),
        "on a device, with a free launch": (lambda step: bus.emit(Metrics(elsewhere, step)), near),
        flat: (lambda step: bus.emit(Metrics(floats, step, prefix="flat")), bare),
        "in a nested dict": (lambda step: bus.emit(Metrics(nested, step)), flat),
        "a timer on the host": (timer, flat),
        "an item of `timed`": (lambda step: next(loader), flat),
    }


def after_a_step(scale: float) -> Table:
    """Each call is timed alone, straight after a training step."""
    train, count, steps = training("cpu", 8), max(int(30 * min(scale * 5, 1)), 1), itertools.count()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(finding.known, {_Elsewhere.device: _FreeDevice()}))
        bus = stack.enter_context(Bus(Path(folder, "bus"), [], strict=True))
        calls = _calls(bus, run := stack.enter_context(drop_in.init(dir=folder)))
        run.bus.flush(None)

        def measure(name: str) -> float:
            call, spent = calls[name][0], []
            for step in itertools.islice(steps, count):
                train()
                began = perf_counter()
                call(step)
                spent.append(perf_counter() - began)
            return float(np.median(spent)) * 1e6

        results = {
            name: each[1:] for name, each in in_rounds([*calls], max(int(15 * scale), 1) + 1, measure).items()
        }
    table = Table("One call after a step: µs in the caller", ["", "µs", "ratio", "to"])
    for name, (_, other) in calls.items():
        time, ratio = Estimate.of(results[name]), Estimate.of(np.divide(results[name], results[other]))
        table.data[name] = time, ratio
        table.rows.append([name, f"{time.median:.0f}", ratio.text(".2f"), other])
    return table
