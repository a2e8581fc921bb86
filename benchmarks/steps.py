"""Time added to a training step by logging ten tensors at every step."""

from collections.abc import Callable, Sequence
from time import perf_counter, process_time, thread_time

import numpy as np
import torch
from method import Estimate, Table, in_rounds, opened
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


def training(model: nn.Module, batch: torch.Tensor, optimizer: torch.optim.Optimizer) -> Step:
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
        return training(model, torch.randn(8, 16), torch.optim.SGD(model.parameters(), 1e-6))

    trial = build(30)
    seconds = np.median([seconds_of(trial) for _ in range(100)])
    return build(round(30 * 0.003 / seconds))


def seconds_of(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def time_added(
    title: str,
    step: Step,
    scale: float,
    contenders: Sequence[str] = CONTENDERS,
    wait: Callable[[], None] = lambda: None,
) -> Table:
    """Blocks of about 0.6 s. Each ends by draining the logger, so no cost is hidden by putting it off.

    A run drains once, and not twice a second, so the time before the drain is given too. The last figure is
    all this process's CPU time over that of the steps themselves, which the machine's drift hardly moves.
    """
    trials = max(round(10 * min(scale * 5, 1)), 1)
    for _ in range(2):  # The first is warm-up.
        seconds = seconds_of(lambda: ([step() for _ in range(trials)], wait())) / trials
    count = max(round(0.6 * min(scale * 5, 1) / seconds), 1)
    with opened(contenders) as loggers:

        def measure(name: str) -> tuple[float, float, float]:
            logger = loggers[name].logger
            log, start, used = logger.log, perf_counter(), process_time()
            training = 0.0
            for number in loggers[name].take(count):
                began = thread_time()
                values = dict(zip(NAMES, step(), strict=True))
                training += thread_time() - began
                log(values, number)
            wait()
            in_loop = perf_counter() - start
            logger.drain()
            return (perf_counter() - start) / count, in_loop / count, (process_time() - used) / training

        rounds = in_rounds(contenders, max(int(20 * scale), 1) + 1, measure)
    baseline = np.array(rounds.pop("nothing")[1:])
    title = f"Time added to {title} of {np.median(baseline[:, 0]) * 1000:.2f} ms"
    table = Table(title, ["", "% added", "% before the drain", "% CPU beside the step's own"])
    for name, found in rounds.items():
        table.data[name] = added = [Estimate.of(each) for each in (100 * (found[1:] / baseline - 1)).T]
        table.rows.append([name, *(each.text("+.1f") for each in added)])
    return table


def on_the_cpu(scale: float) -> list[Table]:
    return [time_added("a dispatch-bound CPU step", cpu_step(), scale)]
