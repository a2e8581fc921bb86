"""Writes TensorBoard's event files, without its SDK's writer."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar
from zlib import crc32

import msgspec

from busylog import files, hparams
from busylog.capture.checks import checked_step
from busylog.errors import EventError, SubscriberError
from busylog.events import CHARTED, Event, Status, TensorBoardRecord
from busylog.subscribers.view import View, checked_filename
from busylog.text import utf8


class TensorBoard(View):
    """Scalars, media and hparams, as one TensorBoard run in `dir`, by default the run's folder.

    `dir` may be an fsspec URL. TensorBoard's Python loader drops what it read from earlier files
    from `purge_step` on; pass None to share a folder. `suffix` ends the file's name.
    """

    accepts: tuple[type[Event], ...] = (*CHARTED, TensorBoardRecord)
    _backend = "tensorboard"
    sync_options: ClassVar = {"dir": str, "purge_step": int, "suffix": str}
    wants_gifs = _may_be_remote = True

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        purge_step: int | None = 0,
        suffix: str = "",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(dir, storage_options)
        try:
            purge_step = None if purge_step is None else checked_step(purge_step)
        except EventError as error:
            raise SubscriberError(f"TensorBoard's purge_step must be a step or None: {error}") from None
        self._purge_step, self._suffix = purge_step, suffix and checked_filename(f"_{suffix}")[1:]
        # Imported now and not on the subscriber's thread: a fork during that import could hang the child.
        import busylog.subscribers.tensorboard.event_file  # noqa: F401

    def _sync(self) -> None:
        files.sync_path(self._folder / self._file.name)
        self._run.state["files"] = self._file

    def close(self, status: Status) -> None:
        if self._file.hparams_changed:
            self._replace_hparams()
            self.flush()

    def _append(self, events: Sequence[Event]) -> None:
        self._writer.append(
            events, lambda data: files.append(self._folder / self._file.name, self._file.size, data)
        )

    def _is_intact(self) -> bool:
        return files.size_of(self._folder / self._file.name) == self._file.size

    def _resume(self) -> bool:
        from busylog.subscribers.tensorboard.event_file import EventFile, EventFileWriter

        try:
            file = msgspec.convert(self._run.state.get("files"), EventFile)
        except msgspec.ValidationError:
            return False
        own = self._own_files()
        if not own or (own[-1].name, files.size_of(own[-1])) != (file.name, file.size):
            return False
        self._file, self._writer = file, EventFileWriter(file, self._trial, self._run.warn)
        self._empty_older_files()
        return True

    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        from busylog.subscribers.tensorboard.event_file import EventFile, EventFileWriter

        file = EventFile()
        writer = EventFileWriter(file, self._trial, self._run.warn)

        def fill(output: BinaryIO) -> None:
            file.size = output.tell()
            for events in history:
                writer.append(events, output.write)

        file.name = self._add_file(fill)
        self._file, self._writer = file, writer
        self._empty_older_files()

    def _replace_hparams(self) -> None:
        """Copies the file with all the hparams in one record, which is far quicker than a rebuild."""
        from busylog.subscribers.tensorboard import tfrecords

        file = self._file
        assert file.hparams_at is not None
        start, stop = file.hparams_at
        record = tfrecords.hparams_record(time.time(), self._trial, hparams.flattened(file.hparams))

        def fill(output: BinaryIO) -> None:
            with (self._folder / file.name).open("rb") as old:
                output.seek(0)  # The old file has its own header.
                while (left := start - old.tell()) > 0 and (chunk := old.read(min(left, 1 << 20))):
                    output.write(chunk)
                output.write(record)
                old.seek(stop)
                shutil.copyfileobj(old, output)
                output.truncate()

        file.name = self._add_file(fill)
        file.size += len(record) - (stop - start)
        file.hparams_at, file.hparams_changed = (start, start + len(record)), False
        self._empty_older_files()

    # A running TensorBoard freezes if its current file is cut, replaced or deleted. So history is rewritten
    # by adding a file whose name sorts later, and then leaving only a header in the old one.

    def _add_file(self, fill: Callable[[BinaryIO], None]) -> str:
        from busylog.subscribers.tensorboard import tfrecords

        # The nanoseconds put writers that share a folder in order, even within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        seconds = max([seconds, *(int(path.name.split(".")[3]) + 1 for path in self._own_files())])
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{self._owner}{self._suffix}"
        with files.replacing(self._folder / name) as scratch, scratch.open("wb") as output:
            output.write(tfrecords.version_record(time.time()))
            if self._purge_step is not None:
                output.write(tfrecords.start_record(time.time(), self._purge_step))
            fill(output)
        return name

    def _empty_older_files(self) -> None:
        from busylog.subscribers.tensorboard import tfrecords

        stub = tfrecords.version_record(time.time())
        for path in self._own_files():
            if path.name != self._file.name and files.size_of(path) != len(stub):
                with files.replacing(path) as scratch:
                    scratch.write_bytes(stub)

    @property
    def _trial(self) -> str:
        return utf8(f"{(self._run.dir or self._folder).name} ({self._run.id[:6]})")

    @property
    def _owner(self) -> str:
        return f"busylog-{crc32(self._run.id.encode()):08x}"

    def _own_files(self) -> list[Path]:
        pattern = re.compile(rf"events\.out\.tfevents\.[0-9]+\.[0-9]+\.{self._owner}.*")
        return sorted(path for path in self._folder.iterdir() if pattern.fullmatch(path.name))
