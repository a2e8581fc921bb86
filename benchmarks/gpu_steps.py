"""The benchmarks that need a GPU, each with its goal. `gpu.py` runs each in a process of its own."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import extras
import inside
import msgspec
import numpy as np
import torch
import usual
from method import Estimate, Table, in_rounds, opened, ratios
from steps import NAMES, Step, seconds_of, time_added, training
from torch import nn
from torch._dynamo.utils import counters

import busylog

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


def _usual(scale: float) -> Table:
    table = usual.whole_loop(scale, "cuda", seconds=3, rounds=3)
    _judge(table, "The usual loop adds under 2% to a launch-bound step", table.data[usual.OURS][3], 2, "+.2f")
    return table


class _Graphed(inside.Watched):
    """Compiled into CUDA graphs. torch's compiler can't trace the simulated GPU, so there it stays eager."""

    def __init__(self, *setting: object, every: int, is_compiled: bool) -> None:
        super().__init__(*setting, every=every)
        if is_compiled:
            self.model.compile(mode="reduce-overhead")

    def log(self) -> None:
        super().log()
        torch.compiler.cudagraph_mark_step_begin()


def _reduce_overhead(scale: float) -> Table:
    """A replayed graph reuses its memory, so the watcher's values are compared with an eager model's."""
    sizes, every = ((256, 2, 16, 128), 3) if scale >= 0.1 else ((16, 1, 2, 8), 2)
    is_real = torch.version.cuda != "simulated"
    with tempfile.TemporaryDirectory() as root:
        trainings = {
            name: _Graphed(
                Path(root, name), sizes, "cuda", every=every, is_compiled=is_real and name != "eager"
            )
            for name in ("eager", "reduce-overhead")
        }
        warm_up = 4 * every if is_real else every  # A graph is recorded only after a few runs.
        for each in trainings.values():
            each.seconds_a_step(warm_up)
        rounds, steps = max(int(5 * scale), 1), 10 * every if is_real else 1
        seconds = in_rounds([*trainings], rounds, lambda name: 1000 * trainings[name].seconds_a_step(steps))
        for each in trainings.values():
            each.logger.close()
        expected, found = ([*busylog.read(each.logger.folder).events()] for each in trainings.values())
    for wanted, row in zip(expected, found, strict=True):
        if (row.step, row.values.keys()) != (wanted.step, wanted.values.keys()):
            raise RuntimeError(f"the compiled model's row at step {row.step} is not the eager one's")
        # Means near zero, and the tiny updates of this learning rate, are mostly rounding.
        names = [name for name in row.values if not name.startswith(("output_mean", "update_ratio"))]
        np.testing.assert_allclose(
            *([each.values[name] for name in names] for each in (row, wanted)), 0.05, 1e-4
        )
    if skips := counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError(f"with a watcher, torch left {skips} graphs out of CUDA graphs")
    return ratios(f"A step with `watch(every={every})`, whose values agree", "ms", seconds)


BENCHMARKS: dict[str, Callable[[float], Table]] = {
    "emit": _emit,
    "usual": _usual,
    "timer": extras.timer_error,
    "graphed": partial(_step, "CUDA-graphed", (256, 2, 16, 128), 2),
    "gpu-bound": partial(_step, "GPU-bound", (2048, 3, 8, 2048), 0.5),
    "launch-bound": partial(_step, "launch-bound", (256, 4, 16, 128), 2),
    "watched": _watched,
    "reduce-overhead": _reduce_overhead,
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
