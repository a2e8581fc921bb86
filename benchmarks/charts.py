"""Draws the latency and step-time tables."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from method import Table


def _latency(table: Table, figure: Figure) -> None:
    axes = figure.subplots()
    for name, data in table.data.items():
        percentiles = data["percentiles"]
        rarity = [100 / (100 - percentile) for percentile in percentiles]
        [line] = axes.loglog(rarity, list(percentiles.values()), linewidth=3 if name == "busylog" else 1.3)
        axes.annotate(
            name,
            (rarity[0], percentiles[10]),
            (-6, 0),
            textcoords="offset points",
            ha="right",
            va="center",
            color=line.get_color(),
        )
    axes.set_xticks([2, 10, 100, 1000], ["p50", "p90", "p99", "p99.9"])
    axes.set(title=table.title, ylabel="µs", xlim=(0.22, 1100))
    axes.tick_params("x", which="minor", bottom=False)
    axes.grid(alpha=0.3)


def _steps(table: Table, figure: Figure) -> None:
    axes, estimates = figure.subplots(), [added for added, *_ in table.data.values()]
    errors = [[each.median - each.low for each in estimates], [each.high - each.median for each in estimates]]
    axes.barh(list(table.data), [each.median for each in estimates], xerr=errors)
    axes.set(title=table.title, xlabel="% added, with 95% intervals")
    axes.invert_yaxis()


def draw(tables: Sequence[Table], folder: Path) -> None:
    for name, words, fill in (("latency", "calls a second", _latency), ("steps", "dispatch-bound", _steps)):
        for table in tables:
            if words in table.title:
                fill(table, figure := Figure((8, 4.5), layout="constrained"))
                figure.savefig(folder / f"{name}.png", dpi=100)
