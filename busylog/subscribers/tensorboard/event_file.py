"""Turns events into the records of one TensorBoard file."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from busylog import hparams
from busylog.errors import BusylogError
from busylog.events import (
    Audio,
    Event,
    Histogram,
    HParams,
    Image,
    Metrics,
    Table,
    TensorBoardRecord,
    Text,
    Video,
)
from busylog.subscribers.labels import Labels, media_suffix, not_finite
from busylog.subscribers.tensorboard import tfrecords
from busylog.subscribers.tensorboard.tfrecords import ScalarTemplate

_MOST_TEMPLATE_TAGS = 100_000


class EventFile(msgspec.Struct):
    """What is known of the current file. It is stored with the cursor."""

    name: str = ""
    size: int = 0
    labels: dict[str, dict[str, str]] = {}
    hparams: dict[str, Any] = {}
    hparams_at: tuple[int, int] | None = None
    """Where its one hparams record starts and ends: TensorBoard shows only the first."""
    hparams_changed: bool = False


class EventFileWriter:
    def __init__(self, file: EventFile, trial: str, warn: Callable[[str], None]) -> None:
        self._file, self._trial, self._warn = file, trial, warn
        self._labels = Labels(file.labels)
        self._templates: dict[tuple[str, ...], ScalarTemplate] = {}
        self._template_tags = 0
        self._last: dict[str, tuple[int, dict[str, Any]]] | None = {}

    def append(self, events: Sequence[Event], write: Callable[[bytes], object]) -> None:
        """The file's description changes only if `write` succeeds."""
        file, merged = self._file, self._file.hparams
        records: list[bytes] = []
        alike: dict[tuple[str, ...], tuple[ScalarTemplate, list[int], list[Any]]] = {}
        for event in events:
            if type(event) is Metrics:
                key = (event.axis, *event.values)
                _, places, group = alike.get(key) or alike.setdefault(key, (self._template(key), [], []))
                places.append(len(records))
                group.append(event)
                records.append(b"")
            elif isinstance(event, HParams):
                merged = hparams.merged(merged, event)
                if event.metrics:
                    records.append(self._scalars(event.wall_time, 0, "final", event.metrics))
            else:
                records += self._media(event)
        for template, places, group in alike.values():
            values = list(chain.from_iterable([event.values.values() for event in group]))
            filled = template.records(
                [event.wall_time for event in group], [event.step for event in group], values
            )
            for place, record in zip(places, filled, strict=True):
                records[place] = record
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
        # The usual batch has one set of names, at steps that all differ, and only its ends can hold a repeat.
        groups = [group for _, _, group in alike.values()]
        is_usual = len(groups) == 1 and len({event.step for event in groups[0]}) == len(groups[0]) > 1
        self._warn_of_repeats([groups[0][0], groups[0][-1]] if is_usual else events)

    def _scalars(self, wall_time: float, step: int, axis: str, values: Any) -> bytes:
        return self._template((axis, *values)).records([wall_time], [step], list(values.values()))[0]

    def _template(self, key: tuple[str, ...]) -> ScalarTemplate:
        """The key is an axis, and then names."""
        template = self._templates.get(key)
        if template is None:
            self._template_tags += len(key)
            if self._template_tags > _MOST_TEMPLATE_TAGS:
                self._templates.clear()
                self._template_tags = len(key)
            template = self._templates[key] = ScalarTemplate(
                self._labels.of(name, key[0]) for name in key[1:]
            )
        return template

    def _media(self, event: Any) -> Iterator[bytes]:
        def head(part: str = "", kind: str = type(event).__name__.lower()) -> tuple[float, int, str]:
            return (
                event.wall_time,
                event.step,
                self._labels.of(event.name + part, media_suffix(kind, event.axis)),
            )

        if isinstance(event, TensorBoardRecord):
            yield tfrecords.framed(event.data)
        elif isinstance(event, Text):
            yield tfrecords.text_record(*head(), event.data, event.markdown)
        elif isinstance(event, Table):
            yield tfrecords.text_record(
                *head(), tfrecords.markdown_table(event.columns or (), event.data), True
            )
        elif isinstance(event, Audio):
            yield tfrecords.audio_record(*head(), event.data.read_bytes(), event.sample_rate or 0)
        elif isinstance(event, Histogram):
            yield tfrecords.histogram_record(*head(), event.data)
            if others := not_finite(event):
                yield self._scalars(event.wall_time, event.step or 0, event.axis, others)
        elif isinstance(event, Image):
            from busylog.media.image import size_of

            parts = [f"/{index}" for index in range(len(event.data))] if len(event.data) > 1 else [""]
            for part, path in zip(parts, event.data, strict=True):
                yield tfrecords.image_record(*head(part), path.read_bytes(), *size_of(path))
            if event.caption:  # TensorBoard's images have no caption that can change from step to step.
                rows = zip((event.name + part for part in parts), event.caption, strict=True)
                yield tfrecords.text_record(
                    *head("/captions", "text"), tfrecords.markdown_table(["image", "caption"], rows), True
                )
        elif isinstance(event, Video):
            from busylog.media.video import as_gif

            try:
                yield tfrecords.image_record(*head(), *as_gif(event.data))
            except BusylogError as error:
                self._warn(f"can't show the video {event.name!r}: {error}")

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
