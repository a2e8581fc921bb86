"""Turns what `wandb.log` takes into events. What has no event of its own is left to the SDK."""

import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from enum import Enum
from math import prod
from pathlib import Path, PurePath
from typing import Any

import busylog
from busylog import Event, EventError, Text
from busylog._base.nested import leaves
from busylog.integrations.wandb._media import Histogram, Image, Media, gallery
from busylog.subscribers import WandBCall

_LONGEST_LIST = 32
"""W&B keeps an array of up to this many values as a list, and a longer one as a histogram of as many bins."""

_INJECTED = r'<base target="_blank"><link [^>]*normalize.css" />'
_PLAIN = (type(None), str, numbers.Real, date, timedelta, Enum, PurePath)

NUMBERS: set[type] = {int, float}
"""The types that `Metrics` takes as W&B would. Those of tensors and of NumPy are added as they are met."""


def by_dotted_name(values: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(values, Mapping):
        raise EventError(f"W&B takes a dict of values by name, not {type(values).__name__}")
    return leaves(values, ".")


def is_number(value: Any) -> bool:
    if isinstance(value, str):  # NumPy's have a shape too.
        return False
    return bool(prod(value.shape) == 1) if is_array(value) else isinstance(value, numbers.Real)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(value, "dtype")


def is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple | set):
        return all(map(is_plain, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (*_PLAIN, range)) or is_array(value)


def as_plain(value: Any) -> Any:
    """A tensor becomes lists of its elements, which `emit` can copy from a device without waiting."""
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    is_many = value.ndim if is_array(value) else isinstance(value, list | tuple | range)
    return [as_plain(each) for each in value] if is_many else value


def _is_the_sdks(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("wandb"), kind, ()))


def events_of(name: str, value: Any, row: int) -> list[Event]:
    """For anything but a number. They stand for the value in W&B too, and there are none if no event can."""
    if isinstance(value, str):
        return [Text(name, value, row)]
    if isinstance(value, Media):
        return value._events(name, row)
    if isinstance(value, list | tuple) and value and all(isinstance(each, Media) for each in value):
        if all(isinstance(each, Image) for each in value):
            return gallery(name, value, row)
        return [event for at, each in enumerate(value) for event in each._events(f"{name}/{at}", row)]
    if hasattr(type(value), "itertuples"):
        return _quick_table(name, list(value.columns), value.itertuples(index=False), row, {})
    if _is_the_sdks(value, "Table"):
        mode = getattr(value, "log_mode", "IMMUTABLE")
        options = {} if mode == "IMMUTABLE" else {"log_mode": mode}
        return [] if mode == "INCREMENTAL" else _quick_table(name, value.columns, value.data, row, options)
    if hasattr(value, "savefig") or hasattr(value, "get_figure"):
        return Image(value)._events(name, row)
    if is_array(value) and prod(value.shape) > _LONGEST_LIST:
        return [busylog.Histogram(name, value, row, bins=_LONGEST_LIST)]
    return [WandBCall("log", {name: as_plain(value)}, row)] if is_plain(value) else []


def _is_a_plain_cell(cell: Any) -> bool:
    if type(cell) in (list, dict):
        return all(map(_is_a_plain_cell, cell.values() if isinstance(cell, dict) else cell))
    is_on_a_device = not getattr(cell, "is_cpu", True) if is_array(cell) else False
    return (
        cell is None
        or type(cell) is str
        or is_on_a_device
        or (is_number(cell) and not getattr(cell, "ndim", 0))
    )


def _quick_table(name: str, columns: list[Any], data: Any, row: int, options: dict[str, Any]) -> list[Event]:
    rows = [list(cells) for cells in data]
    if all(type(each) is Image or _is_a_plain_cell(each) for cells in rows for each in cells):
        return _table(name, columns, rows, row, options)
    return []


def _table(
    name: str, columns: list[Any], rows: list[list[Any]], row: int, options: dict[str, Any]
) -> list[Event]:
    """Its pictures are logged beside it."""
    album, events = f"{name}/pictures", []
    cells = [(y, x) for y, each in enumerate(rows) for x, cell in enumerate(each) if type(cell) is Image]
    by_name = {name: options} if options else {}
    if cells:
        events.append(gallery(album, [rows[y][x] for y, x in cells], row)[-1])
        by_name = {album: {"table": name}, name: options | {"cells": cells}}
    for number, (y, x) in enumerate(cells):
        rows[y][x] = f"{album}/{number}"
    events.append(busylog.Table(name, rows, row, columns=columns))
    return [WandBCall("options", by_name, row), *events] if by_name else events


def new_rows(value: Any) -> list[list[Any]] | None:
    """Ask this before the SDK has logged the value, as an incremental table then moves on."""
    table = getattr(value, "table", None) if hasattr(type(value), "set_key") else value  # A chart's data.
    if not _is_the_sdks(table, "Table"):
        return None
    last = getattr(table, "_last_logged_idx", None)
    return list(table.data if last is None else table.data[last + 1 :])  # type: ignore[union-attr]


def copies_of(name: str, value: Any, rows: list[list[Any]] | None, row: int) -> list[Event]:
    """What busylog's own commands and backends can show of something that the SDK has dealt with."""
    if rows is not None:
        shown = [[_picture(each) or _described(each) for each in cells] for cells in rows]
        return _table(name, getattr(value, "table", value).columns, shown, row, {})
    if isinstance(value, list | tuple):
        if value and all(pictures := list(map(_picture, value))):
            return gallery(name, pictures, row)  # type: ignore[arg-type]
        return [
            event for at, each in enumerate(value) for event in copies_of(f"{name}/{at}", each, None, row)
        ]
    if _is_the_sdks(value, "Histogram"):
        return Histogram(np_histogram=(value.histogram, value.bins))._events(name, row)
    if _is_the_sdks(value, "Html"):
        return [Text(name, re.sub(_INJECTED, "", value.html), row)]
    path = Path(getattr(value, "_path", None) or "") if hasattr(value, "bind_to_run") else Path()
    if _is_the_sdks(value, "Image") and path.is_file():
        return [busylog.Image(name, path, row, caption=value._caption)]
    kind = {".mp4": busylog.Video, ".gif": busylog.Video, ".wav": busylog.Audio}.get(path.suffix)
    return [kind(name, path, row)] if kind else []


def _picture(value: Any) -> Image | None:
    if type(value) is Image:
        return value
    is_here = _is_the_sdks(value, "Image") and Path(value._path or "").is_file()
    return Image(value._path, caption=value._caption) if is_here else None


def _described(cell: Any) -> Any:
    return cell if _is_a_plain_cell(cell) else type(cell).__name__ if not is_plain(cell) else str(cell)[:200]
