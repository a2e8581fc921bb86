"""Writes metrics as CSV: one file for each axis, one column for each name, one row for each step."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from busylog import files
from busylog.events import Event, Metrics, Rewind, Status
from busylog.subscribers.csv_table import Layout, Row, Table
from busylog.subscribers.view import View


class Csv(View):
    """`metrics.csv`, and `metrics_<axis>.csv` for each other axis, in `dir`, by default the run's folder."""

    accepts = (Metrics, Rewind)
    _backend = "csv"

    def _sync(self) -> None:
        self._write_rows(keep_last=False)
        for table in self._tables.values():
            files.sync_path(table.path)
        self._run.state["files"] = [msgspec.to_builtins(table.layout) for table in self._tables.values()]

    def close(self, status: Status) -> None:
        self._write_rows(keep_last=False)
        for table in self._tables.values():
            table.join_splits()
        self.flush()

    def _append(self, events: Sequence[Event]) -> None:
        self._write_rows(keep_last=True)  # If the disk is still failing, take nothing new.
        _add_rows(self._rows, events)
        try:
            self._write_rows(keep_last=True)
        except OSError:
            return  # The rows are held, so writing the events again would double them. The next call raises.

    def _is_intact(self) -> bool:
        return all(files.size_of(table.path) == table.layout.size for table in self._tables.values())

    def _write_rows(self, keep_last: bool) -> None:
        """The last row can wait for a flush, as the next event may belong in it."""
        for axis, rows in self._rows.items():
            if count := max(len(rows) - keep_last, 0):
                table = self._tables.get(axis) or Table(self._claim(axis), Layout(axis))
                table.append(rows[:count])
                self._tables[axis] = table
                del rows[:count]

    def _path(self, axis: str) -> Path:
        return self._folder / ("metrics.csv" if axis == "step" else f"metrics_{quote(axis, safe='')}.csv")

    def _claimed(self) -> list[str]:
        if self._place and not (self._owner.exists() and self._owner.read_bytes() == self._run.id.encode()):
            return []
        claimed = self._run.state.get("claimed", {}).get(self._place, [])
        return [axis for axis in claimed if isinstance(axis, str)]

    @property
    def _owner(self) -> Path:
        """Names the run that last wrote to a folder which several may share."""
        return self._folder / ".metrics.owner"

    @property
    def _place(self) -> str:
        return str(self._stored_options(self._run.dir)[1].get("dir", ""))

    def _claim(self, axis: str) -> Path:
        """Notes a file as ours before it exists, so that a crash can't make it look like someone else's."""
        path = self._path(axis)
        if axis not in self._claimed():
            if path.exists():
                backups = (path.with_name(f"{path.stem}.{number}.csv") for number in itertools.count(1))
                backup = path.rename(next(backup for backup in backups if not backup.exists()))
                self._run.warn(f"{path} was not written by this run, so it was moved to {backup.name}")
            self._run.state["claimed"] = {self._place: [*self._claimed(), axis]}
            self._run.save_state()
            if self._place:
                self._owner.write_bytes(self._run.id.encode())
        return path

    def _resume(self) -> bool:
        try:
            layouts = msgspec.convert(self._run.state.get("files"), list[Layout])
        except msgspec.ValidationError:
            return False
        sizes = {
            axis: size for axis in self._claimed() if (size := files.size_of(self._path(axis))) is not None
        }
        self._tables = {layout.axis: Table(self._path(layout.axis), layout) for layout in layouts}
        self._rows: dict[str, list[Row]] = {}
        return sizes == {layout.axis: layout.size for layout in layouts}

    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        tables: dict[str, Table] = {}
        try:
            for events in history:
                batch: dict[str, list[Row]] = {}
                _add_rows(batch, events)
                for axis, rows in batch.items():
                    if axis not in tables:
                        tables[axis] = Table(self._folder / f".{self._claim(axis).name}.new", Layout(axis))
                    tables[axis].append(rows)
            if self._run.state.pop("files", None) is not None:
                self._run.save_state()  # By chance, the new files could be of the old ones' sizes.
            for axis in self._claimed():
                if axis in tables:
                    tables[axis].join_splits()
                    tables[axis].path.replace(self._path(axis))
                else:
                    self._path(axis).unlink(missing_ok=True)
        finally:
            for table in tables.values():
                table.path.unlink(missing_ok=True)
        self._tables = {axis: Table(self._path(axis), table.layout) for axis, table in tables.items()}
        self._rows = {}


def _add_rows(rows_by_axis: dict[str, list[Row]], events: Sequence[Any]) -> None:
    for event in events:
        rows = rows_by_axis.setdefault(event.axis, [])
        last: Any = rows[-1] if rows else None
        if last and last[0] == event.step and last[1].keys().isdisjoint(event.values):
            last[1].update(event.values)
        else:
            rows.append((event.step, event.values))
