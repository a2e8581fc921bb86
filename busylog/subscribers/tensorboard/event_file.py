"""Turns events into the records of one TensorBoard file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from busylog._base.memo import Memo
from busylog.errors import BusylogError
from busylog.events import Audio, Histogram, HParams, Image, Table, Text, Video
from busylog.journal.layouts import Layout
from busylog.journal.records import Row, by_layout, row_of
from busylog.reading import hparams
from busylog.subscribers.labels import Labels, media_suffix, not_finite
from busylog.subscribers.tensorboard import tfrecords
from busylog.subscribers.tensorboard.description import EventFile
from busylog.subscribers.tensorboard.kind import TensorBoardRecord
from busylog.subscribers.tensorboard.tfrecords import ScalarTemplate

_CHUNK_BYTES = 1 << 20
_layout_of = attrgetter("layout")
_step_of, _layout_and_step_of = attrgetter("step"), attrgetter("layout", "step")


class EventFileWriter:
    def __init__(
        self, file: EventFile, trial: str, warn: Callable[[str], None], warns_of_repeats: bool
    ) -> None:
        self._file, self._trial, self._warn = file, trial, warn
        self._labels = Labels(file.labels)
        self._templates: Memo[Layout, ScalarTemplate] = Memo()
        self._at_step: dict[str, tuple[int, list[Layout]]] | None = {} if warns_of_repeats else None
        """For each axis, the newest step and its rows' layouts. It is None once a repeat was warned of."""
        self._appended: dict[tuple[str, str], tuple[int | None, int]] = {}
        self._without_repeats: Memo[frozenset[Layout], bool] = Memo()

    def append(self, events: Sequence[Any], write: Callable[[Iterable[bytes]], int]) -> None:
        """Passes the events' records to `write`, which returns the file's new size.

        The file's description changes only if `write` succeeds.
        """
        file, merged, body = self._file, self._file.hparams, self._file.body
        # Encode whatever may fail before writing: to undo a write would cut the file, and freeze a reader.
        parts: list[Any] = []
        for kind, group in groupby(events, type):
            alike = list(group)
            if kind is Row:
                parts.append(alike)
                for layout in dict.fromkeys(map(_layout_of, alike)):
                    self._template(layout)  # Take the labels now, so that they go out in the events' order.
                continue
            for event in alike:
                if isinstance(event, HParams):
                    merged = hparams.merged(merged, event)
                    numbers, texts = hparams.split_results(event)
                    parts.append(self._scalars(event.wall_time, 0, "final", numbers))
                    for name, text in texts.items():
                        parts += self._media(Text(name, text, 0, axis="final", wall_time=event.wall_time))
                else:
                    parts += self._media(event)
        first_hparams = b""
        if merged and file.hparams_at is None:
            first_hparams = tfrecords.hparams_record(self._trial, merged)

        def chunks() -> Iterator[bytes]:
            nonlocal body
            yield first_hparams
            for part in parts:
                for chunk in [part] if isinstance(part, bytes) else self._chunks_of(part):
                    body = body.plus(chunk)
                    yield chunk

        size = write(chunks())
        if merged is not file.hparams and merged != file.hparams:
            file.versions.append((file.versions[-1][0] + 1, merged))
            file.hparams_changed = not first_hparams
        if first_hparams:
            file.hparams_at = (file.size, file.size + len(first_hparams))
        file.size, file.body = size, body
        for part in parts:
            if not isinstance(part, bytes):
                self._look_for_repeats(part)

    def _chunks_of(self, rows: list[Row]) -> Iterator[bytes]:
        """Yields the rows' records in small chunks, as a large buffer's page faults would cost the most."""
        sizes = [len(row.layout.declaration) + 50 for row in rows[::7]]  # This estimates records' sizes.
        count = max(_CHUNK_BYTES * len(sizes) // sum(sizes), 1)
        for start in range(0, len(rows), count):
            some = rows[start : start + count]
            if len(layouts := by_layout(some)) == 1:
                yield self._template(some[0].layout).joined(some)
                continue
            records = [b""] * len(some)
            for layout, places in layouts.items():
                alike = [some[at] for at in places]
                for at, record in zip(places, self._template(layout).records(alike), strict=True):
                    records[at] = record
            yield b"".join(records)

    def _scalars(self, wall_time: float, step: int, axis: str, values: Mapping[str, float]) -> bytes:
        if not values:
            return b""
        row = row_of(wall_time, axis, step, values)
        return self._template(row.layout).joined([row])

    def _template(self, layout: Layout) -> ScalarTemplate:
        if (template := self._templates.get(layout)) is None:
            template = ScalarTemplate(self._labels.of(name, layout.axis) for name in layout.names)
            self._templates.keep(layout, template, layout.names)
        return template

    def _place_of(self, table: Table) -> str:
        """TensorBoard keeps one text for a tag and a step, and none that comes after a later step."""
        if not table.append:
            return ""
        of_rank = f"/rank{table.rank}" if table.rank else ""
        step, count = self._appended.get(key := (table.name, of_rank), (None, 0))
        self._appended[key] = (table.step, count := count + 1 if step == table.step else 1)
        return of_rank if count == 1 else f"{of_rank}/{count}"

    def _media(self, event: Any) -> Iterator[bytes]:
        def record(value: Mapping[str, Any], part: str = "", kind: str = type(event).__name__) -> bytes:
            tag = self._labels.of(event.name + part, media_suffix(kind.lower(), event.axis))
            return tfrecords.summary_record(event.wall_time, event.step, tag, value)

        if isinstance(event, TensorBoardRecord):
            yield tfrecords.framed(event.data)
        elif isinstance(event, Text):
            yield record(tfrecords.text_value(event.data, event.markdown))
        elif isinstance(event, Table):
            yield record(tfrecords.table_value(event.columns or (), event.data), self._place_of(event))
        elif isinstance(event, Audio):
            yield record(tfrecords.audio_value(event.data.read_bytes(), event.sample_rate or 0))
        elif isinstance(event, Histogram):
            yield record(tfrecords.histogram_value(event.data))
            yield self._scalars(event.wall_time, event.step or 0, event.axis, not_finite(event))
        elif isinstance(event, Image):
            from busylog.media.image import size_of

            parts = [f"/{index}" for index in range(len(event.data))] if len(event.data) > 1 else [""]
            for part, path in zip(parts, event.data, strict=True):
                yield record(tfrecords.image_value(path.read_bytes(), *size_of(path)), part)
            if event.caption:  # TensorBoard's images have no caption that can change from step to step.
                rows = zip((event.name + part for part in parts), event.caption, strict=True)
                yield record(tfrecords.table_value(["image", "caption"], rows), "/captions", "text")
        elif isinstance(event, Video):
            from busylog.media.video import as_gif

            try:
                yield record(tfrecords.image_value(*as_gif(event.data)))
            except BusylogError as error:
                self._warn(f"can't show the video {event.name!r}: {error}")

    def _look_for_repeats(self, rows: list[Row]) -> None:
        if (at_step := self._at_step) is None:
            return
        kinds = tuple(dict.fromkeys(map(_layout_of, rows)))
        are_apart = len(kinds) == 1 or frozenset(kinds) in self._without_repeats
        points = map(_step_of if len(kinds) == 1 else _layout_and_step_of, rows)
        if len(rows) > 2 * len(kinds) and are_apart and len(set(points)) == len(rows):
            # The layouts share an axis and no name, and none comes twice at a step. Only the ends matter.
            rows = rows[: len(kinds)] + rows[-len(kinds) :]
        crowded = {}
        for row in rows:
            found = at_step.get(axis := row.layout.axis)
            if found is None or found[0] != row.step:
                at_step[axis] = (row.step, [row.layout])
            else:
                found[1].append(row.layout)
                crowded[id(found)] = found
        for step, layouts in crowded.values():
            if len(alike := frozenset(layouts)) == len(layouts) and alike in self._without_repeats:
                continue
            names: set[str] = set()
            for layout in layouts:
                if repeated := names.intersection(layout.names):
                    self._warn(
                        f"{min(repeated)!r} was logged twice at {layout.axis} {step}. The journal keeps both "
                        "values, but TensorBoard shows only the last: give each its own step, as in "
                        "Metrics(values, step)"
                    )
                    self._at_step = None
                    return
                names.update(layout.names)
            self._without_repeats.keep(alike, True, names)
