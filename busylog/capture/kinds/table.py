import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from busylog._base.text import utf8
from busylog.capture.kinds.base import Capture, Fields, Named, declare, encode_early
from busylog.capture.names import VALUE_BYTES
from busylog.capture.objects import fields_of, items_of
from busylog.capture.plain import PlainCopier
from busylog.errors import EventError

MAX_CELLS, _MOST_SENT_BYTES = 200_000, 4 << 20


class Table(Named, kw_only=True):
    """Rows of text and numbers, of up to 200,000 cells.

    Args:
        name: Its name.
        data: A list of rows, dicts, dataclasses or the like; a dict of columns; or a pandas, Polars or Arrow
            table.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        columns: The names of the columns. Where the data has names of its own, these pick among them.
        append: Adds the rows to those that the table has, where by default each step's table stands alone.
            Any rank may add rows.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: A list of rows, each a list of cells.
        columns: A list of the columns' names.
        append: As given.
    """

    columns: Sequence[str] | None = None
    append: bool = False


class _Stored(Fields):
    name: str
    data: list[list[Any]]
    columns: list[str]
    append: bool = False


@declare(Table, _Stored)
def take(event: Table, capture: Capture) -> None:
    name, capture.copies.optional = capture.name, True
    given_columns, given_rows = _columns_and_rows(name, event.data, event.columns)
    _check_size(name, cells := len(given_columns) * len(given_rows))
    columns = list(map(_heading, given_columns))
    if len(set(columns)) < len(columns):
        raise _twins(name)
    copier = PlainCopier(capture.copies, 4 * MAX_CELLS)
    rows = copier.copy(given_rows)
    if copier.past_limits:
        raise EventError(f"the table {name!r} may hold {MAX_CELLS:,} cells, and has more inside its cells")
    for row, column, *_ in copier.shortened[:1]:
        capture.producer.queue.warn(
            f"the table {name!r} holds only a description of what is in row {row} of its column "
            f"{columns[int(column)]!r}. A cell takes text, numbers and short lists: log pictures with Image",
            ("cells", name),
        )
    if event.append and not capture.producer.ranks.writes:
        capture.send([_Stored(name, part, columns, True) for part in _in_parts(name, rows)])
    else:
        capture.put(_Stored(name, rows, columns, bool(event.append)), VALUE_BYTES * cells)


def _in_parts(name: str, rows: list[list[Any]]) -> Iterator[list[list[Any]]]:
    """The ranks' store takes only a few megabytes at a time."""
    start = size = 0
    for at, length in enumerate(map(len, map(encode_early, rows))):
        if length > _MOST_SENT_BYTES:
            raise EventError(f"a row of the table {name!r} may take 4 MiB on a rank that doesn't write")
        if (size := size + length) > _MOST_SENT_BYTES:
            yield rows[start:at]
            start, size = at, length
    if rows:
        yield rows[start:]


def _columns_and_rows(name: str, data: Any, columns: Any) -> tuple[list[Any], list[list[Any]]]:
    columns = None if columns is None else _listed(name, columns)
    if (by_name := _named_columns(name, data, columns)) is not None:
        lists = [_listed(name, column) for column in by_name.values()]
        if len(set(map(len, lists))) > 1:
            raise EventError(f"the columns of the table {name!r} differ in length")
        return list(by_name), [list(row) for row in zip(*lists, strict=True)]
    rows = _listed(name, data)
    records = [_record(row, columns is None) for row in rows]
    if rows and None not in records:
        found = columns or list(dict.fromkeys(key for record in records for key in record or ()))
        _check_size(name, len(found) * len(rows))
        return found, [[record.get(key) for key in found] for record in records if record is not None]
    rows = [_listed(name, row) for row in rows]
    found = list(range(len(rows[0]) if rows else 0)) if columns is None else columns
    if any(len(row) != len(found) for row in rows):
        raise EventError(f"the table {name!r} has {len(found)} columns, but a row of another length")
    return found, rows


def _named_columns(name: str, data: Any, picked: list[Any] | None) -> Mapping[Any, Any] | None:
    """Gives the data by column, or None if it is a list of rows. `picked` chooses among the columns."""
    labels: dict[Any, Any] = {}
    if (frame := _as_frame(name, data)) is not None:
        _check_size(name, len(frame) * len(frame.columns if picked is None else picked))
        data = {column: frame.get_column(column) for column in frame.columns}
        labels = _labels(frame)
    elif fields := getattr(getattr(data, "dtype", None), "names", None):  # NumPy's records.
        data = {field: data[field] for field in fields}
    elif not isinstance(data, Mapping):
        return None
    if picked is not None:
        if missing := [column for column in picked if column not in data and column not in labels]:
            raise EventError(f"the table {name!r} has no column {missing[0]!r}")
        if len(set(picked)) < len(picked):
            raise _twins(name)
        data = {column: labels.pop(column) if column in labels else data[column] for column in picked}
    return {**labels, **data}


def _as_frame(name: str, data: Any) -> Any:
    if isinstance(data, dict) and data and all(map(_is_labelled, data.values())):
        data = sys.modules["pandas"].DataFrame(data)  # Their rows meet by label, and not by position.
    if isinstance(data, list | tuple | dict):
        return None
    import narwhals

    if hasattr(type(data), "to_frame"):  # A series, such as `value_counts` gives.
        data = data.to_frame()
    elif type(data).__name__ == "RecordBatch":
        data = sys.modules["pyarrow"].table(data)
    try:
        frame = narwhals.from_native(data, pass_through=True)
    except ValueError as error:
        raise EventError(f"the table {name!r} can't be read: {error}") from None
    if isinstance(frame, narwhals.DataFrame):
        return frame
    if isinstance(frame, narwhals.LazyFrame) or hasattr(type(data), "columns"):
        raise EventError(
            f"the table {name!r} can't be read from a {type(data).__name__}: "
            "collect it into a pandas, Polars or Arrow table"
        )
    return None


def _is_labelled(column: Any) -> bool:
    is_series = isinstance(column, getattr(sys.modules.get("pandas"), "Series", ()))
    is_named = is_series and (column.index.name is not None or column.index.dtype.kind not in "iu")
    return is_named and bool(column.index.is_unique)


def _labels(frame: Any) -> dict[Any, Any]:
    """Gives the levels of a pandas index as columns, unless the index only counts the rows."""
    import narwhals

    index: Any = narwhals.maybe_get_index(frame)
    if index is None:
        return {}
    if index.name is None and index.dtype.kind in "iu" and [*index] == [*range(len(index))]:
        return {}
    labels: dict[Any, Any] = {}
    for level, label in enumerate(index.names):
        label = ("index" if index.nlevels == 1 else f"level_{level}") if label is None else label
        while label in labels or label in frame.columns:
            label = f"{label}_"
        labels[label] = index.get_level_values(level)
    return labels


def _record(row: Any, takes_tuples: bool) -> dict[Any, Any] | None:
    """Gives a row as a dict, if it names its cells. With `columns=`, a named tuple counts as a plain one."""
    if type(row) is dict:
        return row
    if type(row) is list or type(row) is tuple or (isinstance(row, tuple) and not takes_tuples):
        return None
    fields = dict(row) if takes_tuples and hasattr(type(row), "to_frame") else fields_of(row)
    return None if fields is None else dict(items_of(fields))


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, Iterator):
        value = list(islice(value, MAX_CELLS + 1))
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) >= 1
    if not is_sized or isinstance(value, str | bytes | Mapping):
        raise EventError(f"the table {name!r} needs rows or columns that are lists, not {value!r:.60}")
    _check_size(name, len(value))
    if hasattr(value, "to_pylist"):  # Arrow's.
        return list(value.to_pylist())
    if not hasattr(value, "to_list"):
        return list(value)
    import narwhals

    series = narwhals.from_native(value, pass_through=True, allow_series=True)
    if not isinstance(series, narwhals.Series) or series.dtype in (narwhals.Float32, narwhals.Float64):
        return list(value.to_list())  # Among floats, NaN is a result and not a gap.
    cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return [None if is_missing else cell for cell, is_missing in cells]


def _heading(column: Any) -> str:
    """pandas has a tuple for a column under several headings."""
    parts = column if isinstance(column, tuple) else [column]
    return utf8("/".join(filter(None, map(str, parts))))


def _check_size(name: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise EventError(f"the table {name!r} may hold {MAX_CELLS:,} cells, and has more")


def _twins(name: str) -> EventError:
    return EventError(f"the table {name!r} has two columns of one name")
