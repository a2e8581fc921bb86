"""Logs what TensorBoard's event files hold to a bus, as TensorBoard's own reader gives it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard import data_compat
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.util.tensor_util import make_ndarray

from busylog import Bus, HParams, Image, Metrics, Text, Video
from busylog.media import image
from busylog.subscribers.tensorboard.values import hparams_in, hparams_in_text, plugin_of

_RECORD_OVERHEAD_BYTES = 16


class Importer:
    def __init__(self, bus: Bus, scratch: Path) -> None:
        self.taken: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        self.notes: list[str] = []
        self._bus, self._scratch, self._pictures = bus, scratch, itertools.count()
        self._plugins: dict[str, str] = {}
        """Each tag's plugin, as an event file may name the plugin only with the tag's first value."""
        self._row, self._highest_step = Metrics({}, 0), -1

    def add_file(self, path: Path) -> None:
        size = 0
        for record in RawEventFileLoader(str(path)).Load():
            size += len(record) + _RECORD_OVERHEAD_BYTES
            with self._counting_damage("records", path.name):
                self._add_event(Event.FromString(record))
        self._end_row()
        if (rest := path.stat().st_size - size) > 0:
            self.notes.append(
                f"the last {rest:,} bytes of {path.name} are torn or damaged, and were left out"
            )

    @contextmanager
    def _counting_damage(self, kind: str, place: str) -> Iterator[None]:
        try:
            yield
        except OSError:  # The fault is this machine's.
            raise
        except Exception as error:  # TensorBoard's parsers raise errors of many classes.
            self.left_out[f"unreadable {kind}"] += 1
            if self.left_out[f"unreadable {kind}"] == 1:
                self.notes.append(f"{place}: {error}")

    def _add_event(self, event: Any) -> None:
        if not math.isfinite(event.wall_time):
            raise ValueError(f"a record's time is {event.wall_time}")
        if event.session_log.status == SessionLog.START and 0 <= event.step <= self._highest_step:
            self._end_row()
            self._bus.rewind(event.step)  # This is what `purge_step` writes.
        for value in event.summary.value:
            with self._counting_damage(plugin := self._plugin_of(value), repr(value.tag)):
                self._add_value(plugin, value, event)
        if event.WhichOneof("what") in ("graph_def", "meta_graph_def"):
            self.left_out["graphs"] += 1

    def _plugin_of(self, value: Any) -> str:
        if named := plugin_of(value):
            self._plugins[value.tag] = named
        return self._plugins.get(value.tag, "other summaries")

    def _add_value(self, plugin: str, value: Any, event: Any) -> None:
        take = {"scalars": self._scalar, "text": self._text, "images": self._image, "hparams": self._hparams}
        if plugin not in take:
            self.left_out[plugin] += 1
        elif event.step < 0:
            self.left_out["values at negative steps"] += 1
        else:
            take[plugin](value, event)

    def _scalar(self, value: Any, event: Any) -> None:
        """TensorBoard has an event for each value. Those of one step become one row."""
        if any(each.size != 1 for each in value.tensor.tensor_shape.dim):  # It could claim any size.
            raise ValueError("a scalar must be one number")
        number = value.simple_value if value.HasField("simple_value") else make_ndarray(value.tensor).item()
        if not value.tag or not isinstance(number, int | float):
            raise ValueError("a scalar needs a name and a number")
        if event.step != self._row.step or value.tag in self._row.values or not self._row.values:
            self._end_row()
            self._row = Metrics({}, event.step, wall_time=event.wall_time)
        self._row.values[value.tag] = number  # type: ignore[index]
        self._highest_step = max(self._highest_step, event.step)

    def _end_row(self) -> None:
        row, self._row = self._row, Metrics({}, 0)
        if row.values:
            self._bus.emit(row)
            self.taken["scalar"] += len(row.values)

    def _emit(self, noun: str, event: Any) -> None:
        self._end_row()
        self._bus.emit(event)
        self.taken[noun] += len(event.values) if isinstance(event, HParams) else 1

    def _text(self, value: Any, event: Any) -> None:
        text = "\n\n".join(each.decode(errors="backslashreplace") for each in _strings(value))
        name = value.tag.removesuffix("/text_summary")
        self._emit("text", Text(name, text, event.step, markdown=True, wall_time=event.wall_time))
        if settings := hparams_in_text(name, text):
            self._emit("hparam", settings)

    def _image(self, value: Any, event: Any) -> None:
        _width, _height, *pictures = _strings(data_compat.migrate_value(value))
        for data in pictures:
            _check_picture(data)
            is_video = data.startswith(b"GIF")  # That is how `add_video` stores one.
            path = self._scratch / f"{next(self._pictures)}{'.gif' if is_video else '.png'}"
            path.write_bytes(data)
            kind, noun = (Video, "video") if is_video else (Image, "image")
            self._emit(noun, kind(value.tag, path, event.step, wall_time=event.wall_time))

    def _hparams(self, value: Any, event: Any) -> None:
        if settings := hparams_in(value):
            settings.wall_time = event.wall_time
            self._emit("hparam", settings)


def _strings(value: Any) -> list[bytes]:
    if value.tensor.dtype != DT_STRING:
        raise ValueError("its tensor must hold strings")
    return list(value.tensor.string_val)


def _check_picture(data: bytes) -> None:
    """The bus decodes it later, when a failure would count as an event lost, and fail the import."""
    try:
        image.opened(data)
    except OSError:
        raise ValueError("its picture can't be decoded") from None
