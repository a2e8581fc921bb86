"""Turns what `wandb.log` takes into events."""

import numbers
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from enum import Enum
from math import prod
from pathlib import PurePath
from typing import Any

import busylog
from busylog import Event, EventError, Metrics, Text
from busylog._base.nested import leaves
from busylog.integrations.wandb._media import Image, Media, Table, gallery
from busylog.integrations.wandb._uncovered import not_covered
from busylog.subscribers import WandBCall

_LONGEST_LIST = 32
"""W&B keeps an array of up to this many values as a list, and a longer one as a histogram of as many bins."""

_PLAIN = (type(None), list, tuple, range, set, date, timedelta, Enum, PurePath)

NUMBERS: set[type] = {int, float}
"""The types that `Metrics` takes as W&B would. Those of tensors and of NumPy are added as they are met."""


def by_dotted_name(values: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(values, Mapping):
        raise EventError(f"W&B takes a dict of values by name, not {type(values).__name__}")
    return leaves(values, ".")


def is_number(value: Any) -> bool:
    """Ask this only of a value that is not text, as NumPy's strings have a shape too."""
    return bool(prod(value.shape) == 1) if is_array(value) else isinstance(value, numbers.Real)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(value, "dtype")


def as_plain(value: Any) -> Any:
    """A tensor becomes lists of its elements, which `emit` can copy from a device without waiting."""
    if isinstance(value, Media):
        raise not_covered("media inside a list of lists or dicts")
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    is_many = value.ndim if is_array(value) else isinstance(value, list | tuple | range)
    return [as_plain(each) for each in value] if is_many else value


def events_of(data: Any, step: int) -> list[Event]:
    scalars, texts, media = {}, {}, []
    plain: dict[str, Any] = {}
    for name, value in by_dotted_name(data):
        if type(value) is float:
            scalars[name] = value
        elif isinstance(value, str):
            texts[name] = value
        elif is_number(value):
            scalars[name] = value
            if isinstance(value, bool):
                plain[name] = value  # W&B gets the boolean, and the others 0 or 1.
            else:
                NUMBERS.add(type(value))
        elif events := _media_events(name, value, step):
            media += events
        elif isinstance(value, _PLAIN) or is_array(value):
            plain[name] = as_plain(value)
        else:
            raise not_covered(f"logging a {type(value).__name__}, as under {name!r}")
    return [
        *([Metrics(scalars, step)] if scalars else []),
        *([WandBCall("log", plain, step)] if plain else []),
        *(Text(name, text, step) for name, text in texts.items()),
        *media,
    ]


def _media_events(name: str, value: Any, step: int) -> list[Event]:
    if isinstance(value, Media):
        return value._events(name, step)
    if isinstance(value, list | tuple) and any(isinstance(each, Media) for each in value):
        if all(isinstance(each, Image) for each in value):
            return gallery(name, value, step)
        return events_of({f"{name}/{at}": each for at, each in enumerate(value)}, step)
    if hasattr(type(value), "itertuples"):
        return Table(dataframe=value)._events(name, step)
    if hasattr(value, "savefig") or hasattr(value, "get_figure"):
        return Image(value)._events(name, step)
    if is_array(value) and prod(value.shape) > _LONGEST_LIST:
        return [busylog.Histogram(name, value, step, bins=_LONGEST_LIST)]
    return []
