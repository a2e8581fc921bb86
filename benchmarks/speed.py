"""Runs the speed benchmarks, and prints each as a Markdown table."""

import argparse
from collections.abc import Callable

import calls
import steps
from method import Table

BENCHMARKS: dict[str, Callable[[float], list[Table]]] = {
    "latency": lambda scale: [calls.latency(scale, None), calls.latency(scale, 1000)],
    "throughput": lambda scale: [calls.throughput(scale)],
    "cpu": steps.on_the_cpu,
    "gpu": steps.on_the_gpu,
    "reading": lambda scale: [calls.reading(scale)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument(
        "--scale", type=float, default=1, help="how much work to do; 0.01 only shows that it runs"
    )
    arguments = parser.parse_args()
    for name in arguments.only:
        for table in BENCHMARKS[name](arguments.scale):
            print(table.markdown(), flush=True)
