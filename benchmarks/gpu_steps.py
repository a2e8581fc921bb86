"""The benchmarks that need a GPU, each with its goal. `gpu.py` runs each in a process of its own."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import extras
import inside
import msgspec
import numpy as np
import torch
from method import Estimate, Table, in_rounds, opened, ratios
from steps import NAMES, Step, seconds_of, time_added, training
from torch import nn

CONTENDERS = ["nothing", "nothing, again", "busylog", "busylog + W&B", ".item() alone", "SummaryWriter"]
_ITEM, _IDLE, _BEHIND = "ten .item() calls, idle", "emit, idle", "emit, behind 200 ms of kernels"
_NO_SLOWER = 1.1  # Allows for noise.


def _judge(table: Table, goal: str, found: Estimate, limit: float, form: str) -> None:
    verdict = "met" if found.high < limit else "missed" if found.low > limit else "within the noise"
    table.goals.append([goal, found.text(form), verdict])


def _transformer_step(width: int, depth: int, batch: int, length: int, *, graphed: bool) -> Step:
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(depth)
    )
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=graphed)
    step = training(model, torch.randn(batch, length, width, device="cuda", dtype=torch.bfloat16), optimizer)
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


def _step(kind: str, sizes: tuple[int, int, int, int], percent: float, scale: float) -> Table:
    step = _transformer_step(*(sizes if scale >= 0.1 else (64, 1, 2, 8)), graphed=kind == "CUDA-graphed")
    table = time_added(f"a {kind} step", step, 0.6 * scale, CONTENDERS, torch.cuda.synchronize)
    _judge(table, f"Under {percent:g}% added to a {kind} step", table.data["busylog"][1], percent, "+.2f")
    return table


def _emit(scale: float) -> Table:
    values = {name: torch.rand((), device="cuda") for name in NAMES}
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()
    cycles = int(10**8 * 0.2 / seconds_of(lambda: (torch.cuda._sleep(10**8), torch.cuda.synchronize())))
    with opened(["busylog"]) as loggers:
        checked = loggers["busylog"]

        def measure(name: str) -> float:
            checked.logger.drain()
            if name == _BEHIND:
                torch.cuda._sleep(cycles)
            if name == _ITEM:
                return np.median([seconds_of(lambda: [v.item() for v in values.values()]) for _ in range(50)])
            return np.median([seconds_of(partial(checked.logger.log, values, at)) for at in checked.take(50)])

        rounds = in_rounds([_ITEM, _IDLE, _BEHIND], max(int(15 * scale), 1) + 1, measure)
    results = {name: np.array(found[1:]) * 1e6 for name, found in rounds.items()}
    table = ratios("Ten CUDA scalars", "µs", results)
    _judge(table, "`emit` ÷ ten `.item()` calls, under a third", table.data[_IDLE][1], 1 / 3, ".2f")
    slowdown = Estimate.of(results[_BEHIND] / results[_IDLE])
    _judge(table, f"`emit` behind 200 ms of kernels ÷ idle, under {_NO_SLOWER}", slowdown, _NO_SLOWER, ".2f")
    return table


def _watched(scale: float) -> Table:
    table = inside.time_added((256, 4, 16, 128) if scale >= 0.1 else (16, 1, 2, 8), 0.4 * scale, "cuda")
    _judge(table, "`watch(every=100)` adds under 2%", table.data[inside.SPARSE][0], 2, "+.2f")
    _judge(table, "A measured step ÷ wandb's, under a half", table.data[inside.OURS][1], 0.5, ".2f")
    return table


BENCHMARKS: dict[str, Callable[[float], Table]] = {
    "emit": _emit,
    "timer": extras.timer_error,
    "graphed": partial(_step, "CUDA-graphed", (256, 2, 16, 128), 2),
    "gpu-bound": partial(_step, "GPU-bound", (2048, 3, 8, 2048), 0.5),
    "launch-bound": partial(_step, "launch-bound", (256, 4, 16, 128), 2),
    "watched": _watched,
}


def everything(scale: float) -> list[Table]:
    if not torch.cuda.is_available():
        return [Table("Time added to a GPU step", ["", "% added"], [["busylog", "not measured: no GPU"]])]
    return [benchmark(scale) for name, benchmark in BENCHMARKS.items() if name != "timer"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(BENCHMARKS))
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    result = BENCHMARKS[arguments.name](arguments.scale)
    arguments.out.write_bytes(msgspec.json.encode({"markdown": result.markdown(), **vars(result)}))
