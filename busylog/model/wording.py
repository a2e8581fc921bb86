"""What an alert says of a step's batch, and of the layers that moved before it."""

import math
from statistics import median
from typing import Any

from busylog._base import masking
from busylog._base.text import short_number

_LONGEST_IN_ALL = 3000
_LEAST_MOVE, _NEARLY = 1.5, 0.75

Context = dict[str, tuple[Any, int]]
"""By name: as much of a value as is kept, and how many of its elements are not."""


def as_text(context: Context, share: int = 1) -> str:
    """It is shorter if it has only a `share` of an alert."""
    parts = []
    values = masking.masked({name: _plain(value) for name, (value, _) in context.items()})
    for (name, value), (_, more) in zip(values.items(), context.values(), strict=True):
        text, longest = repr(value), max(_LONGEST_IN_ALL // share // len(context), 40)
        text = text if len(text) <= longest else f"{text[:longest]}..."
        parts.append(f"{name}={text} and {more:,} more" if more else f"{name}={text}")
    return ", ".join(parts)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def moved_most(steps: list[dict[str, float]]) -> str:
    """Compares the last step's curves with their medians over the first half of the steps."""
    parts = []
    for kind, count in (("output_rms/", 3), ("grad_norm/", 2)):
        ratios = {}
        for name, last in steps[-1].items() if len(steps) > 1 else ():
            earlier = [each[name] for each in steps[: len(steps) // 2] if 0 < each.get(name, 0) < math.inf]
            if name.startswith(kind) and name != "grad_norm/total" and earlier and 0 < last < math.inf:
                ratios[name] = last / median(earlier)
        moves = {name: abs(math.log(ratio)) for name, ratio in ratios.items()}
        least = max([math.log(_LEAST_MOVE), *(_NEARLY * each for each in moves.values())])
        moved = [
            name for name, move in moves.items() if move >= least
        ]  # The first may have moved the others.
        parts += [f"{name} x{short_number(float(f'{ratios[name]:.2g}'))}" for name in moved[:count]]
    return f" Moved most before it: {', '.join(parts)}." if parts else ""
