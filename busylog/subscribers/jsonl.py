"""Writes every event as a line of JSON."""

import os
from collections.abc import Iterable, Sequence
from typing import ClassVar

from busylog import files
from busylog.events import Event
from busylog.json_lines import line_of
from busylog.subscribers.view import NamedView


class Jsonl(NamedView):
    """The lines that `busylog export --format jsonl` gives, in `dir`, by default the run's folder."""

    _backend = "jsonl"
    sync_options: ClassVar = {"dir": str, "filename": str}
    _size: int

    def __init__(self, filename: str = "events.jsonl", *, dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(filename, dir)

    def _append(self, events: Sequence[Event]) -> None:
        self._size = files.append(self._folder / self._filename, self._size, b"".join(map(line_of, events)))

    def _is_intact(self) -> bool:
        return (
            self._filename in self._claimed() and files.size_of(self._folder / self._filename) == self._size
        )

    def _sync(self) -> None:
        files.sync_path(self._folder / self._filename)
        self._run.state["files"] = self._size

    def _resume(self) -> bool:
        self._size = self._run.state.get("files", -1)
        return self._is_intact()

    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        with files.replacing(self._claim(self._filename)) as scratch, scratch.open("wb") as output:
            for events in history:
                output.writelines(map(line_of, events))
            size = output.tell()
            self._forget_files()
        self._size = size
