"""Writes TensorBoard's event files, without its SDK's writer."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from zlib import crc32

from busylog._base import files
from busylog._base.text import utf8
from busylog.capture.checks import checked_step
from busylog.errors import EventError, SubscriberError
from busylog.events import CHARTED, Event, Status
from busylog.subscribers.tensorboard.description import EventFile, Mark
from busylog.subscribers.tensorboard.kind import TensorBoardRecord
from busylog.subscribers.view import View, checked_filename

_STUBS = 3
"""A running TensorBoard may still be at one of the last few files, so those are emptied and not removed."""


class TensorBoard(View[Mark]):
    """Writes metrics, media and hparams as one TensorBoard run.

    New events are written once a second, and at a flush. Scalars are stored as float32, and the journal keeps
    the exact values. TensorBoard reads only a run's first hparams, so later ones show once the bus has
    closed. Its name in a config is `tensorboard`.

    Args:
        dir: The folder to write to. The default is the run's folder. It may be an fsspec URL, such as
            `s3://bucket/run` with the `s3` extra. New bytes are then uploaded every 30 seconds and at each
            flush, as numbered parts that TensorBoard reads as they are.
        purge_step: The step from which TensorBoard's Python loader drops what it read from earlier files in
            the folder. The default is 0. Pass None for runs that share a `dir`, or that loader shows only the
            last of them.
        suffix: Text to add to the end of the event file's name. By default there is none.
        storage_options: Options for fsspec, such as credentials, if `dir` is a URL. They are never stored.
            By default there are none.
    """

    accepts: tuple[type[Event], ...] = (*CHARTED, TensorBoardRecord)
    _backend, _mark_type = "tensorboard", Mark
    sync_options: ClassVar = {"dir": str, "purge_step": int, "suffix": str}
    takes_rows = separates_curves = wants_gifs = _may_be_remote = _warns_of_repeats = True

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
        # Import this now: a fork during an import on the subscriber's thread could hang the child.
        import busylog.subscribers.tensorboard.event_file  # noqa: F401

    def _sync(self) -> None:
        files.sync_path(self._path)
        self._file.forget_hparams_but({mark.hparams for _, mark in self._marks})
        self._run.state["files"] = self._file

    def close(self, status: Status) -> None:
        self._repair()
        if self._file.hparams_changed:
            try:
                with self._replacing(self._mark()):  # The new file has all the hparams in one record.
                    self._is_built = False
                self._is_built = True
            except files.Changed:
                self._is_built = False
            self.flush()

    def _append(self, events: Sequence[Event]) -> None:
        self._writer.append(events, partial(files.append, self._path, self._file.size))

    def _is_intact(self) -> bool:
        return files.size_of(self._path) == self._file.size

    def _resume(self) -> bool:
        self._file: EventFile = self._stored("files", EventFile) or EventFile()
        own = self._own_files()
        if not own or own[-1].name != self._file.name or not self._file.body_at:
            self._marks = []
            return False
        self._write_to(own[-1])
        self._empty_older_files()
        return self._is_intact()

    def _mark(self) -> Mark:
        return self._file.mark()

    def _write_to(self, path: Path) -> None:
        from busylog.subscribers.tensorboard.event_file import EventFileWriter

        self._path = path
        self._writer = EventFileWriter(self._file, self._trial, self._run.warn, self._warns_of_repeats)

    # A running TensorBoard freezes if its current file is cut, replaced or deleted. So history is rewritten
    # by adding a file whose name sorts later, and then leaving only a header in the old one.

    @contextmanager
    def _replacing(self, mark: Mark | None) -> Iterator[None]:
        from busylog.subscribers.tensorboard import tfrecords

        # The nanoseconds put writers that share a folder in order, even within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        stamps = (name.split(".")[3] for name in self._files_to_follow())
        seconds = max([seconds, *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
        old, file = self._file, self._file.as_at(mark) if mark else EventFile()
        file.name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{self._owner}{self._suffix}"
        with files.replacing(self._folder / file.name) as scratch:
            with scratch.open("wb") as output:
                output.write(tfrecords.version_record())
                if self._purge_step is not None:
                    output.write(tfrecords.start_record(self._purge_step))
                file.body_at = output.tell()
                if file.hparams:
                    output.write(tfrecords.hparams_record(self._trial, file.hparams))
                    file.hparams_at = (file.body_at, output.tell())
                if mark:
                    files.copy_checked(old.chunks_of_body(self._folder), output, mark.body)
                file.size = output.tell()
            self._file = file
            self._write_to(scratch)
            yield
        self._path = self._folder / file.name
        self._empty_older_files()

    def _empty_older_files(self) -> None:
        from busylog.subscribers.tensorboard import tfrecords

        stub = tfrecords.version_record()
        older = [path for path in self._own_files() if path.name != self._file.name]
        for path in older[:-_STUBS]:
            path.unlink()
        for path in older[-_STUBS:]:
            if files.size_of(path) != len(stub):
                with files.replacing(path) as scratch:
                    scratch.write_bytes(stub)

    @property
    def _trial(self) -> str:
        return utf8(f"{(self._run.dir or self._folder).name} ({self._run.id[:6]})")

    @property
    def _owner(self) -> str:
        return f"busylog-{crc32(self._run.id.encode()):08x}"

    def _files_to_follow(self) -> list[str]:
        return [path.name for path in self._own_files()]

    def _own_files(self) -> list[Path]:
        pattern = re.compile(rf"events\.out\.tfevents\.[0-9]+\.[0-9]+\.{self._owner}.*", re.DOTALL)
        return sorted(path for path in self._folder.iterdir() if pattern.fullmatch(path.name))
