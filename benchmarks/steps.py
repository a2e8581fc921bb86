"""Time added to a training step by logging ten tensors at every step."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch
from method import Estimate, Table, in_rounds, opened, ratios
from torch import nn

Step = Callable[[], list[torch.Tensor]]
NAMES = [f"train/metric{index}" for index in range(10)]
CONTENDERS = [
    "nothing",
    "nothing, again",
    "busylog",
    "busylog + W&B",
    "busylog + W&B, thinned",
    "SummaryWriter",
    "SummaryWriter, 1 step in 50",
    "SummaryWriter on a thread",
    "wandb",
]


def _training(model: nn.Module, batch: torch.Tensor, optimizer: torch.optim.Optimizer) -> Step:
    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        output = model(batch)
        loss = output.float().square().mean()
        loss.backward()
        optimizer.step()
        return [loss.detach(), *output.detach().flatten()[:9].float().unbind()]

    return step


def cpu_step() -> Step:
    """Enough tiny layers to take 3 ms, so that the time goes in Python and in dispatch."""
    torch.set_num_threads(1)

    def build(depth: int) -> Step:
        model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.Tanh())))
        return _training(model, torch.randn(8, 16), torch.optim.SGD(model.parameters(), 1e-6))

    trial = build(30)
    seconds = np.median([_seconds(trial) for _ in range(100)])
    return build(round(30 * 0.003 / seconds))


def _seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def gpu_step(width: int, depth: int, batch: int, length: int, *, graphed: bool = False) -> Step:
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(depth)
    )
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=graphed)
    step = _training(model, torch.randn(batch, length, width, device="cuda", dtype=torch.bfloat16), optimizer)
    if not graphed:
        return step
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    return lambda keep=step: graph.replay() or outputs


def time_added(title: str, step: Step, scale: float, wait: Callable[[], None] = lambda: None) -> Table:
    """Blocks of about 0.6 s. Each ends by draining the logger, so no cost is hidden by putting it off."""
    for _ in range(10):
        step()
    wait()
    seconds = _seconds(lambda: ([step() for _ in range(10)], wait())) / 10
    count = max(round(0.6 * min(scale * 5, 1) / seconds), 4)
    with opened(CONTENDERS) as loggers:

        def measure(name: str) -> float:
            logger = loggers[name].logger
            log, start = logger.log, perf_counter()
            for number in loggers[name].take(count):
                log(dict(zip(NAMES, step(), strict=True)), number)
            wait()
            logger.drain()
            return (perf_counter() - start) / count

        rounds = in_rounds(CONTENDERS, max(int(20 * scale), 2) + 1, measure)
    baseline = np.array(rounds.pop("nothing")[1:])
    table = Table(f"Time added to {title} of {np.median(baseline) * 1000:.2f} ms", ["", "% added"])
    for name, found in rounds.items():
        table.data[name] = added = Estimate.of(100 * (found[1:] / baseline - 1))
        table.rows.append([name, added.text("+.1f")])
    return table


def cuda_emit(scale: float) -> Table:
    values = {name: torch.rand((), device="cuda") for name in NAMES}
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()
    cycles = int(10**8 * 0.2 / _seconds(lambda: (torch.cuda._sleep(10**8), torch.cuda.synchronize())))
    with opened(["busylog"]) as loggers:

        def measure(name: str) -> float:
            loggers["busylog"].logger.drain()
            if "behind" in name:
                torch.cuda._sleep(cycles)
            if "item" in name:
                return np.median([_seconds(lambda: [v.item() for v in values.values()]) for _ in range(50)])
            log = loggers["busylog"].logger.log
            return np.median([_seconds(partial(log, values, step)) for step in loggers["busylog"].take(50)])

        names = ["ten .item() calls, idle", "emit, idle", "emit, behind 200 ms of kernels"]
        results = in_rounds(names, max(int(15 * scale), 2) + 1, measure)
    return ratios(
        "Ten CUDA scalars", "µs", {name: np.array(found[1:]) * 1e6 for name, found in results.items()}
    )


def on_the_cpu(scale: float) -> list[Table]:
    return [time_added("a dispatch-bound CPU step", cpu_step(), scale)]


def on_the_gpu(scale: float) -> list[Table]:
    if not torch.cuda.is_available():
        return [Table("Time added to a GPU step", ["", "% added"], [["busylog", "not measured: no GPU"]])]
    workloads = {
        "a GPU-bound step": lambda: gpu_step(2048, 3, 8, 2048),
        "a launch-bound GPU step": lambda: gpu_step(256, 4, 16, 128),
        "a CUDA-graphed step": lambda: gpu_step(256, 2, 16, 128, graphed=True),
    }
    tables = [time_added(title, build(), scale, torch.cuda.synchronize) for title, build in workloads.items()]
    return [cuda_emit(scale), *tables]
