"""Splits the one mapping that a framework logs into numbers and text."""

from collections.abc import Mapping
from typing import Any

from busylog import Bus, Metrics, Text
from busylog._base.nested import leaves


def emit_mixed(bus: Bus, values: Mapping[str, Any], step: int | None, **options: Any) -> None:
    """Emits the strings as `Text`, and the other values as `Metrics` with the given options."""
    texts = {name: value for name, value in leaves(values) if isinstance(value, str)}
    numbers = {name: value for name, value in leaves(values) if name not in texts} if texts else values
    bus.emit(Metrics(numbers, step, **options))
    place = {option: options[option] for option in ("axis", "prefix") if option in options}
    for name, text in texts.items():
        bus.emit(Text(name, text, step, **place))
