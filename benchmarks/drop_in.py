"""`wandb.log` in the drop-in and in the SDK, with the same arguments."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import wandb as sdk
from calls import floats
from loggers import wandb_rows
from method import Estimate, Table, in_rounds

from busylog.integrations import wandb as drop_in

ONE, TEN, THOUSAND = floats(1), floats(10), floats(1000)
TENSORS = {name: torch.tensor(value) for name, value in TEN.items()}
PICTURE = torch.randint(256, (3, 128, 128), dtype=torch.uint8)
SHAPES: dict[str, tuple[Callable[[Any], dict[str, Any]], bool]] = {
    "One float": (lambda wandb: ONE, False),
    "Ten floats": (lambda wandb: TEN, False),
    "Ten floats, with `step=`": (lambda wandb: TEN, True),
    "Ten CPU tensors": (lambda wandb: TENSORS, False),
    "A thousand floats": (lambda wandb: THOUSAND, False),
    "Ten floats in a nested dict": (lambda wandb: {"train": TEN}, False),
    "Ten floats and a string": (lambda wandb: {**TEN, "phase": "train"}, False),
    "A 128x128 `Image`": (lambda wandb: {"picture": wandb.Image(PICTURE)}, False),
}
"""Each gives the data for a module, and says whether to pass a step."""


def logging(scale: float) -> Table:
    """Each block is drained before the next is timed, so neither side's backlog slows the other."""
    rounds, modules = max(int(9 * scale), 2), {"busylog": drop_in, "wandb": sdk}
    with tempfile.TemporaryDirectory() as root:
        quiet = {"console": "off", "x_disable_stats": True, "x_disable_meta": True}
        ours, theirs = drop_in.init(dir=root, settings=quiet), sdk.init(dir=root, settings=quiet)
        steps = dict.fromkeys(modules, 0)

        def measure(key: tuple[str, str]) -> tuple[float, float]:
            (data, has_step), wandb, first = SHAPES[key[0]], modules[key[1]], steps[key[1]]
            steps[key[1]] += max(int((100 if key[0].startswith("A ") else 1000) * scale), 2)
            spent = []
            for step in range(first, steps[key[1]]):
                start = perf_counter()
                wandb.log(data(wandb), step=step if has_step else None)
                spent.append(perf_counter() - start)
            if has_step:
                wandb.log({}, commit=True)
            ours.bus.flush(None), theirs.step
            return np.median(spent) * 1e6, np.mean(spent) * 1e6

        results = in_rounds([(shape, side) for shape in SHAPES for side in modules], rounds + 1, measure)
        ours.finish(), theirs.finish()
        if (wandb_rows(ours.bus.run_dir), wandb_rows(Path(root))) != tuple(steps.values()):
            raise RuntimeError("rows are missing")
    table = Table("wandb.log: median µs in the caller", ["", *modules, "wandb ÷ busylog", "of the means"])
    for shape in SHAPES:
        fast, slow = (np.array(results[shape, side][1:]).T for side in modules)
        table.data[shape] = figures = list(map(Estimate.of, [fast[0], slow[0], *slow / fast]))
        times, ratios = (
            [f"{each.median:,.1f}" for each in figures[:2]],
            [each.text(",.0f") for each in figures[2:]],
        )
        table.rows.append([shape, *times, *ratios])
    return table
