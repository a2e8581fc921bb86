"""The way of a `log` that has more than numbers, or that goes by a `step_metric`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from busylog import EventError, Metrics
from busylog.integrations.wandb._counter import ROWS
from busylog.integrations.wandb._media import Media
from busylog.integrations.wandb._step_metrics import counter_of
from busylog.integrations.wandb._values import (
    NUMBERS,
    by_dotted_name,
    copies_of,
    events_of,
    is_number,
    new_rows,
)
from busylog.subscribers import WandBCall


class Row:
    """One call's values. Whatever the SDK would refuse is refused before anything is logged."""

    def __init__(self, run: Any, number: int, axis: str) -> None:
        self._run, self._number, self._axis = run, number, axis

    def log(self, data: Mapping[str, Any], prefix: str) -> None:
        numbers, parts, rest = {}, [], {}
        for name, value in by_dotted_name(data):
            name = prefix + name
            if type(value) is float or is_number(value):
                numbers[name] = value
                if isinstance(value, bool):  # W&B gets the boolean, and the others 0 or 1.
                    parts.append((name, value, events_of(name, value, self._number)))
                else:
                    NUMBERS.add(type(value))
            elif events := events_of(name, value, self._number):
                parts.append((name, value, events))
            else:
                rest[name] = value
        by_the_sdk = self._by_the_sdk(rest) if rest else ()
        self._run._step_metrics.note(numbers)
        self._log_numbers(numbers)
        for name, value, events in parts:
            self._log_part(name, value, events)
        if by_the_sdk:
            self._log_as_the_sdk(*by_the_sdk)

    def _log_numbers(self, numbers: dict[str, Any]) -> None:
        for event in self._placed(Metrics(numbers, self._number)) if numbers else []:
            try:
                self._emit(event)
            except EventError:  # One of them has an odd name or type.
                for name, value in event.values.items():
                    self._log_part(name, value, [Metrics({name: value}, self._number)])

    def _log_part(self, name: str, value: Any, events: list[Any]) -> None:
        try:
            for event in events:
                self._emit(*self._placed(event))
        except EventError:  # It is past one of busylog's limits.
            self._log_as_the_sdk(
                *self._by_the_sdk({name: value._sdks if isinstance(value, Media) else value})
            )

    def _by_the_sdk(self, values: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
        """Their JSON, and copies for busylog."""
        rows = {name: new_rows(value) for name, value in values.items()}
        plain = self._run._stand_in.as_json(values, self._number)
        copies = []
        for name, value in values.items():
            with suppress(EventError, OSError):
                copies += copies_of(name, value, rows[name], self._number)
        return plain, [each for each in copies if not isinstance(each, WandBCall)]

    def _log_as_the_sdk(self, plain: dict[str, Any], copies: list[Any]) -> None:
        self._emit(WandBCall("json", {"text": json.dumps(plain)}, self._number))
        for event in copies:
            (event,) = self._placed(event)
            # With no row's number, W&B's subscriber passes it over.
            event.axis, event.script_row = (
                counter_of("step") if event.script_row is None else event.axis,
                None,
            )
            with suppress(EventError):
                self._run.bus.emit(event)

    def _placed(self, event: Any) -> list[Any]:
        if isinstance(event, WandBCall):
            return [event]
        event.axis = self._axis
        step_metrics = self._run._step_metrics
        return (
            step_metrics.placed(event, self._number)
            if step_metrics.by_pattern and self._axis == ROWS
            else [event]
        )

    def _emit(self, event: Any) -> None:
        self._run.bus.emit(event)
        self._run.summary._note(event)
