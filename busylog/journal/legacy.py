"""Reads what earlier releases stored, and turns it into today's form."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from busylog.journal.provenance import Provenance
from busylog.journal.records import Opened, Row, Span, row_of


class Scalars(msgspec.Struct, tag=0, array_like=True):
    """Format 1's equivalent of a `Row`."""

    time: float
    axis: str
    step: int
    values: Annotated[dict[str, int | float], msgspec.Meta(min_length=1)]
    span: Span | None = None
    rank: int = 0
    partial: bool = False
    reduced: bool = False
    note: str | None = None
    before_mark: tuple[str, int] | None = None

    def as_row(self) -> Row:
        return row_of(*msgspec.structs.astuple(self))


def session_start(openings: Iterable[tuple[int, Opened]], time: float) -> float:
    """A checkpoint of version 0.1.0 has only a time. This gives a position to search from in its place."""
    return next((position for position, note in openings if note.time > time), math.inf)


def add_facts(known: Provenance, path: Path) -> None:
    """Version 0.2.0 kept these in a text file, with a key, a space and a value on each line."""
    lines = [line.partition(" ")[::2] for line in path.read_text("utf-8", "backslashreplace").splitlines()]
    known.gpus = [value for key, value in lines if key == "gpu"]
    known.commit, known.changes = dict(lines).get("commit"), dict(lines).get("changes")
