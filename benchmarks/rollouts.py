"""What a table of a million rows costs: to add to, and to read."""

import subprocess
import sys
import tempfile
from time import perf_counter

import numpy as np
from method import Table

import busylog

ROWS_A_STEP = 64


def growing(scale: float) -> Table:
    steps, seconds = max(int(1_000_000 * scale) // ROWS_A_STEP, 10), []
    rows = [{"prompt": "p" * 100, "answer": "a" * 300, "reward": 0.5}] * ROWS_A_STEP
    table = Table(f"A table of {steps * ROWS_A_STEP:,} rows, {ROWS_A_STEP} a step", ["", "Figure"])
    with tempfile.TemporaryDirectory() as folder:
        with busylog.Bus(folder, []) as bus:
            for step in range(steps):
                began = perf_counter()
                bus.emit(busylog.Table("rollouts", rows, step, append=True))
                seconds.append(perf_counter() - began)
        first, last = np.median(seconds[: steps // 10]), np.median(seconds[-(steps // 10) :])
        table.rows.append(
            ["A call in the first tenth, and the last", f"{first * 1e6:.0f} µs, {last * 1e6:.0f} µs"]
        )
        run = busylog.read(folder)
        run.table("rollouts", step=0)  # It imports pandas.
        command = [
            sys.executable,
            "-m",
            "busylog",
            "show",
            folder,
            "-m",
            "rollouts",
            "--step",
            str(steps // 2),
        ]
        for name, count, expected in (
            (
                "One step's rows",
                lambda: len(busylog.read(folder).table("rollouts", step=steps // 2)),
                ROWS_A_STEP,
            ),
            ("The same with `show`", lambda: subprocess.check_output(command).count(b"reward"), ROWS_A_STEP),
            ("All rows", lambda: len(run.table("rollouts")), steps * ROWS_A_STEP),
        ):
            began = perf_counter()
            if count() != expected:
                raise RuntimeError(f"{name}: some are missing")
            table.rows.append([name, f"{perf_counter() - began:.2g} s"])
    return table
