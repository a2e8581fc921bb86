from collections.abc import Mapping, Sequence
from typing import Any

from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.capture.names import VALUE_BYTES
from busylog.capture.plain import PlainCopier
from busylog.errors import EventError
from busylog.text import utf8

MAX_CELLS = 200_000


class Table(Named, kw_only=True):
    """A list of rows or of dicts, a dict of columns, or a DataFrame. Subscribers get rows and `columns`."""

    columns: Sequence[str] | None = None


class _Stored(Fields):
    name: str
    data: list[list[Any]]
    columns: list[str]


@declare(Table, _Stored)
def take(event: Table, capture: Capture) -> None:
    name, capture.copies.optional = capture.name, True
    given_columns, given_rows = _columns_and_rows(name, event.data, event.columns)
    if (cells := len(given_columns) * len(given_rows)) > MAX_CELLS:
        raise EventError(f"the table {name!r} may hold {MAX_CELLS:,} cells, and has more")
    columns = [utf8(str(column)) for column in given_columns]
    if len(set(columns)) < len(columns):
        raise EventError(f"the table {name!r} has two columns of one name")
    rows = PlainCopier(capture.copies, 4 * MAX_CELLS).mapping({name: [list(row) for row in given_rows]})[name]
    capture.put(_Stored(name, rows, columns), VALUE_BYTES * cells)


def _columns_and_rows(name: str, data: Any, columns: Any) -> tuple[list[Any], list[Sequence[Any]]]:
    def listed(value: Any) -> Sequence[Any]:
        is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) >= 1
        if not is_sized or isinstance(value, str | bytes | Mapping):
            raise EventError(f"the table {name!r} needs rows or columns that are lists, not {value!r:.60}")
        if len(value) > MAX_CELLS:
            raise EventError(f"the table {name!r} may hold {MAX_CELLS:,} cells, and has more")
        return list(value)

    columns = None if columns is None else listed(columns)
    if columns is not None and hasattr(data, "keys"):  # These have names of their own, so `columns` picks.
        if missing := [column for column in columns if column not in data]:
            raise EventError(f"the table {name!r} has no column {missing[0]!r}")
        data = {column: data[column] for column in columns}
    if hasattr(data, "itertuples"):  # A DataFrame
        found, rows = list(data.columns), list(data[: MAX_CELLS + 1].itertuples(index=False, name=None))
    elif isinstance(data, Mapping):
        found, lists = list(data), [listed(column) for column in data.values()]
        if len(set(map(len, lists))) > 1:
            raise EventError(f"the columns of the table {name!r} differ in length")
        rows = list(zip(*lists, strict=True))
    elif (rows := list(listed(data))) and all(isinstance(row, Mapping) for row in rows):
        found = list(columns or dict.fromkeys(key for row in rows for key in row))
        rows = [[row.get(key) for key in found] for row in rows]
    else:
        rows = [listed(row) for row in rows]
        found = list(range(len(rows[0]))) if rows else []
    found = found if columns is None else list(columns)
    if any(len(row) != len(found) for row in rows):
        raise EventError(f"the table {name!r} has {len(found)} columns, but a row of another length")
    return found, rows
