"""`wandb.config` and `wandb.summary`: dicts that also take attributes, and log what they are given."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any

from busylog import Bus, Event, HParams, Metrics, Text, read
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._media import Media
from busylog.integrations.wandb._uncovered import not_covered
from busylog.integrations.wandb._values import as_plain, by_dotted_name, is_number
from busylog.subscribers import WandB, WandBCall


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

    def __delitem__(self, key: str) -> None:
        raise not_covered(f"deleting from the {type(self).__name__.lower()}")

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))

    def _as_dict(self) -> dict[str, Any]:
        return dict(self)


def settings_in(given: Any) -> dict[str, Any]:
    """Of a dict, a Namespace, a dataclass, a YAML file in W&B's form or the like, under a sweep's values."""
    found = (
        dict(given or {}) | WandB().config if isinstance(given, dict | None) else WandB(config=given).config
    )
    return {str(key).strip("-"): value for key, value in found.items()}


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
        self._items |= copied(values)
        self._chosen.update(WandB().config)
        self._as_logged |= {
            key: repr(self._items[key]) for key in values if isinstance(values[key], dict | list)
        }

    def _log_changes_in_place(self) -> None:
        """Such as `config.optimizer["lr"] = 1`, which nothing hears of when it happens."""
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

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._curves: set[str] = set()
        """The names whose newest value is a logged number. Those are read from the journal."""
        self._others: dict[str, Any] = {}
        self._reductions: dict[str, list[str]] = {}

    def update(self, d: Any = (), **more: Any) -> None:  # type: ignore[override]
        """Sets several results.

        Args:
            d: Numbers, tensors on any device, text or other plain data, by name.
            **more: Further ones.
        """
        values = dict(by_dotted_name(dict(d, **more)))
        if any(isinstance(value, Media) for value in values.values()):
            raise not_covered("media in the summary")
        is_simple = {name: isinstance(value, str) or is_number(value) for name, value in values.items()}
        exact = {
            name: as_plain(each) for name, each in values.items() if not is_simple[name] or type(each) is bool
        }
        results = {name: value if is_simple[name] else str(value) for name, value in values.items()}
        self._bus.emit(HParams({}, metrics=results))
        if exact:
            self._bus.emit(WandBCall("summary", exact))
        self._remember(values)

    def _remember(self, values: Mapping[str, Any]) -> None:
        self._curves.difference_update(values)
        self._others |= copied(dict(values))

    def _note(self, event: Event) -> None:
        """Keeps track of which value is the newest under each name."""
        if isinstance(event, Metrics):
            self._curves.update(event.values)
        elif isinstance(event, Text):
            self._remember({event.name: event.data})
        elif isinstance(event, HParams):
            self._remember(event.metrics or {})
        elif isinstance(event, WandBCall) and event.method in ("log", "summary"):
            self._remember(event.arguments)

    def __getitem__(self, key: str) -> Any:
        if key in self._curves:
            return self._of_a_curve(key)
        if key in self._others:
            return self._others[key]
        inner = dict.fromkeys(
            name[len(key) + 1 :].partition(".")[0] for name in self if name.startswith(f"{key}.")
        )
        if not inner:
            raise KeyError(key)
        return _Section(
            {name: self[f"{key}.{name}"] for name in inner}, lambda values: self.update({key: values})
        )

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._curves, *self._others}))

    def _of_a_curve(self, name: str) -> Any:
        self._bus.flush(subscribers=False)
        run = read(self._bus.run_dir or "")
        kept = next((how for pattern, how in self._reductions.items() if fnmatchcase(name, pattern)), [])
        last, values = run.summary[name].last, [value for _, value in run.scalars(name)] if kept else []
        return {how: _REDUCTIONS[how](values) for how in kept if how in _REDUCTIONS} or last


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
