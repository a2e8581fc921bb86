"""The names under which a step's sums pass between ranks, as `kind/path`, and the curves that they give."""

import math
from collections import defaultdict
from collections.abc import Iterable

KINDS = ("weight_norm", "grad_norm", "update_ratio", "output_")
"""Every curve's name contains one of these."""
SQUARES = ("w", "g", "d")
"""Of each parameter: the squared norms of its weight, its gradient and the step's change."""
SUMS = ("n", "s", "q", "gn", "gq")
"""Of each module: its outputs' count, sum and sum of squares, and their gradients' count and squares."""
PEAK = "p"
BAD = "bad"
"""This kind's path is the first place that went bad and, on a second line, what is known of it."""
SETTINGS = IS_DUE, IS_FINISHED, RING = "is due/", "is finished/", "ring/"
"""Whether the step is logged in any case, whether `emit` ended it, and how many steps the recorder keeps."""


def curves(totals: Iterable[tuple[str, float]]) -> dict[str, float]:
    by_kind: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, value in totals:
        kind, _, path = name.partition("/")
        by_kind[kind][path] = value
    weights, gradients, changes = (by_kind[kind] for kind in SQUARES)
    counts, sums, squares, counts_back, squares_back = (by_kind[kind] for kind in SUMS)
    values = {f"weight_norm/{path}": math.sqrt(value) for path, value in weights.items()}
    for path, value in gradients.items():
        values["grad_norm/total." if path == "total" else f"grad_norm/{path}"] = math.sqrt(value)
    if gradients:
        values["grad_norm/total"] = math.sqrt(sum(gradients.values()))
    for path, value in changes.items():
        if weights.get(path):  # A weight of all zeros has no ratio.
            values[f"update_ratio/{path}"] = math.sqrt(value / weights[path])
    for path, count in counts.items():
        if count:
            values[f"output_mean/{path}"] = sums[path] / count
            values[f"output_rms/{path}"] = math.sqrt(squares[path] / count)
            values[f"output_max/{path}"] = by_kind[PEAK][path]
        if counts_back[path]:
            values[f"output_grad_rms/{path}"] = math.sqrt(squares_back[path] / counts_back[path])
    return values
