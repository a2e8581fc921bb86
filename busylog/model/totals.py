"""The names under which a step's sums pass between ranks, as `kind/path`, and the curves that they give."""

import math
from collections import defaultdict
from collections.abc import Iterable

KINDS = ("weight_norm", "grad_norm", "update_ratio", "output_")
"""Every curve's name contains one of these."""
SQUARES = ("w", "g", "d")
"""Of each parameter: the squared norms of its weight, its gradient and the step's change."""
OF_MODULES = ("n", "s", "q", "p", "gn", "gq")
"""Of each module: its outputs' count, sum, squares and peak, and their gradients' count and squares."""
BAD = "bad"
"""This kind's path is the first place that went bad and, on a second line, what is known of it."""
CONTEXT = "context"
"""This kind's path is one rank's context, as text."""
RANK = "rank"
"""The first rank of a stage."""
IS_DUE, IS_FINISHED, RING = "is due/", "is finished/", "ring/"
"""Whether the step is logged in any case, whether `emit` ended it, and how many steps the recorder keeps."""


def key(kind: str, path: str, stage: str = "") -> str:
    """`stage` is a mark that ranks share if they have the same weights."""
    return f"{kind}@{stage}/{path}" if stage else f"{kind}/{path}"


def _by_kind(totals: Iterable[tuple[str, float]]) -> defaultdict[str, dict[str, float]]:
    """Stages are named only if some of their layers have the same paths."""
    by_stage: defaultdict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for name, value in totals:
        head, _, path = name.partition("/")
        kind, _, stage = head.partition("@")
        if kind in (*SQUARES, *OF_MODULES, RANK):
            by_stage[stage][kind, path] = value
    stages = sorted(by_stage.values(), key=lambda each: each.pop((RANK, ""), 0))
    do_collide = sum(map(len, stages)) > len(set().union(*stages))
    by_kind: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for number, values in enumerate(stages):
        for (kind, path), value in values.items():
            by_kind[kind][f"stage{number}/{path}" if do_collide else path] = value
    return by_kind


def curves(totals: Iterable[tuple[str, float]]) -> dict[str, float]:
    by_kind = _by_kind(totals)
    weights, gradients, changes = (by_kind[kind] for kind in SQUARES)
    counts, sums, squares, peaks, counts_back, squares_back = (by_kind[kind] for kind in OF_MODULES)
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
            values[f"output_rms/{path}"] = math.sqrt(squares[path] / count)
        if count and path in sums:
            values[f"output_mean/{path}"] = sums[path] / count
            values[f"output_max/{path}"] = peaks[path]
        if counts_back.get(path):
            values[f"output_grad_rms/{path}"] = math.sqrt(squares_back[path] / counts_back[path])
    return values
