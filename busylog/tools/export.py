"""Writes runs in other formats."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from msgspec.structs import replace

from busylog._base.text import matches, printable, spreadsheet_safe
from busylog.errors import BusylogError, needs_extra
from busylog.events import Metrics
from busylog.journal.records import partial_name
from busylog.reading import tables
from busylog.reading.json_lines import line_of
from busylog.reading.run import RunReader, has_guests
from busylog.tools import layout, lookup
from busylog.tools.catalog import text_of
from busylog.tools.trace import write_trace

_COLUMNS = {"name": "string", "axis": "string", "step": "int64", "value": "float64", "wall_time": "float64"}
_CELLS_A_GROUP = 1_000_000
_AS_ARROW: dict[str, Callable[[Any], Any]] = {"string": text_of, "float64": float, "int64": int, "bool": bool}
Runs = dict[str, RunReader]
"""Runs by label. A run that is exported alone has the label "", so that its rows don't name it."""


class _Sheet(NamedTuple):
    columns: dict[str, str]
    """Each with Arrow's name for its type."""
    rows: Iterator[Sequence[Any]]


def _events(run: RunReader, patterns: Sequence[str]) -> Iterator[Any]:
    for event in run.events():
        if patterns and isinstance(event, Metrics):
            if values := {name: each for name, each in event.values.items() if matches(name, patterns)}:
                yield replace(event, values=values)
        elif not patterns or matches(str(getattr(event, "name", "")), patterns):
            yield event


def _scalars(runs: Runs, patterns: Sequence[str]) -> _Sheet:
    guests = {"guest": "string"} if any(map(has_guests, runs.values())) else {}
    kept = slice(int("" in runs), 6 + len(guests))

    def rows() -> Iterator[Sequence[Any]]:
        for label, run in runs.items():
            for event in _events(run, patterns):
                for name, value in event.values.items() if isinstance(event, Metrics) else ():
                    name = partial_name(name) if event.partial else name
                    yield (label, name, event.axis, event.step, value, event.wall_time, event.guest)[kept]

    return _Sheet(({} if "" in runs else {"run": "string"}) | _COLUMNS | guests, rows())


def _table(runs: Runs, name: str) -> _Sheet:
    """It is read twice, as the columns must be known first and it may not fit in memory."""
    having = {label: run._things() for label, run in runs.items() if name in _tables_in(run)}

    def rows() -> Iterator[dict[str, Any]]:
        for label, things in having.items():
            yield from ({"run": label} | row if label else row for row in tables.rows_of(things, name))

    types: dict[str, set[type]] = {"step": set()}
    for row in rows():
        for column, cell in row.items():
            is_huge = type(cell) is int and cell >= 2**63
            types.setdefault(column, set()).add(str if is_huge else type(cell))
    columns = {column: _type_for(types[column] - {type(None)}) for column in tables.in_order(list(types))}
    return _Sheet(
        columns, ([row.get(each, 0 if each == "rank" else None) for each in columns] for row in rows())
    )


def _type_for(types: set[type]) -> str:
    known: list[tuple[str, set[type]]] = [("int64", {int}), ("float64", {int, float}), ("bool", {bool})]
    return next((name for name, allowed in known if types <= allowed), "string")


def _tables_in(run: RunReader) -> list[str]:
    return [each.name for each in run._things().named() if each.kind == "Table"]


def _sheet(runs: Runs, patterns: Sequence[str]) -> _Sheet:
    if not patterns:
        return _scalars(runs, patterns)
    known = lookup.union(map(_tables_in, runs.values()))
    metrics = lookup.union(run.names for run in runs.values())
    others = lookup.union([each.name for each in run._things().named()] for run in runs.values())
    names = lookup.union(lookup.matching(each, [*metrics, *others], "name") for each in patterns)
    if len(names) == 1 and names[0] in known:
        return _table(runs, names[0])
    if rest := [name for name in names if name not in metrics]:
        advice = "name one table alone, or use -f jsonl or -f html"
        if len(rest) == len(names):
            raise BusylogError(f"this format can't hold {', '.join(rest[:8])}: {advice}")
        layout.note(f"Only metrics are written. For {', '.join(rest[:8])}, {advice}.")
    return _scalars(runs, patterns)


def _write_csv(runs: Runs, patterns: Sequence[str], output: BinaryIO) -> None:
    sheet, text = _sheet(runs, patterns), io.TextIOWrapper(output, encoding="utf-8", newline="")
    safe: Callable[[str], str] = printable if output.isatty() else spreadsheet_safe
    try:
        csv.writer(text).writerows(
            [safe(text_of(cell)) if type(cell) in (str, list, dict) else cell for cell in row]
            for row in itertools.chain([list(sheet.columns)], sheet.rows)
        )
    finally:
        text.detach()


def _write_jsonl(runs: Runs, patterns: Sequence[str], output: BinaryIO) -> None:
    for label, run in runs.items():
        output.writelines(line_of(event, label=label) for event in _events(run, patterns))


def _write_parquet(runs: Runs, patterns: Sequence[str], output: BinaryIO) -> None:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise BusylogError(needs_extra("Parquet", "pandas")) from None
    sheet = _sheet(runs, patterns)
    schema, converters = (
        pyarrow.schema(sheet.columns.items()),
        [_AS_ARROW[each] for each in sheet.columns.values()],
    )
    with parquet.ParquetWriter(output, schema) as writer:
        while rows := list(itertools.islice(sheet.rows, _CELLS_A_GROUP // len(converters) + 1)):
            columns = zip(converters, zip(*rows, strict=True), strict=True)
            cells = [
                [None if each is None else convert(each) for each in column] for convert, column in columns
            ]
            writer.write_table(pyarrow.table(cells, schema=schema))


def _write_html(runs: Runs, patterns: Sequence[str], output: BinaryIO) -> None:
    from busylog.tools.page import page_of

    output.write(
        page_of({label or run.run_dir.name: run.run_dir for label, run in runs.items()}, patterns).encode()
    )


WRITERS: dict[str, Callable[[Runs, Sequence[str], BinaryIO], None]] = {
    "csv": _write_csv,
    "html": _write_html,
    "jsonl": _write_jsonl,
    "parquet": _write_parquet,
    "trace": lambda runs, patterns, output: write_trace(runs, output),
}
