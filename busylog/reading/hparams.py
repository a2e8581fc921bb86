"""Merging and flattening of the hparams that subscribers and readers receive."""

from collections.abc import Mapping
from typing import Any

from busylog._base.nested import leaves
from busylog.events import HParams


def merged(earlier: Mapping[str, Any], event: HParams) -> dict[str, Any]:
    return _deep_merge(earlier, event.values if event.name is None else {event.name: event.values})


def split_results(event: HParams) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the event's results as two dicts: the numbers, and the texts."""
    results = (event.metrics or {}).items()
    texts = {name: value for name, value in results if isinstance(value, str)}
    return {name: value for name, value in results if name not in texts}, texts


def _deep_merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(earlier)
    for key, value in later.items():
        both_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = _deep_merge(result[key], value) if both_nested else value
    return result


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in leaves(values, keeps_empty=True):
        while name in flat:  # {"a/b": 1} beside {"a": {"b": 2}}
            name += "_"
        flat[name] = value
    return flat
