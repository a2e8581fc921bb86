"""The events that a script emits and a subscriber receives.

Building an event checks nothing and copies nothing: `Bus.emit` does both. A subscriber gets a new
event of the same class, with the step and wall time filled in, the prefix applied, and host data only.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Status = Literal["finished", "failed", "interrupted", "crashed"]
Reduction = Literal["mean", "sum", "min", "max", "last", "rate"]


class Event(Struct, kw_only=True):
    """The base of all events. Subclass it with fields of plain data to log events of your own."""

    wall_time: float = 0.0
    """Seconds since the epoch. Left at 0, it is the time of `emit`."""
    rank: int = 0


class Span(Struct, frozen=True, array_like=True):
    """What a timer measured. `device_seconds` is None for a block timed on the host."""

    start: float
    host_seconds: float
    device_seconds: float | None = None


# msgspec makes all of a class's own fields keyword-only or none, so options sit in base classes.
class _OnAxis(Event, kw_only=True):
    axis: str = "step"
    prefix: str | None = None


class _Reducible(_OnAxis, kw_only=True):
    reduce: Reduction | Mapping[str, Reduction] | None = None
    """Combines every value of a name at the step: over repeats, and over ranks."""
    weight: Any = 1


class _MetricsOptions(_Reducible, kw_only=True):
    partial: bool = False
    """Set by the bus on values that were combined without some ranks."""
    span: Span | None = None
    """Set by the bus on a timer's values."""


class Metrics(_MetricsOptions):
    """Named scalars: Python or NumPy numbers, or tensors of one element on any device.

    Nested mappings and `prefix` are joined to names with a slash. None is skipped.
    """

    values: Mapping[str, Any]
    step: int | None = None


class Vector(_Reducible):
    """A tensor or array of one dimension, with a name for each element. Subscribers get it as `Metrics`."""

    names: Sequence[str]
    data: Any
    step: int | None = None


class _LogOptions(Event, kw_only=True):
    level: int | str = 20
    """As in `logging`, by number or by name. Subscribers get the number."""
    logger: str = ""
    file: str = ""
    line: int = 0


class Log(_LogOptions):
    """A line of text. Other ranks' warnings and errors reach the writer."""

    message: str


class _TextOptions(_OnAxis, kw_only=True):
    markdown: bool = False


class Text(_TextOptions):
    """A string, shown as typed unless `markdown=True`."""

    name: str
    data: str
    step: int | None = None


class _VideoOptions(_OnAxis, kw_only=True):
    fps: float = 30
    layout: str | None = None
    """The order of the dimensions, such as "THWC", where the shape leaves it in doubt."""
    value_range: tuple[float, float] | None = None
    """The values of black and white: 0 to 1 for floats and 0 to 255 for integers, unless given."""


class Video(_VideoOptions):
    """Frames (a tensor on any device, an array, or a list of either) or the path of a video file.

    Subscribers get the `Path` of the encoded file in `data`.
    """

    name: str
    data: Any
    step: int | None = None


class _HParamsOptions(Event, kw_only=True):
    name: str | None = None
    metrics: Mapping[str, Any] | None = None


class HParams(_HParamsOptions):
    """A run's settings: a mapping, Namespace, dataclass or msgspec struct. Several merge.

    `name` nests them under one key, and `metrics` gives final results to show beside them.
    """

    values: Any


class _RewindOptions(Event, kw_only=True):
    axis: str = "step"
    after: float | None = None


class Rewind(_RewindOptions):
    """Tells a subscriber that `step` and all later steps on `axis` were dropped.

    After `Bus.load_state_dict`, `after` is the checkpoint's wall time: everything emitted since then was
    dropped, on every axis, and `step` is the one that follows the checkpoint's.
    """

    step: int


class GenericEvent(Event):
    """An event whose class is not loaded in this process, or no longer fits the stored fields."""

    kind: str
    fields: Any
