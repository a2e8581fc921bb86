"""Reads a run back from its journal, live or finished, without torch."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from busylog import hparams
from busylog.errors import JournalError, needs_extra
from busylog.events import Event, HParams, Status
from busylog.journal import format
from busylog.journal.history import kept_records
from busylog.journal.lock import is_being_written
from busylog.journal.reader import Outline, damage_message
from busylog.journal.records import Closed, Data, Opened, Record, Scalars
from busylog.reading.restore import is_whole, to_event
from busylog.warner import Warner

if TYPE_CHECKING:
    import pandas


def read(run_dir: str | os.PathLike[str]) -> RunReader:
    """Opens a run for reading. Raises `JournalError` if there is none, or if its format is too new."""
    return RunReader(run_dir)


def last_status(outline: Outline) -> Status:
    notes = (note for _, note in reversed(outline.notes) if isinstance(note, Opened | Closed))
    last = next(notes, None)
    return last.status if isinstance(last, Closed) else "crashed"


class RunReader:
    """Each call reads the journal as it is then, a batch at a time, and leaves out what was rewound."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.run_dir = Path(run_dir).expanduser().absolute()
        self.damage: list[tuple[int, int]] = []
        """The ranges of the journal's bytes that reading has had to skip so far."""
        self._path = self.run_dir / format.FILE_NAME
        self._warn = Warner()
        if not self._path.is_file():
            inside = sorted(self.run_dir.glob(f"*/{format.FILE_NAME}"))
            hint = f". There is one in {inside[0].parent}" if inside else ""
            why = f"it has no {format.FILE_NAME}" if self.run_dir.is_dir() else "there is no such folder"
            raise JournalError(f"{self.run_dir} is not a busylog run: {why}{hint}")
        self._outline()

    @property
    def status(self) -> Status | Literal["running"]:
        is_live = is_being_written(self._path)  # Asked first, or a run that closes meanwhile looks crashed.
        status = last_status(self._outline())
        return "running" if is_live and status == "crashed" else status

    @property
    def hparams(self) -> dict[str, Any]:
        """All of the run's `HParams`, merged."""
        merged: dict[str, Any] = {}
        for records in self._batches():
            for record in records:
                if type(record) is Data and isinstance(event := self._event(record), HParams):
                    merged = hparams.merged(merged, event)
        return merged

    def events(self) -> Iterator[Event]:
        """Every event, in emit order. A video is left out until its file is written."""
        for records in self._batches():
            for record in records:
                if (event := self._event(record)) is not None and is_whole(event):
                    yield event

    def scalars(self, name: str, *, axis: str | None = None) -> list[tuple[int, float]]:
        """The `(step, value)` pairs of one name: on `axis`, or else on the first that it was logged on."""
        points: list[tuple[int, float]] = []
        for records in self._batches():
            for record in records:
                if type(record) is Scalars and name in record.values:
                    axis = axis or record.axis
                    if record.axis == axis:
                        points.append((record.step, record.values[name]))
        return points

    def to_pandas(self) -> pandas.DataFrame:
        """One row for each scalar, with the columns `name`, `axis`, `step`, `value` and `wall_time`."""
        try:
            import numpy as np
            import pandas
        except ImportError:
            raise ImportError(needs_extra("to_pandas", "pandas")) from None
        names: dict[str, int] = {}
        axes: dict[str, int] = {}
        name_codes, axis_codes, counts = array("q"), array("q"), array("q")
        steps, times, values = array("q"), array("d"), array("d")
        for records in self._batches():
            rows = [record for record in records if type(record) is Scalars]
            listed = [name for row in rows for name in row.values]
            for name in dict.fromkeys(listed):
                names.setdefault(name, len(names))
            name_codes.extend(map(names.__getitem__, listed))
            values.fromlist([value for row in rows for value in row.values.values()])
            counts.fromlist([len(row.values) for row in rows])
            axis_codes.fromlist([axes.setdefault(row.axis, len(axes)) for row in rows])
            steps.fromlist([row.step for row in rows])
            times.fromlist([row.time for row in rows])
        return pandas.DataFrame(
            {
                "name": pandas.Categorical.from_codes(np.asarray(name_codes), list(names)),
                "axis": pandas.Categorical.from_codes(np.repeat(axis_codes, counts), list(axes)),
                "step": np.repeat(steps, counts),
                "value": np.asarray(values),
                "wall_time": np.repeat(times, counts),
            }
        )

    def _event(self, record: Record) -> Event | None:
        event = to_event(record, self.run_dir / format.MEDIA_FOLDER)
        if event is None:
            self._warn(f"{self._path} holds events that can't be read; they were skipped")
        return event

    def _outline(self) -> Outline:
        return Outline.of(self._path, self._on_damage)

    def _batches(self) -> Iterator[list[Record]]:
        return kept_records(self._path, self._outline(), on_damage=self._on_damage)

    def _on_damage(self, start: int, stop: int) -> None:
        if (start, stop) not in self.damage:
            self.damage.append((start, stop))
            self._warn(damage_message(self._path, start, stop))
