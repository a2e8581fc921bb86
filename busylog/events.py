"""The events that a script emits and a subscriber receives.

Building an event checks nothing and copies nothing: `Bus.emit` does both. A subscriber gets a new
event of the same class, with the step and wall time filled in, the prefix applied, and host data only.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Status = Literal["finished", "failed", "interrupted", "crashed"]
AlertLevel = Literal["info", "warning", "error"]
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
    note: str | None = None
    """Set by the bus on a tracker's averages, to the note given or else to an empty string."""
    span: Span | None = None
    """Set by the bus on a timer's values."""


# Batches of these, if the collector tracked them, would set off full collections in the trainer.
class Metrics(_MetricsOptions, gc=False):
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
    function: str = ""
    shown: bool | None = None
    """Whether the console and the text log show it. By default they do from INFO up."""
    format: str = ""


class Log(_LogOptions):
    """A line of text. Other ranks' warnings and errors reach the writer."""

    message: str


class _AlertOptions(Event, kw_only=True):
    level: AlertLevel = "warning"


class Alert(_AlertOptions):
    """Something for a person to hear of. It goes to the console, W&B and any `Webhook`, from any rank."""

    title: str
    text: str = ""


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


class _ImageOptions(_OnAxis, kw_only=True):
    caption: str | Sequence[str] | None = None
    """One for the picture or the grid, or one for each of a batch, which then stays apart."""
    layout: str | None = None
    value_range: tuple[float, float] | None = None


class Image(_ImageOptions):
    """A tensor, array, PIL image, Matplotlib figure or file; or a batch or list of them, shown as a grid.

    Subscribers get a list of PNG files in `data`, and in `caption` a list to match, or None.
    """

    name: str
    data: Any
    step: int | None = None


class _AudioOptions(_OnAxis, kw_only=True):
    sample_rate: int | None = None


class Audio(_AudioOptions):
    """Samples from -1 to 1, in one channel or several, or a WAV file. Subscribers get a `Path`."""

    name: str
    data: Any
    step: int | None = None


class Bins(Struct):
    """A histogram of the finite values, with one more edge than counts, and the number of the others."""

    edges: list[float]
    counts: list[int]
    sum: float
    sum_of_squares: float
    nan: int
    inf: int


class _HistogramOptions(_OnAxis, kw_only=True):
    bins: int = 64


class Histogram(_HistogramOptions):
    """A tensor or array of any shape, binned where it is. Subscribers get `Bins`."""

    name: str
    data: Any
    step: int | None = None


class _TableOptions(_OnAxis, kw_only=True):
    columns: Sequence[str] | None = None


class Table(_TableOptions):
    """A list of rows or of dicts, a dict of columns, or a DataFrame. Subscribers get rows and `columns`."""

    name: str
    data: Any
    step: int | None = None


class _FileOptions(_OnAxis, kw_only=True):
    kind: str = "file"
    aliases: Sequence[str] = ()


class File(_FileOptions):
    """The path of a checkpoint or other file, for W&B to keep as an artifact.

    It is not copied. Subscribers get its `Path`, or None if it has changed since.
    """

    name: str
    data: Any
    step: int | None = None


class _ProgressOptions(Event, kw_only=True):
    epoch: int | None = None
    values: Mapping[str, Any] | None = None
    """Scalars or strings, which are shown and not charted."""
    suffix: str = ""
    done: bool = False
    """Ends a phase that has no total, or stops short of it."""


class Progress(_ProgressOptions):
    """How far a phase has got, for the console and the text log. Its step is the phase's own, on no axis."""

    phase: str
    step: int
    total: int | None = None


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


class TensorBoardRecord(Event):
    """A serialised `Event` of TensorBoard's own, written as it is: for a graph, a mesh or another plugin."""

    data: bytes


CHARTED: tuple[type[Event], ...] = (Metrics, HParams, Text, Image, Audio, Video, Histogram, Table, Rewind)
"""What every backend with charts takes."""
