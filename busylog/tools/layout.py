"""Text that fits a terminal, and stays whole in a pipe.

rich's console is imported where it is used, so that a command with no table starts sooner.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import click
from rich.cells import cell_len

from busylog._base.text import printable, short_number

GAP = 2
_NARROWEST = 6
_A_PIPES_WIDTH = 10**9
_STATUS_COLOURS = {"running": "cyan", "finished": "green", "interrupted": "yellow"}
_STATUS_COLOURS |= dict.fromkeys(["failed", "crashed", "unreadable", "damaged", "FAILED"], "red")


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _A_PIPES_WIDTH


def is_unicode() -> bool:
    return (sys.stdout.encoding or "utf").lower().startswith("utf")


def _has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def styled(text: str, colour: str | None = None, **style: Any) -> str:
    return click.style(text, colour, **style) if _has_colour() else text


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def echo(lines: Iterable[str]) -> None:
    click.echo(_encodable("\n".join(line.rstrip() for line in lines)), color=sys.stdout.isatty())


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def shortened(text: str, room: int) -> str:
    """Makes a text safe to print. If it doesn't fit, its middle goes, as names differ at both ends."""
    text = _encodable(printable(text))
    if cell_len(text) <= room:
        return text
    mark = "…" if is_unicode() else "~"
    for kept in range(min(room, len(text)) - 1, 0, -1):
        short = text[: kept // 2] + mark + text[kept // 2 - kept :]
        if cell_len(short) <= room:
            return short
    return mark


@dataclass(eq=False)
class Column:
    """A heading and its cells. To rich they are one tall cell, as it takes 0.1 ms to lay each cell out."""

    cells: Sequence[str]
    is_right: bool = False
    is_flexible: bool = True
    """Whether it may be shortened to make the table fit."""

    @cached_property
    def width(self) -> int:
        return max(cell_len(shortened(cell, _A_PIPES_WIDTH)) for cell in self.cells)

    def fitted(self, room: int) -> Iterator[str]:
        for cell in self.cells:
            text = shortened(cell, room)
            padding = " " * (room - cell_len(text))
            yield padding + text if self.is_right else text + padding

    def __rich_measure__(self, console: Any, options: Any) -> Any:
        from rich.measure import Measurement

        return Measurement(self.width, self.width)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.segment import Segment

        for at, text in enumerate(self.fitted(options.max_width)):
            style = "bold" if at == 0 else _STATUS_COLOURS.get(self.cells[at], "none")
            yield Segment(text, console.get_style(style))
            yield Segment.line()


def table(columns: Sequence[Column]) -> list[str]:
    if not sys.stdout.isatty():  # There is nothing to fit or to colour, and rich would take twice as long.
        rows = zip(*(column.fitted(column.width) for column in columns), strict=True)
        return [(" " * GAP).join(row) for row in rows]
    from rich.table import Table

    grid = Table.grid(padding=(0, GAP))
    for column in columns:
        grid.add_column(no_wrap=not column.is_flexible)
    grid.add_row(*columns)
    # With less room than this, rich would drop the names and cut the numbers. It is better that lines wrap.
    least = [min(each.width, _NARROWEST) if each.is_flexible else each.width for each in columns]
    return _rendered(grid, max(width(), sum(least) + GAP * (len(columns) - 1)))


def facts(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table with its headings at the left, and whose last column wraps."""
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, GAP))
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for heading, *cells in rows:
        texts = (_encodable(printable(cell, keep="\n")) for cell in cells)
        grid.add_row(Text(heading, "bold"), *(Text(text, _STATUS_COLOURS.get(text, "")) for text in texts))
    return _rendered(grid, width())


def _rendered(grid: Any, room: int) -> list[str]:
    from rich.console import Console

    console = Console(width=room, force_terminal=False, color_system="standard" if _has_colour() else None)
    with console.capture() as captured:
        console.print(grid)
    return captured.get().splitlines()


def number(value: float | str) -> str:
    """Formats a number briefly. A result may be text, which is returned as it is."""
    return value if isinstance(value, str) else short_number(value if abs(value) < 1e13 else float(value))


def age(since: float) -> str:
    seconds = time.time() - since
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
