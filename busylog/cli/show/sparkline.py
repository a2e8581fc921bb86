"""A metric's whole course in a few characters."""

from __future__ import annotations

import math
from statistics import median
from typing import TYPE_CHECKING

from busylog.cli import layout

if TYPE_CHECKING:
    from busylog.journal.summary import Series

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_SPIKE = 4
"""A stretch shows its extreme in place of its mean if they differ by this many times the usual gap."""


def sparkline(series: Series, length: int) -> str:
    """A stretch that holds a NaN or an infinity shows as "!"."""
    bars = _BARS if layout.is_unicode() else _ASCII_BARS
    # Halved, so that their differences are finite.
    parts = [(total / count / 2, low / 2, high / 2) for _, count, total, low, high in series.course(length)]
    usual = median([high - low for mean, low, high in parts if math.isfinite(mean)] or [0]) / 2
    levels = []
    for mean, low, high in parts:
        extreme = max(low, high, key=lambda each: abs(each - mean))
        levels.append(extreme if math.isfinite(mean) and abs(extreme - mean) > _SPIKE * usual else mean)
    finite = [level for level in levels if math.isfinite(level)] or [0]
    low, high = min(finite), max(finite)
    spread = math.inf if math.isclose(low, high) else high - low
    return "".join(bars[round((each - low) / spread * 7)] if math.isfinite(each) else "!" for each in levels)
