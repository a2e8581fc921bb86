"""Puts each value on the axis that `define_metric` has named for it. W&B still gets it in its row."""

import math
from collections.abc import Mapping
from typing import Any

from busylog import Metrics
from busylog.integrations.wandb._counter import ROWS
from busylog.journal.layouts import own_counter

_LONGEST_AXIS_BYTES = 48
_LARGEST_STEP = 2**62


def counter_of(step_metric: str) -> str:
    return own_counter(ROWS, step_metric.encode()[-_LONGEST_AXIS_BYTES:].decode(errors="ignore"))


def pattern_for(name: str, patterns: Mapping[str, Any]) -> str | None:
    """A name's own definition comes first, and then the longest that ends in a star."""
    fitting = (each for each in patterns if each.endswith("*") and name.startswith(each[:-1]))
    return name if name in patterns else max(fitting, key=len, default=None)


class StepMetrics:
    def __init__(self) -> None:
        self.by_pattern: dict[str, str] = {}
        self.steps: dict[str, int] = {}
        """The newest step on each counter."""
        self._counters: dict[str, str | None] = {}

    def define(self, pattern: str, step_metric: str) -> None:
        self.by_pattern |= {pattern: step_metric, step_metric: step_metric}
        self._counters.clear()

    def lacks_its_step(self, values: Mapping[str, Any]) -> bool:
        patterns = (pattern_for(name, self.by_pattern) for name in values)
        return any(pattern and self.by_pattern[pattern] not in values for pattern in patterns)

    def note(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self.by_pattern.values():
            if not getattr(value := values[name], "is_cpu", True):  # To read it would wait for the device.
                self.by_pattern = {pattern: each for pattern, each in self.by_pattern.items() if each != name}
                self._counters.clear()
            elif 0 <= (number := value.item() if hasattr(value, "item") else value) < _LARGEST_STEP:
                self.steps[self._counter_for(name) or ""] = math.floor(number)

    def _counter_for(self, name: str) -> str | None:
        if name not in self._counters:
            pattern = pattern_for(name, self.by_pattern)
            self._counters[name] = pattern and counter_of(self.by_pattern[pattern])
        return self._counters[name]

    def placed(self, event: Any, row: int) -> list[Any]:
        """Metrics may have to be split, as each name can have another axis."""
        if not isinstance(event, Metrics):
            return [self._moved(event, self._counter_for(event.name), row)]
        groups: dict[str | None, dict[str, Any]] = {}
        for name, value in event.values.items():
            groups.setdefault(self._counter_for(name), {})[name] = value
        return [self._moved(Metrics(values, row, axis=ROWS), each, row) for each, values in groups.items()]

    def _moved(self, event: Any, counter: str | None, row: int) -> Any:
        if counter:
            event.axis, event.step, event.script_row = counter, self.steps.get(counter, 0), row
        return event
