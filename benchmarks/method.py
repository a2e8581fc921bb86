"""How every comparison is run: in shuffled rounds, as ratios within a round, with an interval."""

import functools
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from loggers import LOGGERS, Logger

T = TypeVar("T")
K = TypeVar("K")


@dataclass
class Estimate:
    """A median over rounds, with its 95% bootstrap interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float] | np.ndarray) -> "Estimate":
        resampled = np.random.default_rng(0).choice(samples, (2000, len(samples)))
        low, high = np.percentile(np.median(resampled, axis=1), (2.5, 97.5))
        return cls(float(np.median(samples)), float(low), float(high))

    def text(self, form: str, unit: str = "") -> str:
        return f"{self.median:{form}}{unit} [{self.low:{form}}, {self.high:{form}}]"


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    data: dict[str, object] = field(default_factory=dict)
    goals: list[list[str]] = field(default_factory=list)
    """Each is a goal, its figure and the verdict."""

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        widths = [max(len(line[i]) for line in lines) for i in range(len(self.columns))]
        body = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
        return "\n".join([f"### {self.title}", "", *body, ""])


def ratios(title: str, unit: str, results: dict[str, Sequence[float]]) -> Table:
    """Each row against the first, round by round."""
    baseline = next(iter(results))
    table = Table(title, ["", unit, f"÷ {baseline}"])
    for name, found in results.items():
        table.data[name] = figures = Estimate.of(found), Estimate.of(np.divide(found, results[baseline]))
        table.rows.append([name, figures[0].text(",.2f"), figures[1].text(".3f")])
    return table


def in_rounds(names: Sequence[K], rounds: int, measure: Callable[[K], T]) -> dict[K, list[T]]:
    chance = random.Random(0)
    results: dict[K, list[T]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in chance.sample(list(names), len(names)):
            results[name].append(measure(name))
    return results


class Checked:
    """A logger, and the count of steps given to it."""

    def __init__(self, logger: Logger) -> None:
        self.logger, self.steps, self.close = logger, 0, functools.cache(logger.close)

    def take(self, count: int) -> range:
        self.steps += count
        return range(self.steps - count, self.steps)


@contextmanager
def opened(names: Sequence[str], keys: int = 10) -> Iterator[dict[str, Checked]]:
    """No figure counts unless the logger's output reads back whole."""
    with tempfile.TemporaryDirectory() as root:
        loggers = {name: Checked(LOGGERS[name](Path(root, str(number)))) for number, name in enumerate(names)}
        yield loggers
        for name, checked in loggers.items():
            checked.close()
            if not checked.logger.is_whole(checked.steps, keys):
                raise RuntimeError(f"{name} lost part of what it was given")
