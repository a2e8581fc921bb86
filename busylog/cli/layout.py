"""Text that fits a terminal, and stays whole in a pipe."""

import math
import os
import shutil
import sys
from collections.abc import Collection, Sequence

import click
from rich.cells import cell_len

from busylog._base.text import printable, short_number

_GAP = "  "
_STATUS_COLOURS = {"running": "cyan", "finished": "green", "interrupted": "yellow"}
_STATUS_COLOURS |= dict.fromkeys(["failed", "crashed", "unreadable", "damaged"], "red")


def width() -> float:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf


def is_unicode() -> bool:
    return (sys.stdout.encoding or "utf").lower().startswith("utf")


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    is_plain = os.environ.get("NO_COLOR") or not sys.stdout.isatty() or not (colour or bold or dim)
    return text if is_plain else click.style(text, colour, bold=bold or None, dim=dim or None)


def status(text: str) -> str:
    return styled(text, _STATUS_COLOURS.get(text.strip()))


def encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def echo(lines: Sequence[str]) -> None:
    click.echo(encodable("\n".join(line.rstrip() for line in lines)), color=sys.stdout.isatty())


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def shortened(text: str, room: float) -> str:
    """Cuts the middle out of a text that doesn't fit, as names differ at both ends."""
    if cell_len(text) <= room:
        return text
    mark, kept = "…" if is_unicode() else "~", min(int(room), len(text)) - 1
    while kept > 0 and cell_len(short := text[: kept // 2] + mark + text[kept // 2 - kept :]) > room:
        kept -= 1
    return short if kept > 0 else mark


def widths_of(rows: Sequence[Sequence[str]]) -> list[int]:
    return [
        max(cell_len(encodable(printable(cell))) for cell in column) for column in zip(*rows, strict=True)
    ]


def span(widths: Sequence[float]) -> float:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def table(
    rows: Sequence[Sequence[str]], *, right: Collection[int] = (), flexible: Collection[int] = (0,)
) -> list[str]:
    """The first row is the heading. The widest of the `flexible` columns are shortened until it fits."""
    widths, room = widths_of(rows), width()
    for at in flexible if room < math.inf else ():
        widths[at] = min(widths[at], int(room))
    while span(widths) > room and widths[widest := max(flexible, key=widths.__getitem__)] > 6:
        widths[widest] -= 1
    lines = []
    for row in rows:
        cells = []
        for at, (cell, size) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (size - cell_len(cell := shortened(encodable(printable(cell)), size)))
            cells.append(padding + status(cell) if at in right else status(cell) + padding)
        lines.append(_GAP.join(cells))
    return [styled(lines[0].rstrip(), bold=True), *lines[1:]]


def number(value: float | str) -> str:
    """Formats a number briefly. A result may be text, which is returned as it is."""
    return value if isinstance(value, str) else short_number(value if abs(value) < 1e13 else float(value))


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
