"""A text, a table or a piece of media, as lines that can be read in a terminal."""

import json
import os
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from busylog._base.text import counted, printable, short_number
from busylog.capture.kinds.alert import titled
from busylog.events import Alert, Audio, File, Histogram, Image, Table, Text, Video
from busylog.reading import Attempt
from busylog.subscribers.console.wording import from_guest
from busylog.tools import layout

_INDENT = "    "
_WIDEST_IN_A_GRID = 40


def cell_text(cell: Any) -> str:
    if isinstance(cell, os.PathLike):
        return _shown(cell)
    if isinstance(cell, float):
        return f"{cell:.6g}"
    return (
        cell
        if isinstance(cell, str)
        else ""
        if cell is None
        else json.dumps(cell, ensure_ascii=False, default=str)
    )


def alert_line(alert: Alert, attempts: Sequence[Attempt], text: str) -> str:
    number = sum(each.start <= alert.wall_time for each in attempts)
    earlier = f", in attempt {number}" if 0 < number < len(attempts) else ""
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(alert.wall_time))
    return f"{when}{earlier}: {titled(alert)}" + (f". {text}" if text else "")


def lines_of(event: Any, most_rows: int | None) -> Iterator[str]:
    rank = f"[rank {event.rank}] " if event.rank else ""
    yield layout.styled(
        printable(f"{from_guest(event.guest)}{rank}{event.axis} {event.step:,}  {event.name}"), bold=True
    )
    yield from (_INDENT + line for line in _body(event, most_rows))


def _body(event: Any, most_rows: int | None) -> Iterator[str]:
    if isinstance(event, Text):
        yield from _whole(event.data).split("\n")
    elif isinstance(event, Table):
        yield from _table(event.columns or (), event.data[:most_rows])
        if most_rows is not None and (more := len(event.data) - most_rows) > 0:
            yield f"and {counted(more, 'more row')}: see them with show --all, or export -m"
    elif isinstance(event, Image):
        for path, caption in zip(event.data, event.caption or [""], strict=False):
            yield printable(f"{_shown(path)}  {caption}")
    elif isinstance(event, Video | Audio | File):
        yield printable(_shown(event.data)) if event.data else "It has changed since, and there is no copy"
    elif isinstance(event, Histogram):
        low, high = (short_number(event.data.edges[at]) for at in (0, -1))
        yield f"{counted(round(sum(event.data.counts)), 'value')} from {low} to {high}"
    else:
        yield printable(msgspec.json.encode(event, enc_hook=str).decode())


def _shown(path: os.PathLike[str]) -> str:
    return min(os.path.relpath(path), os.fspath(path), key=len)


def _whole(text: str) -> str:
    return printable(text.replace("\r\n", "\n").rstrip(), keep="\n\t")


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """A grid if all is short. Else each row is a paragraph, as a sample must not be cut."""
    cells = [list(map(cell_text, row)) for row in rows]
    grid = [layout.Column(each) for each in zip(columns, *cells, strict=False)]
    is_short = all(each.width <= _WIDEST_IN_A_GRID for each in grid) and not any(
        "\n" in "".join(row) for row in cells
    )
    if grid and is_short and sum(each.width + layout.GAP for each in grid) + len(_INDENT) <= layout.width():
        yield from layout.table(grid)
        return
    margin = min(max((layout.Column([name]).width for name in columns), default=0), _WIDEST_IN_A_GRID // 2)
    room = max(layout.width() - margin - layout.GAP - len(_INDENT), 20)
    for row in cells:
        for name, cell in zip(columns, row, strict=False):
            (heading,) = layout.Column([name]).fitted(margin)
            for line in _whole(cell).split("\n"):
                for part in (
                    textwrap.wrap(line, room, replace_whitespace=False) if len(line) > room else [line]
                ):
                    yield f"{layout.styled(heading, dim=True)}  {part}"
                    heading = " " * margin
        yield ""
