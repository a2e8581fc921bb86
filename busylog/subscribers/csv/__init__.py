"""Writes metrics as CSV: one file for each axis, one column for each name, one row for each step."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec

from busylog import files
from busylog.events import Event, Metrics, Rewind, Status
from busylog.subscribers.csv.file import CsvFile, Layout, Row
from busylog.subscribers.view import NamedView

_USUAL_NAME = "metrics.csv"


class Csv(NamedView):
    """A file for each axis, such as `metrics_epoch.csv`, in `dir`, by default the run's folder.

    With `axis`, it writes that axis alone, to `filename`. Without, another `filename` goes to the first
    axis that is logged. `separator` takes the place of the slash in names.
    """

    accepts = (Metrics, Rewind)
    _backend = "csv"
    sync_options: ClassVar = {"dir": str, "filename": str, "separator": str, "axis": str}

    def __init__(
        self,
        filename: str = _USUAL_NAME,
        *,
        dir: str | os.PathLike[str] | None = None,
        separator: str = "/",
        axis: str | None = None,
    ) -> None:
        super().__init__(filename, dir)
        self._separator, self._axis = str(separator), axis

    def _sync(self) -> None:
        self._write_rows(keep_last=False)
        for file in self._files.values():
            files.sync_path(file.path)
        self._run.state["files"] = [msgspec.to_builtins(file.layout) for file in self._files.values()]

    def close(self, status: Status) -> None:
        self._write_rows(keep_last=False)
        for file in self._files.values():
            file.join_splits()
        self.flush()

    def _append(self, events: Sequence[Event]) -> None:
        self._write_rows(keep_last=True)  # If the disk is still failing, take nothing new.
        self._add_rows(self._rows, events)
        try:
            self._write_rows(keep_last=True)
        except OSError:
            return  # The rows are held, so writing the events again would double them. The next call raises.

    def _is_intact(self) -> bool:
        return all(files.size_of(file.path) == file.layout.size for file in self._files.values())

    def _write_rows(self, keep_last: bool) -> None:
        """The last row can wait for a flush, as the next event may belong in it."""
        for axis, rows in self._rows.items():
            if count := max(len(rows) - keep_last, 0):
                file = self._files.get(axis) or self._new_file(self._claim(self._name(axis)), axis)
                file.append(rows[:count])
                self._files[axis] = file
                del rows[:count]

    def _name(self, axis: str) -> str:
        usual = "step" if self._filename == _USUAL_NAME else None
        if axis == (self._axis or usual or self._run.state.setdefault("first axis", axis)):
            return self._filename
        name = PurePath(self._filename)
        return f"{name.stem}_{quote(axis, safe='')}{name.suffix}"

    def _new_file(self, path: Path, axis: str) -> CsvFile:
        return CsvFile(path, Layout(axis, self._separator))

    def _resume(self) -> bool:
        try:
            layouts = msgspec.convert(self._run.state.get("files"), list[Layout])
        except msgspec.ValidationError:
            return False
        self._files = {
            layout.axis: CsvFile(self._folder / self._name(layout.axis), layout) for layout in layouts
        }
        self._rows: dict[str, list[Row]] = {}
        sizes = {path: files.size_of(path) for path in self._claimed_files()}
        is_alike = all(
            each.separator == self._separator and self._axis in (None, each.axis) for each in layouts
        )
        return is_alike and sizes == {file.path: file.layout.size for file in self._files.values()}

    def _claimed_files(self) -> list[Path]:
        claimed, stem = self._claimed(), PurePath(self._filename).stem
        return [
            path for path in self._folder.iterdir() if path.name in claimed and path.name.startswith(stem)
        ]

    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        csv_files: dict[str, CsvFile] = {}
        try:
            for events in history:
                batch: dict[str, list[Row]] = {}
                self._add_rows(batch, events)
                for axis, rows in batch.items():
                    if axis not in csv_files:
                        csv_files[axis] = self._new_file(
                            self._folder / f".{self._claim(self._name(axis)).name}.new", axis
                        )
                    csv_files[axis].append(rows)
            self._forget_files()
            finished = {
                axis: CsvFile(self._folder / self._name(axis), file.layout)
                for axis, file in csv_files.items()
            }
            for path in set(self._claimed_files()) - {file.path for file in finished.values()}:
                path.unlink()
            for axis, file in csv_files.items():
                file.join_splits()
                file.path.replace(finished[axis].path)
        finally:
            for file in csv_files.values():
                file.path.unlink(missing_ok=True)
        self._files, self._rows = finished, {}

    def _add_rows(self, rows_by_axis: dict[str, list[Row]], events: Sequence[Any]) -> None:
        for event in events:
            if self._axis in (None, event.axis):
                rows = rows_by_axis.setdefault(event.axis, [])
                last: Any = rows[-1] if rows else None
                if last and last[0] == event.step and last[1].keys().isdisjoint(event.values):
                    last[1].update(event.values)
                else:
                    rows.append((event.step, event.values))
