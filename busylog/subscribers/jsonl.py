"""Writes every event as a line of JSON."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import msgspec

from busylog._base import files
from busylog._base.files import Extent
from busylog.events import Event
from busylog.reading.json_lines import line_of
from busylog.subscribers.view import NamedView


class Jsonl(NamedView[Extent]):
    """Writes every event as a line of JSON, in the same form as `busylog export --format jsonl`.

    Media are given as the paths of their files, relative to the run's folder. New events are written once a
    second, and at a flush. Its name in a config is `jsonl`.

    Args:
        filename: The file's name, without a folder. The default is `events.jsonl`.
        dir: The local folder to write to. The default is the run's folder.
    """

    _backend, _mark_type = "jsonl", Extent
    sync_options: ClassVar = {"dir": str, "filename": str}
    _written: Extent

    def __init__(self, filename: str = "events.jsonl", *, dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(filename, dir)

    def _append(self, events: Sequence[Event]) -> None:
        data = b"".join([line_of(event, self._run.dir) for event in events])
        files.append(self._path, self._written.size, [data])
        self._written = self._written.plus(data)

    def _is_intact(self) -> bool:
        return self._filename in self._claimed() and files.size_of(self._path) == self._written.size

    def _sync(self) -> None:
        files.sync_path(self._path)
        self._run.state["files"] = msgspec.to_builtins(self._written)

    def _resume(self) -> bool:
        self._path = self._folder / self._filename
        self._written = self._stored("files", Extent)
        return self._written is not None and self._is_intact()

    def _mark(self) -> Extent:
        return self._written

    @contextmanager
    def _replacing(self, mark: Extent | None) -> Iterator[None]:
        path, self._written = self._claim(self._filename), mark or Extent()
        with files.replacing(path) as self._path:
            with self._path.open("wb") as output:
                files.copy_checked(files.chunks_of(path), output, self._written)
            yield
            self._forget_files()
        self._path = path
