"""Writes TensorBoard's event files, without its SDK's writer."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from zlib import crc32

import msgspec

from busylog import files, hparams
from busylog.errors import BusylogError
from busylog.events import Event, HParams, Metrics, Rewind, Status, Text, Video
from busylog.subscribers.labels import Labels, media_suffix
from busylog.subscribers.view import View
from busylog.text import utf8

if TYPE_CHECKING:
    from busylog.subscribers.tfrecords import ScalarTemplate

_MOST_TEMPLATE_TAGS = 100_000


class _File(msgspec.Struct):
    """What is known of the current file. It is stored with the cursor."""

    name: str = ""
    size: int = 0
    labels: dict[str, dict[str, str]] = {}
    hparams: dict[str, Any] = {}
    hparams_at: tuple[int, int] | None = None
    """Where its one hparams record starts and ends: TensorBoard shows only the first."""
    hparams_changed: bool = False


class _Encoder:
    """Turns events into the records of one file."""

    def __init__(self, file: _File, trial: str, warn: Callable[[str], None]) -> None:
        self._file, self._trial, self._warn = file, trial, warn
        self._labels = Labels(file.labels)
        self._templates: dict[tuple[str, ...], ScalarTemplate] = {}
        self._template_tags = 0
        self._last: dict[str, tuple[int, dict[str, Any]]] | None = {}

    def append(self, events: Sequence[Event], write: Callable[[bytes], object]) -> None:
        """The file's description changes only if `write` succeeds."""
        from busylog.subscribers import tfrecords

        file, records, merged = self._file, [], self._file.hparams
        for event in events:
            if type(event) is Metrics:
                records.append(self._scalars(event.wall_time, event.step or 0, event.axis, event.values))
            elif isinstance(event, Text):
                tag = self._labels.of(event.name, media_suffix("text", event.axis))
                records.append(
                    tfrecords.text_record(event.wall_time, event.step or 0, tag, event.data, event.markdown)
                )
            elif isinstance(event, Video):
                records.append(self._video(event))
            elif isinstance(event, HParams):
                merged = hparams.merged(merged, event)
                if event.metrics:
                    records.append(self._scalars(event.wall_time, 0, "final", event.metrics))
        first_hparams = b""
        if merged and file.hparams_at is None:
            first_hparams = tfrecords.hparams_record(time.time(), self._trial, hparams.flattened(merged))
        data = b"".join([first_hparams, *records])
        write(data)
        if first_hparams:
            file.hparams_at = (file.size, file.size + len(first_hparams))
        elif merged is not file.hparams and merged != file.hparams:
            file.hparams_changed = True
        file.size, file.hparams = file.size + len(data), merged
        self._warn_of_repeats(events)

    def _scalars(self, wall_time: float, step: int, axis: str, values: Any) -> bytes:
        key = (axis, *values)
        template = self._templates.get(key)
        if template is None:
            from busylog.subscribers.tfrecords import ScalarTemplate

            self._template_tags += len(key)
            if self._template_tags > _MOST_TEMPLATE_TAGS:
                self._templates.clear()
                self._template_tags = len(key)
            template = self._templates[key] = ScalarTemplate(self._labels.of(name, axis) for name in values)
        return template.record(wall_time, step, values.values())

    def _video(self, event: Video) -> bytes:
        from busylog.media.video import as_gif
        from busylog.subscribers.tfrecords import image_record

        try:
            gif = as_gif(event.data)
        except BusylogError as error:
            self._warn(f"can't show the video {event.name!r}: {error}")
            return b""
        tag = self._labels.of(event.name, media_suffix("video", event.axis))
        return image_record(event.wall_time, event.step or 0, tag, *gif)

    def _warn_of_repeats(self, events: Sequence[Any]) -> None:
        if (last := self._last) is None:
            return
        for event in events:
            if type(event) is not Metrics:
                continue
            values: Any = event.values
            step, seen = last.get(event.axis) or (-1, values)
            if step != event.step:
                last[event.axis] = (event.step or 0, values)
            elif repeated := seen.keys() & values.keys():
                self._warn(
                    f"{min(repeated)!r} was logged twice at {event.axis} {step}. The journal keeps both "
                    "values, but TensorBoard shows only the last: give each its own step"
                )
                self._last = None
                return
            else:
                seen.update(values)


class TensorBoard(View):
    """Scalars, text, video and hparams, as one TensorBoard run in `dir`, by default the run's folder."""

    accepts = (Metrics, Text, Video, HParams, Rewind)
    _backend = "tensorboard"
    _shows_gifs = True

    def __init__(self, dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(dir)
        # Imported now and not on the subscriber's thread: a fork during that import could hang the child.
        import busylog.subscribers.tfrecords  # noqa: F401

    def _sync(self) -> None:
        files.sync_path(self._folder / self._file.name)
        self._run.state["files"] = self._file

    def close(self, status: Status) -> None:
        if self._file.hparams_changed:
            self._replace_hparams()
            self.flush()

    def _append(self, events: Sequence[Event]) -> None:
        self._encoder.append(
            events, lambda data: files.append(self._folder / self._file.name, self._file.size, data)
        )

    def _is_intact(self) -> bool:
        return files.size_of(self._folder / self._file.name) == self._file.size

    def _resume(self) -> bool:
        try:
            file = msgspec.convert(self._run.state.get("files"), _File)
        except msgspec.ValidationError:
            return False
        own = self._own_files()
        if not own or (own[-1].name, files.size_of(own[-1])) != (file.name, file.size):
            return False
        self._file, self._encoder = file, _Encoder(file, self._trial, self._run.warn)
        self._empty_older_files()
        return True

    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        file = _File()
        encoder = _Encoder(file, self._trial, self._run.warn)

        def fill(output: BinaryIO) -> None:
            file.size = output.tell()
            for events in history:
                encoder.append(events, output.write)

        file.name = self._add_file(fill)
        self._file, self._encoder = file, encoder
        self._empty_older_files()

    def _replace_hparams(self) -> None:
        """Copies the file with all the hparams in one record, which is far quicker than a rebuild."""
        from busylog.subscribers import tfrecords

        file = self._file
        assert file.hparams_at is not None
        start, stop = file.hparams_at
        record = tfrecords.hparams_record(time.time(), self._trial, hparams.flattened(file.hparams))

        def fill(output: BinaryIO) -> None:
            with (self._folder / file.name).open("rb") as old:
                old.seek(output.tell())  # Every file's header is of one size.
                while (left := start - old.tell()) > 0 and (chunk := old.read(min(left, 1 << 20))):
                    output.write(chunk)
                output.write(record)
                old.seek(stop)
                shutil.copyfileobj(old, output)

        file.name = self._add_file(fill)
        file.size += len(record) - (stop - start)
        file.hparams_at, file.hparams_changed = (start, start + len(record)), False
        self._empty_older_files()

    # A running TensorBoard freezes if its current file is cut, replaced or deleted. So history is rewritten
    # by adding a file whose name sorts later, and then leaving only a header in the old one.

    def _add_file(self, fill: Callable[[BinaryIO], None]) -> str:
        from busylog.subscribers import tfrecords

        stamps = [int(path.name.split(".")[3]) + 1 for path in self._own_files()]
        name = f"events.out.tfevents.{max([int(time.time()), *stamps])}.{self._owner}"
        with files.replacing(self._folder / name) as scratch, scratch.open("wb") as output:
            output.write(tfrecords.version_record(time.time()) + tfrecords.start_record(time.time()))
            fill(output)
        return name

    def _empty_older_files(self) -> None:
        from busylog.subscribers import tfrecords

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
        pattern = re.compile(rf"events\.out\.tfevents\.[0-9]+\.{self._owner}")
        return sorted(path for path in self._folder.iterdir() if pattern.fullmatch(path.name))
