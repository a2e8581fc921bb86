"""`wandb.config` and `wandb.summary`: dicts that also take attributes, and log what they are given."""

import copy
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from busylog import Bus, Event, HParams, Metrics, MetricSummary, RunReader, Table, Text, read
from busylog.capture.plain import PlainCopier
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._step_metrics import pattern_for
from busylog.integrations.wandb._values import as_plain, by_dotted_name, is_array, is_number, is_plain
from busylog.subscribers import WandBCall
from busylog.subscribers.wandb.options import snapshot, sweep_values, values_of


class _WithAttributes(MutableMapping[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            with suppress(KeyError):
                return self[name]
        raise AttributeError(f"the {type(self).__name__.lower()} has no key {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))

    def _as_dict(self) -> dict[str, Any]:
        return dict(self)


def settings_in(given: Any) -> dict[str, Any]:
    """Of a dict, a Namespace, a dataclass, a YAML file in W&B's form or the like, under a sweep's values."""
    found = (
        dict(given or {})
        if isinstance(given, dict | None)
        else values_of(snapshot({"config": given})["config"])
    )
    return {str(key).strip("-"): value for key, value in (found | sweep_values()).items()}


def _as_the_sdk_keeps(value: Any) -> Any:
    """Scripts read their config back, and count on plain data. Only a device's tensor has to stay one."""
    if isinstance(value, dict):
        return {key: _as_the_sdk_keeps(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_the_sdk_keeps, value))
    if type(value) in (int, str) or not getattr(value, "is_cpu", True):
        return copied(value)
    return PlainCopier().copy(value)


_ONLY_A_DICTS = {"clear", "pop", "popitem", "setdefault", "values"}
"""The SDK's config lacks these methods, so a setting of that name comes first."""


class Config(_WithAttributes):
    """The run's settings, as items or as attributes. Each change is logged as `HParams`.

    A value may change at any time, but one that a sweep has chosen stays.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._items: dict[str, Any] = {}
        self._chosen: set[str] = set()
        """The keys that a sweep has chosen, once they have been logged."""
        self._as_logged: dict[str, str] = {}
        """The text of each section and list when it was logged."""

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __delitem__(self, key: str) -> None:
        raise TypeError("W&B can't delete a setting: set it to None")

    def update(self, d: Any, allow_val_change: bool | None = None) -> None:  # type: ignore[override]
        """Sets several values.

        Args:
            d: A dict, a Namespace, a dataclass or any other object that `HParams` takes.
            allow_val_change: Has no effect, as a change is always allowed.
        """
        values = {key: each for key, each in settings_in(d).items() if key not in self._chosen}
        # Hparams merge at every depth, where W&B replaces a whole section.
        if replaced := [key for key in values if isinstance(self._items.get(key), Mapping)]:
            self._bus.emit(HParams(dict.fromkeys(replaced)))
        if values:
            self._bus.emit(HParams(values))
        self._items |= _as_the_sdk_keeps(values)
        self._chosen.update(sweep_values())
        vars(self).update({key: self._items[key] for key in values.keys() & _ONLY_A_DICTS})
        self._as_logged |= {
            key: repr(self._items[key]) for key in values if isinstance(self._items[key], dict | list)
        }

    def keys(self) -> list[str]:  # type: ignore[override]
        """Gives a list, as the SDK does."""
        return list(self._items)

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        """Gives a list, as the SDK does."""
        return list(self._items.items())

    def persist(self) -> None:
        """Logs changes such as `config.optimizer["lr"] = 1`. The end of the run does that too."""
        nested = {key: each for key, each in self._items.items() if isinstance(each, dict | list)}
        self.update(
            {key: each for key, each in nested.items() if repr(each) != self._as_logged.get(key, repr(each))}
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Config":
        """A copy is no longer the run's."""
        (other := Config(Bus(None, enabled=False)))._items = copy.deepcopy(self._items, memo)
        return other

    def setdefaults(self, d: Any) -> None:
        """Sets the values that it lacks.

        Args:
            d: As for `update`.
        """
        self.update({key: value for key, value in settings_in(d).items() if key not in self._items})

    def as_dict(self) -> dict[str, Any]:
        """Gives a copy."""
        return dict(self._items)


_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": fmean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
SUMMARIES = {*_REDUCTIONS, "none", "copy", "best"}


class Summary(_WithAttributes):
    """The run's results, as items or as attributes. What you set is logged as `HParams(metrics=...)`.

    Any other name gives its last logged value, or a dict of what `define_metric(summary=...)` asked for.
    Reading a logged number waits for the journal.
    """

    def __init__(self, run: Any) -> None:
        self._run, self._bus = run, run.bus
        self._curves: set[str] = set()
        """The names whose newest value is a logged number. Those are read from the journal."""
        self._others: dict[str, Any] = {}
        self._sections: set[str] = set()
        self._reductions: dict[str, list[str]] = {}
        self._read: tuple[RunReader, dict[str, MetricSummary]] | None = None
        """What the journal had when it was last read. Each `log` drops it."""

    def update(self, d: Any = (), **more: Any) -> None:  # type: ignore[override]
        """Sets several results.

        Args:
            d: Numbers, tensors on any device, text or other plain data, by name.
            **more: Further ones.
        """
        given = dict(d, **more)
        self._sections.update(name for name, each in given.items() if isinstance(each, Mapping))
        values = dict(by_dotted_name(given))
        if rich := {name: value for name, value in values.items() if not is_plain(value)}:
            values |= self._run._stand_in.as_json(rich, "summary")
        simple = {name: each for name, each in values.items() if isinstance(each, str) or is_number(each)}
        exact = {
            name: as_plain(each) for name, each in values.items() if name not in simple or type(each) is bool
        }
        results = {
            name: each if name in simple else str(each) for name, each in values.items() if name not in rich
        }
        self._bus.emit(HParams({}, metrics=results))
        if exact:
            self._bus.emit(WandBCall("summary", exact))
        self._remember(values)

    def __delitem__(self, key: str) -> None:
        self._run._commit()
        self._run._call_between_rows(call := WandBCall("forget", {"name": key}))
        self._note(call)

    def _define(self, pattern: str, kept: list[str], *, overwrite: bool) -> None:
        """A name that has been logged under a star has that definition for its own."""
        before = pattern_for(pattern, self._reductions) if pattern in self._curves else pattern
        self._reductions[pattern] = [*([] if overwrite else self._reductions.get(before or "", [])), *kept]

    def _kept_of(self, name: str) -> list[str]:
        return self._reductions.get(pattern_for(name, self._reductions) or "", [])

    def _remember(self, values: Mapping[str, Any]) -> None:
        self._curves.difference_update(values)
        self._others |= copied(dict(values))

    def _note(self, event: Event) -> None:
        """Keeps track of which value is the newest under each name."""
        if isinstance(event, Metrics):
            self._curves.update(event.values)
            self._read = None
        elif isinstance(event, Text):
            self._remember({event.name: event.data})
        elif isinstance(event, Table):
            self._remember({event.name: {"_type": "table-file"}})
        elif isinstance(event, HParams):
            self._remember(event.metrics or {})
        elif isinstance(event, WandBCall) and event.method in ("log", "summary"):
            self._remember(event.arguments)
        elif isinstance(event, WandBCall) and event.method == "json":
            self._remember(json.loads(event.arguments["text"]))
        elif isinstance(event, WandBCall) and event.method == "forget":
            self._curves.discard(event.arguments["name"])
            self._others.pop(event.arguments["name"], None)

    def _of_the_rows(self) -> dict[str, float]:
        if not (self._run.step or self._curves):
            return {}
        now = time.time()
        step = self._run.step - 1
        return {"_step": max(step, 0), "_timestamp": now, "_runtime": now - self._run.start_time}

    def __getitem__(self, key: str) -> Any:
        if key in self._curves and self._kept_of(key) != ["none"]:
            return self._of_a_curve(key, *self._flushed())
        if key in self._others:
            return value.tolist() if is_array(value := self._others[key]) else value
        if key in (of_the_rows := self._of_the_rows()):
            return of_the_rows[key]
        inner = dict.fromkeys(
            name[len(key) + 1 :].partition(".")[0] for name in self if name.startswith(f"{key}.")
        )
        if not inner and key not in self._sections:
            raise KeyError(key)
        return _Section(
            {name: self[f"{key}.{name}"] for name in inner}, lambda values: self.update({key: values})
        )

    def __iter__(self) -> Iterator[str]:
        curves = (name for name in self._curves.copy() if self._kept_of(name) != ["none"])
        return iter(sorted({*curves, *self._others, *self._of_the_rows()}))

    def _flushed(self) -> tuple[RunReader, dict[str, MetricSummary]]:
        """`dict(summary)` asks for each name in turn, and must not wait each time."""
        if (found := self._read) is None:
            self._bus.flush(subscribers=False)
            found = self._read = (run := read(self._bus.run_dir or ""), run.summary)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": None}

    def _of_a_curve(self, name: str, run: RunReader, summary: dict[str, MetricSummary]) -> Any:
        kept = [how for how in self._kept_of(name) if how in _REDUCTIONS]
        values = [value for _, value in run.scalars(name)] if kept else []
        is_spoilt = any(map(math.isnan, values))
        found = {
            how: math.nan if is_spoilt and how in ("min", "max") else _REDUCTIONS[how](values) for how in kept
        }
        return found or summary[name].last


class _Section(dict[str, Any]):
    """A nested part of the summary, which passes on what is set in it."""

    def __init__(self, values: dict[str, Any], on_change: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(values)
        self._on_change = on_change

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **more: Any) -> None:
        super().update(values := dict(*args, **more))
        self._on_change(values)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
