"""Runs the speed benchmarks. It prints Markdown tables, and writes JSON and charts."""

import argparse
import os
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import afterwards
import calls
import charts
import drop_in
import extras
import gpu_steps
import guests
import inside
import long_runs
import msgspec
import rollouts
import shapes
import steps
import unchanged
import usual
from loggers import OPTIONAL_PEERS
from method import Table

BENCHMARKS: dict[str, Callable[[float], list[Table]]] = {
    "usual": lambda scale: [usual.whole_loop(scale)],
    "after-a-step": lambda scale: [usual.after_a_step(scale)],
    "shapes": lambda scale: [shapes.on_the_caller(scale)],
    "process": lambda scale: [shapes.in_the_process(scale)],
    "long": lambda scale: [long_runs.costs(scale), long_runs.sizes(scale)],
    "latency": lambda scale: [calls.latency(scale, None), calls.latency(scale, 1000)],
    "throughput": lambda scale: [calls.throughput(scale)],
    "cpu": steps.on_the_cpu,
    "inside": inside.on_the_cpu,
    "gpu": gpu_steps.everything,
    "drop-in": lambda scale: [drop_in.logging(scale)],
    "unchanged": lambda scale: [unchanged.trainer(scale)],
    "video": extras.video,
    "timer": lambda scale: [extras.timer_error(scale)],
    "start": lambda scale: [extras.start_up(scale)],
    "growth": lambda scale: [extras.growth(scale)],
    "lightning": lambda scale: [extras.lightning(scale)],
    "guests": lambda scale: [guests.emitting(scale), guests.attaching(scale), guests.owning(scale)],
    "afterwards": lambda scale: [afterwards.commands(scale), *afterwards.one_scalar(scale)],
    "rollouts": lambda scale: [rollouts.growing(scale)],
    "reading": lambda scale: [calls.reading(scale)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument(
        "--scale", type=float, default=1, help="how much work to do; 0.01 only shows that it runs"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments, tables = parser.parse_args(), []
    for name in arguments.only:
        for table in BENCHMARKS[name](arguments.scale):
            print(table.markdown(), flush=True)
            tables.append(table)
    versions = {name: version(name) for name in ("busylog", "torch", "tensorboard", "wandb", *OPTIONAL_PEERS)}
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine, "versions": versions, "tables": tables}
    (arguments.out / "speed.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    charts.draw(tables, arguments.out)
    print(f"The figures and charts are in {arguments.out}")
