"""Keeps log lines, progress and trackers' averages in a text file."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from busylog._base import files
from busylog._base.text import printable
from busylog.capture.kinds.log import was_printed
from busylog.events import Alert, Log, Metrics, Progress, Rewind, Status
from busylog.journal.records import Row
from busylog.reading.restore import as_metrics
from busylog.subscribers.base import Run
from busylog.subscribers.console.wording import Wording, log_text, stamped
from busylog.subscribers.view import InFolder, checked_filename


class TextLog(InFolder):
    """Appends log lines, alerts, progress and trackers' averages to a text file.

    A bus with a folder and a `Console` adds a `TextLog` by itself. Add your own to choose the file, or to
    have it without a console. The file is made at the first line, and only a new experiment drops lines
    from it. Its name in a config is `text_log`.

    Args:
        filename: The file's name, without a folder. The default is `log.txt`.
        dir: The folder to write to. The default is the run's folder. It may be an fsspec URL, such as
            `s3://bucket/run` with the `s3` extra. New bytes are then uploaded every 30 seconds and at each
            flush, as numbered parts that `cat log.txt.*` joins.
        every: The least time, in seconds, between two progress lines of one phase. The default is 2.
        names: The labels to show in place of names, as in `{"train/loss": "loss"}`. A label of None hides the
            value. By default no name is changed.
        hide: Patterns for the names to leave out, as in `["time/*"]`. By default nothing is hidden.
        storage_options: Options for fsspec, such as credentials, if `dir` is a URL. They are never stored.
            By default there are none.
    """

    accepts = (Log, Alert, Progress, Metrics, Rewind)
    _backend = "text_log"
    sync_options: ClassVar = {"dir": str, "filename": str}
    takes_rows = _may_be_remote = True
    write_interval = 60.0  # Lines come at once. Only rows wait, which it has no use for.

    def __init__(
        self,
        filename: str = "log.txt",
        *,
        dir: str | os.PathLike[str] | None = None,
        every: float = 2.0,
        names: Mapping[str, str | None] | None = None,
        hide: Iterable[str] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dir, storage_options)
        self._filename = checked_filename(filename)
        self._wording = Wording(every, names, hide)

    def open(self, run: Run) -> None:
        super().open(run)
        self._path = self._folder / self._filename
        # If the last attempt died, the lines after its last flush are about to come again, so cut them.
        flushed = run.state.get("flushed")
        if isinstance(flushed, int) and flushed < (files.size_of(self._path) or 0):
            os.truncate(self._path, flushed)
        self._is_noted = False
        self._push()

    def write(self, events: Sequence[Any]) -> None:
        if events and isinstance(events[0], Rewind):
            if events[0].is_fresh and self._mirror is None:
                self._path.unlink(missing_ok=True)
                self._is_noted = False
                for batch in self._run.history():
                    self.write(batch)
            return
        lines = as_metrics([event for event in events if type(event) is not Row or event.note is not None])
        self._append([text for event in lines for text in self._texts(event)])

    def flush(self) -> None:
        if self._is_noted and self._path.exists():
            files.sync_path(self._path)
            self._push()
            self._run.state["flushed"] = self._path.stat().st_size

    def close(self, status: Status) -> None:
        self._append([stamped(time.time(), line) for line in self._wording.end_all(with_steps=True)])
        self._push()
        self._run.state.pop("flushed", None)

    def _texts(self, event: Log | Alert | Progress | Metrics) -> Iterator[str]:
        if isinstance(event, Metrics):
            if event.note is not None:
                yield stamped(event.wall_time, self._wording.averages(event))
        elif isinstance(event, Progress):
            yield from (
                stamped(event.wall_time, line) for line in self._wording.progress(event, with_steps=True)
            )
        elif isinstance(event, Log) and was_printed(event):
            yield printable(event.message, keep="\n\t")
        elif (text := log_text(event, self._run.rank)) is not None:
            yield text

    def _append(self, texts: list[str]) -> None:
        if not texts:
            return
        self._path.touch()
        size = self._path.stat().st_size
        if not self._is_noted:
            self._run.state["flushed"] = size
            self._run.save_state()
            self._is_noted = True
        files.append(self._path, size, ["".join(f"{text}\n" for text in texts).encode()])
