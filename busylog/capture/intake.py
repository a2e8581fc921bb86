"""What `emit` does: check an event, snapshot it, and append it to the inbox."""

import itertools
import logging
import math
import numbers
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from gc import is_tracked
from pathlib import Path
from time import time
from typing import Any

import msgspec

from busylog.capture import scalars, weighted
from busylog.capture.devices import is_tensor
from busylog.capture.inbox import Inbox
from busylog.capture.pending import Clip, Message, Pending, Values
from busylog.capture.plain import HParamsCopier, encode_users_event, with_device_values
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES, OnDevices, checked_name, checked_prefix
from busylog.capture.weighted import Weighted
from busylog.errors import EventError
from busylog.events import Event, GenericEvent, HParams, Log, Metrics, Rewind, Text, Vector, Video
from busylog.journal import restore
from busylog.journal.records import Data, Scalars
from busylog.reduce import sums
from busylog.reduce.ranks import Ranks
from busylog.text import utf8

MAX_STEP = 2**63 - 1
MAX_AXIS_BYTES = 64
MAX_LOG_LENGTH = 100_000
_MOST_WINDOW_KEYS = 1000
_UNWEIGHTED = Metrics({}).weight
_MOST_PLAIN_NAMES, _LONGEST_PLAIN_NAME = 100_000, 200
PLAIN_VALUE_BYTES = VALUE_BYTES + 30


def _encoded(fields: msgspec.Struct) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(fields))


def checked_step(step: Any) -> int:
    if is_tensor(step) and not step.is_cpu:
        raise EventError("a step can't be a device tensor, as reading it would wait for the device")
    try:
        number = int(step) if isinstance(step, float) and step.is_integer() else int(operator.index(step))
    except TypeError:
        raise EventError(f"a step must be a whole number, not {step!r:.80}") from None
    if not 0 <= number <= MAX_STEP:
        raise EventError(f"a step must be from 0 to 2**63 - 1, not {number}")
    return number


def checked_level(level: object) -> int:
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int) or not 0 <= number < 2**31:
        raise EventError(f"a level must be one of logging's, by name or by number, not {level!r:.80}")
    return int(number)


def _checked_time(given: Any) -> float:
    if not isinstance(given, numbers.Real) or not math.isfinite(given):
        raise EventError(f"wall_time must be a number of seconds since the epoch, not {given!r:.80}")
    return float(given) or time()


class Intake:
    def __init__(self, inbox: Inbox, session: str, ranks: Ranks) -> None:
        self.inbox = inbox
        self.steps = inbox.steps
        self.lowest_level_sent = logging.WARNING
        """Of the log lines that a rank sends to the writer."""
        self._ranks = ranks
        self._vectors: list[tuple[str, tuple[str, ...], list[str]]] = []
        self._windows: dict[tuple[str, str, int | None, bool], int] = {}
        self._plain_names: set[str] = set()
        """Names that have passed their checks, and last came with a Python number."""
        self._session = session
        self._media_count = itertools.count()

    def take(self, event: Event) -> None:
        """The usual event, Python numbers under names seen before, is checked by three calls into C."""
        if type(event) is Metrics:
            values: Any = event.values
            step, axis, inbox = event.step, event.axis, self.inbox
            if (
                type(values) is dict
                and not is_tracked(values := values.copy())  # So it holds no tensor and no container.
                and self._plain_names.issuperset(values)
                and event.prefix is event.reduce is None
                and event.weight is _UNWEIGHTED
                and event.wall_time == 0.0
                and type(step) is int
                and 0 <= step <= MAX_STEP
                and axis == "step"
            ):
                try:
                    is_plain = type(sum(values.values(), 0.0)) is float
                except (TypeError, ValueError, OverflowError):
                    is_plain = False
                size = EVENT_BYTES + PLAIN_VALUE_BYTES * len(values)
                if is_plain and (added := inbox.added + size) <= inbox.attention:
                    self.steps["step"], inbox.added = step, added
                    inbox.entries.append((values, size, time(), step))
                    return
        if isinstance(event, Metrics):
            self._take_metrics(event)
        else:
            self._take_other(event)

    def _take_metrics(self, event: Metrics) -> None:
        now = time() if event.wall_time == 0.0 else _checked_time(event.wall_time)
        if (event.reduce is not None or event.weight is not _UNWEIGHTED) and (
            update := self._reduction(event, now)
        ):
            self.check_axis(event.axis)
            update.step = self.steps[event.axis] if event.step is None else checked_step(event.step)
            weighted.put(self.inbox, update, event.values, event.weight, checked_prefix(event.prefix))
            self.steps[event.axis] = update.step
            return
        values: Values = {}
        on_devices: OnDevices = {}
        if event.prefix is not None:
            scalars.gather(event.values, checked_prefix(event.prefix), values, on_devices)
        elif scalars.gather(event.values, "", values, on_devices):
            self._learn_names(values)
        elif self._plain_names:
            self._plain_names.difference_update(values)
        size = scalars.size_of(values, on_devices)
        self.inbox.refuse_if_too_large("the event", size)
        record = Scalars(now, event.axis, self.resolve_step(event.step, event.axis), values)
        if not on_devices:
            if values:
                self.inbox.put(record, size)
        elif self.inbox.make_room(size):
            copies = scalars.start_copies(on_devices, values)
            self.inbox.put_reserved(Pending(copies, lambda _: record if values else None), size)

    def _learn_names(self, values: Values) -> None:
        if not self._plain_names.issuperset(values):
            if len(self._plain_names) > _MOST_PLAIN_NAMES:
                self._plain_names.clear()
            self._plain_names.update(name for name in values if len(name) <= _LONGEST_PLAIN_NAME)

    def check_axis(self, axis: str) -> None:
        if type(axis) is str and axis in self.steps:
            return
        if checked_name(axis, "an axis") != axis or len(axis.encode()) > MAX_AXIS_BYTES:
            raise EventError(
                f"an axis needs a name of at most {MAX_AXIS_BYTES} bytes of UTF-8, not {axis!r:.80}"
            )
        self.steps.setdefault(str.__str__(axis), 0)

    def resolve_step(self, step: object, axis: str) -> int:
        if axis != "step":
            self.check_axis(axis)
        if step is None:
            return self.steps[axis]
        self.steps[axis] = number = (
            step if type(step) is int and 0 <= step <= MAX_STEP else checked_step(step)
        )
        return number

    def _take_other(self, event: Event) -> None:
        if not isinstance(event, Event):
            raise EventError(
                f"emit takes an event, such as Metrics({{'loss': loss}}, step), not {type(event).__name__}"
            )
        now = _checked_time(event.wall_time)
        if isinstance(event, Text):
            self._take_text(event, now)
        elif isinstance(event, Vector):
            self._take_vector(event, now)
        elif isinstance(event, Log):
            self._take_log(event, now)
        elif isinstance(event, Video):
            self._take_video(event, now)
        elif isinstance(event, HParams):
            self._take_hparams(event, now)
        elif isinstance(event, Rewind):
            raise EventError("a Rewind can't be emitted: call bus.rewind(step)")
        else:
            self._take_users_event(event, now)

    def _take_vector(self, event: Vector, now: float) -> None:
        from busylog.capture.vectors import Checked

        names = self._vector_names(event)
        vector = Checked(names[0] if names else "a vector", event.data)
        if vector.shape != (len(names),):
            raise EventError(f"a Vector with {len(names)} names has data of shape {vector.shape}")
        reduction = self._reduction(event, now)
        if reduction is not None and not (
            type(event.weight) in (int, float) and 0 <= event.weight < math.inf
        ):
            raise EventError(f"a Vector's weight must be a Python number from 0 up, not {event.weight!r:.60}")
        size = EVENT_BYTES + (VALUE_BYTES + 8) * len(names)
        self.inbox.refuse_if_too_large("the vector", size)
        axis, weight, step = event.axis, event.weight, self.resolve_step(event.step, event.axis)
        landed: Values = {}

        def build(arrived: bool) -> Scalars | Weighted | None:
            if not (arrived and names):
                return None
            values = scalars.as_stored(dict(zip(names, landed["data"].tolist(), strict=True)))
            if reduction is None:
                return Scalars(now, axis, step, values)
            reduction.step, reduction.values, reduction.weights = step, values, weight
            return reduction

        if self.inbox.make_room(size):
            self.inbox.put_reserved(Pending(vector.snapshot(landed, "data"), build), size)

    def _vector_names(self, event: Vector) -> list[str]:
        """Checked once, as they are the same at every step."""
        if isinstance(event.names, str) or not isinstance(event.names, Iterable):
            raise EventError(f"a Vector needs a list of names, not {event.names!r:.60}")
        prefix, given = checked_prefix(event.prefix), tuple(event.names)
        for known_prefix, known, names in self._vectors:
            if known == given and known_prefix == prefix:
                return names
        names = [prefix + checked_name(name) for name in given]
        if len(set(names)) < len(names):
            raise EventError(f"{Counter(names).most_common(1)[0][0]!r} is given twice in one event")
        self._vectors = [(prefix, given, names), *self._vectors[:15]]
        return names

    def _reduction(self, event: Metrics | Vector, now: float) -> Weighted | None:
        if event.reduce is None:
            if type(event.weight) is not int or event.weight != 1:
                raise EventError('a weight needs a reduction, such as reduce="mean"')
            return None
        how = sums.checked_how(event.reduce)
        if "rate" in (how.values() if isinstance(how, Mapping) else [how]):
            raise EventError('a step has no duration, so reduce="rate" needs a tracker')
        if isinstance(how, Mapping):
            how = {checked_prefix(event.prefix) + name: reduction for name, reduction in how.items()}
        return Weighted(how, time=now, axis=event.axis)

    def window_key(self, window: tuple[str, str, int | None, bool]) -> str:
        """Matches a tracker's window across ranks: by its prefix and step, and how often those have come."""
        self._windows[window] = count = self._windows.pop(window, 0) + 1
        if len(self._windows) > _MOST_WINDOW_KEYS:
            del self._windows[next(iter(self._windows))]
        return repr((*window, count))

    def _take_log(self, event: Log, now: float) -> None:
        level = checked_level(event.level)
        if not isinstance(event.message, str):
            raise EventError(f"a Log's message must be a string, not {type(event.message).__name__}")
        if not self._ranks.writes and level < self.lowest_level_sent:
            return
        message = utf8(event.message[:MAX_LOG_LENGTH]) + "..." * (len(event.message) > MAX_LOG_LENGTH)
        fields = _encoded(
            restore.LogFields(message, level, utf8(event.logger), utf8(event.file), int(event.line))
        )
        record = Data(now, None, None, "Log", fields, rank=self._ranks.rank)
        self.inbox.put_message(Message(record), EVENT_BYTES + len(fields))

    def _take_text(self, event: Text, now: float) -> None:
        name = checked_prefix(event.prefix) + checked_name(event.name)
        if not isinstance(event.data, str):
            raise EventError(f"the text {name!r} must be a string, not {type(event.data).__name__}")
        fields = _encoded(restore.TextFields(name, utf8(event.data), bool(event.markdown)))
        self.inbox.refuse_if_too_large(f"the text {name!r}", len(fields))
        step = self.resolve_step(event.step, event.axis)
        self.inbox.put(Data(now, event.axis, step, "Text", fields), EVENT_BYTES + len(fields))

    def _take_video(self, event: Video, now: float) -> None:
        # Imported here and not by the encoder: a fork during another thread's import can hang the child.
        from busylog.capture.frames import Frames
        from busylog.media import video

        name = checked_prefix(event.prefix) + checked_name(event.name)
        if not isinstance(event.fps, numbers.Real) or not 0.01 <= event.fps <= 1000:
            raise EventError(f"fps of the video {name!r} must be from 0.01 to 1000, not {event.fps!r:.80}")
        fps = float(event.fps)
        frames = path = None
        if isinstance(event.data, str | os.PathLike):
            path = Path(event.data).expanduser().absolute()
            if not path.is_file():
                raise EventError(f"the video {name!r} names {path}, which is not a file")
        else:
            frames = Frames(name, event.data, event.layout, event.value_range)
            self.inbox.refuse_if_too_large(f"the video {name!r}", frames.size)
        file = f"{self._session}-{next(self._media_count):06}{video.stored_suffix(path)}"
        step = self.resolve_step(event.step, event.axis)
        record = Data(now, event.axis, step, "Video", _encoded(restore.VideoFields(name, fps)), file)
        clip = Clip(record, name, fps, path, frames.size if frames else EVENT_BYTES)
        if self._ranks.writes and self.inbox.make_room(clip.size, media=True):
            if frames is not None:
                clip.source, clip.slot = frames.snapshot()
            self.inbox.put_clip(clip)

    def _take_hparams(self, event: HParams, now: float) -> None:
        name = None if event.name is None else checked_name(event.name)
        metrics: Values = {}
        on_devices: OnDevices = {}
        values = HParamsCopier(on_devices).copy(event.values)
        if event.metrics is not None:
            scalars.gather(event.metrics, "", metrics, on_devices)

        def build(_: bool) -> Data:
            fields = restore.HParamsFields(with_device_values(values, metrics), name, metrics or None)
            return Data(now, None, None, "HParams", _encoded(fields))

        size = scalars.size_of(metrics, on_devices) + len(msgspec.msgpack.encode(values))
        self.inbox.refuse_if_too_large("the hparams", size)
        if self.inbox.make_room(size):
            self.inbox.put_reserved(Pending(scalars.start_copies(on_devices, metrics), build), size)

    def _take_users_event(self, event: Event, now: float) -> None:
        if isinstance(event, GenericEvent):
            raise EventError("a GenericEvent can't be emitted: emit an event of its own class")
        # With a `step` field it lies on an axis, like any other event, and so a rewind can drop it.
        step = axis = None
        if "step" in event.__struct_fields__ and isinstance(event.step, numbers.Integral | None):  # type: ignore[attr-defined]
            axis = getattr(event, "axis", None)
            axis = axis if isinstance(axis, str) else "step"
            self.check_axis(axis)
            given = event.step  # type: ignore[attr-defined]
            step = self.steps[axis] if given is None else checked_step(given)
            event = msgspec.structs.replace(event, step=step)
        fields = msgspec.Raw(encode_users_event(event))
        self.inbox.refuse_if_too_large(type(event).__name__, len(fields))
        if axis is not None:
            self.resolve_step(step, axis)
        self.inbox.put(
            Data(now, axis, step, restore.register(type(event)), fields), EVENT_BYTES + len(fields)
        )
