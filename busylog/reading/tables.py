"""A table's rows over all steps, with where each came from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from busylog._base.text import did_you_mean
from busylog.errors import JournalError
from busylog.reading.things import Things

_OURS = ("run", "step", "rank", "guest")


def rows_of(things: Things, name: str, step: int | None = None) -> Iterator[dict[str, Any]]:
    """A column that has one of our names gets an underscore after it."""
    tables = [each for each in things.named() if each.kind == "Table"]
    if not (found := [each for each in tables if each.name == name]):
        raise JournalError(
            f"the run has no table {name!r}. {did_you_mean(name, [each.name for each in tables])}"
        )
    for event in (event for logged in found for event in things.events(logged, step)):
        for row in rows_in(event):
            yield {column: str(cell) if isinstance(cell, Path) else cell for column, cell in row.items()}


def rows_in(event: Any) -> Iterator[dict[str, Any]]:
    origin = {"step": event.step} | {
        key: value for key in ("rank", "guest") if (value := getattr(event, key))
    }
    columns = [_apart(each, event.columns) for each in event.columns]
    return (origin | dict(zip(columns, row, strict=False)) for row in event.data)


def _apart(column: str, others: list[str]) -> str:
    if column in _OURS:
        while column in others:
            column += "_"
    return column


def in_order(columns: list[str]) -> list[str]:
    return sorted(columns, key=lambda name: _OURS.index(name) if name in _OURS else len(_OURS))
