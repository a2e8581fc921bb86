"""Writes metrics as CSV: one file for each axis, one column for each name, one row for each step."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec

from busylog._base import files
from busylog._base.files import Extent
from busylog._base.text import spreadsheet_safe
from busylog.capture.checks import whole
from busylog.errors import SubscriberError
from busylog.events import Metrics, Rewind, Status
from busylog.journal.records import Row
from busylog.subscribers.csv.file import CsvFile, Progress, Sheet, quoted
from busylog.subscribers.selection import without_detail
from busylog.subscribers.view import NamedView

_USUAL_NAME = "metrics.csv"
_Mark = tuple[dict[str, Progress], Extent]
"""How far each axis's file has got, and how far `metrics.long.csv` has."""


class Csv(NamedView[_Mark]):
    """Writes metrics as CSV, with a file for each axis, a column for each name and a row for each step.

    `metrics.csv` has the step axis, and `metrics_<axis>.csv` has each other axis. A name that appears late
    gets a new column, whose earlier cells are empty. New values are written once a second, and at a flush.
    A model watcher's statistics are left out unless `only` matches them. Its name in a config is `csv`.

    Args:
        filename: The file's name, without a folder. The default is `metrics.csv`. If you give another name
            and no `axis`, that name goes to the first axis that is logged. An existing file that this run
            didn't write is moved aside, as to `metrics.1.csv`, with a warning.
        dir: The local folder to write to. The default is the run's folder.
        separator: What takes the place of each slash in a column's name: `_` gives `train_loss`. The default
            is `/`.
        axis: The only axis to write, such as "epoch". It goes to `filename`. The default, None, writes every
            axis.
        max_columns: The most names that a file has columns for. The default is 1,024. Further names go to
            `metrics.long.csv`, with one warning. That file has a row for each value, with the columns `name`,
            `axis`, `step` and `value`.
    """

    accepts = (Metrics, Rewind)
    takes_rows = separates_curves = True
    _backend, _mark_type = "csv", _Mark
    sync_options: ClassVar = {"dir": str, "filename": str, "separator": str, "axis": str, "max_columns": int}
    _files: dict[str, CsvFile]
    _long: Extent
    _held: dict[str, list[Row]]
    """For each axis, the rows that have not been written yet."""
    _held_long: list[tuple[str, str, int, float]]

    def __init__(
        self,
        filename: str = _USUAL_NAME,
        *,
        dir: str | os.PathLike[str] | None = None,
        separator: str = "/",
        axis: str | None = None,
        max_columns: int = 1024,
    ) -> None:
        super().__init__(filename, dir)
        if (most := whole(max_columns)) is None or most < 1:
            raise SubscriberError(f"max_columns must be a whole number from 1 up, not {max_columns!r:.80}")
        self._separator, self._axis, self._max_columns = str(separator), axis, most
        self._long_name = f"{PurePath(self._filename).stem}.long{PurePath(self._filename).suffix}"

    def close(self, status: Status) -> None:
        self._repair()
        self._write_held()
        for file in self._files.values():
            file.put_in_order()
        self.flush()

    def _append(self, events: Sequence[Any]) -> None:
        self._write_held()  # If the disk is still failing, take nothing new.
        for row in without_detail(self, events):
            if self._axis is None or self._axis == row.layout.axis:
                self._held[row.layout.axis].append(row)
        # The rows are held now, so a retry of this batch would double them. The next call raises instead.
        with suppress(OSError):
            self._write_held()

    def _write_held(self) -> None:
        for axis, rows in list(self._held.items()):
            sheet = Sheet(axis, self._separator, self._max_columns)
            file = self._files.get(axis) or CsvFile(self._path(self._claim(self._name(axis)).name), sheet)
            self._held_long += file.append(rows)
            self._files[axis] = file
            del self._held[axis]
        if self._held_long:
            self._write_long()
            self._held_long = []

    def _write_long(self) -> None:
        path, lines = self._path(self._claim(self._long_name).name), self._held_long
        self._run.warn(
            f"there are more than {self._max_columns:,} names, so the later ones go to {self._long_name}, "
            "with a row for each value. Csv(max_columns=...) sets the number"
        )
        path.touch()
        data = b"name,axis,step,value\n" * (not self._long.size)
        data += quoted((spreadsheet_safe(name), spreadsheet_safe(axis), *rest) for name, axis, *rest in lines)
        files.append(path, self._long.size, [data])
        self._long = self._long.plus(data)

    def _name(self, axis: str) -> str:
        usual = "step" if self._filename == _USUAL_NAME else None
        if axis == (self._axis or usual or self._run.state.setdefault("first axis", axis)):
            return self._filename
        name = PurePath(self._filename)
        return f"{name.stem}_{quote(axis, safe='')}{name.suffix}"

    def _path(self, name: str) -> Path:
        return self._folder / (f".{name}.new" if self._is_replacing else name)

    def _sizes(self) -> dict[str, int]:
        """Returns the size that each file should have, by its name."""
        sizes = {self._name(axis): file.sheet.size for axis, file in self._files.items()}
        return sizes | ({self._long_name: self._long.size} if self._long.size else {})

    def _is_intact(self) -> bool:
        return all(files.size_of(self._folder / name) == size for name, size in self._sizes().items())

    def _sync(self) -> None:
        self._write_held()
        for file in self._files.values():
            file.write_open_row()
        for name in self._sizes():
            files.sync_path(self._folder / name)
        self._run.state["files"] = msgspec.to_builtins(
            ([file.sheet for file in self._files.values()], self._long)
        )

    def _resume(self) -> bool:
        self._start_empty()
        self._is_replacing = False
        if (stored := self._stored("files", tuple[list[Sheet], Extent])) is None:
            return False
        sheets, long = stored
        for sheet in sheets:
            is_alike = (sheet.separator, sheet.most_columns) == (self._separator, self._max_columns)
            if not is_alike or self._axis not in (None, sheet.axis):
                return False
        self._files = {each.axis: CsvFile(self._folder / self._name(each.axis), each) for each in sheets}
        self._long = long
        return {path.name: files.size_of(path) for path in self._claimed_files()} == self._sizes()

    def _start_empty(self) -> None:
        self._files = {}
        self._long = Extent()
        self._held = defaultdict(list)
        self._held_long = []

    def _claimed_files(self) -> list[Path]:
        claimed, stem = self._claimed(), PurePath(self._filename).stem
        return [
            path for path in self._folder.iterdir() if path.name in claimed and path.name.startswith(stem)
        ]

    def _mark(self) -> _Mark | None:
        progress = {axis: file.sheet.progress for axis, file in self._files.items()}
        return None if self._held or self._held_long else (progress, self._long)

    @contextmanager
    def _replacing(self, mark: _Mark | None) -> Iterator[None]:
        old, self._is_replacing = self._files, True
        self._start_empty()
        try:
            for axis, progress in mark[0].items() if mark else ():
                if axis not in old:
                    raise files.Changed
                self._files[axis] = old[axis].copy_as_at(
                    progress, self._path(self._claim(self._name(axis)).name)
                )
            if mark and mark[1].size:
                source, self._long = self._claim(self._long_name), mark[1]
                with self._path(self._long_name).open("wb") as output:
                    files.copy_checked(files.chunks_of(source), output, self._long)
            yield
            self._write_held()
            self._forget_files()
            for path in self._claimed_files():
                if path.name not in self._sizes():
                    path.unlink()
            for file in self._files.values():
                file.write_open_row()
            for name in self._sizes():
                self._path(name).replace(self._folder / name)
            for axis, file in self._files.items():
                file.path = self._folder / self._name(axis)
        finally:
            for name in self._claimed():
                self._path(PurePath(name).name).unlink(missing_ok=True)
            self._is_replacing = False
