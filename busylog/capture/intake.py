"""What `emit` does: check an event, snapshot it, and append it to the inbox."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from gc import is_tracked
from time import time
from typing import Any

from busylog.capture import media, scalars, texts, weighted
from busylog.capture.context import MAX_STEP, Context, checked_step, checked_time
from busylog.capture.inbox import Inbox
from busylog.capture.pending import Pending, Values
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES, OnDevices, checked_name, checked_prefix
from busylog.capture.weighted import Weighted
from busylog.devices.finding import blame_transform
from busylog.errors import EventError
from busylog.events import (
    Alert,
    Audio,
    Event,
    File,
    Histogram,
    HParams,
    Image,
    Log,
    Metrics,
    Progress,
    Table,
    Text,
    Vector,
    Video,
)
from busylog.journal.records import Scalars
from busylog.reduce import sums
from busylog.reduce.ranks import Ranks

PLAIN_VALUE_BYTES = VALUE_BYTES + 30
_MOST_PLAIN_NAMES, _LONGEST_PLAIN_NAME = 100_000, 200
_MOST_WINDOW_KEYS = 1000
_UNWEIGHTED = Metrics({}).weight


class Intake(Context):
    def __init__(self, inbox: Inbox, session: str, ranks: Ranks) -> None:
        super().__init__(inbox, session, ranks)
        self._plain_names: set[str] = set()
        """Names that have passed their checks, and last came with a Python number."""
        self._vectors: list[tuple[str, tuple[str, ...], list[str]]] = []
        self._windows: dict[tuple[str, str, int | None, bool], int] = {}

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
                and self.steps["step"] <= step <= MAX_STEP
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
        if not isinstance(event, Event):
            raise EventError(
                f"emit takes an event, such as Metrics({{'loss': loss}}, step), not {type(event).__name__}"
            )
        try:
            if isinstance(event, Metrics):
                self._take_metrics(event)
            else:
                take = next(_TAKERS[kind] for kind in type(event).__mro__ if kind in _TAKERS)
                take(self, event, checked_time(event.wall_time))
        except RuntimeError as error:
            blame_transform(error)
            raise

    def _take_metrics(self, event: Metrics) -> None:
        now = time() if event.wall_time == 0.0 else checked_time(event.wall_time)
        if (event.reduce is not None or event.weight is not _UNWEIGHTED) and (
            update := self._reduction(event, now)
        ):
            self.check_axis(event.axis)
            update.step = self.steps[event.axis] if event.step is None else checked_step(event.step)
            update.highest = max(update.step, self.highest_step(event.axis))
            weighted.put(self.inbox, update, event.values, event.weight, checked_prefix(event.prefix))
            self.resolve_step(update.step, event.axis)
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
        highest = self.highest_step(axis)
        landed: Values = {}

        def build(arrived: bool) -> Scalars | Weighted | None:
            if not (arrived and names):
                return None
            values = scalars.as_stored(dict(zip(names, landed["data"].tolist(), strict=True)))
            if reduction is None:
                return Scalars(now, axis, step, values)
            reduction.step, reduction.highest = step, highest
            reduction.values, reduction.weights = values, weight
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


_TAKERS: dict[type, Callable[[Intake, Any, float], None]] = {
    Alert: texts.take_alert,
    Audio: media.take_audio,
    Event: texts.take_users_event,
    File: media.take_file,
    Histogram: media.take_histogram,
    HParams: texts.take_hparams,
    Image: media.take_image,
    Log: texts.take_log,
    Progress: texts.take_progress,
    Table: texts.take_table,
    Text: texts.take_text,
    Vector: Intake._take_vector,
    Video: media.take_video,
}
