import numbers
from typing import Any, cast

from msgspec import Struct

from busylog.capture.copies import Copies
from busylog.capture.kinds.base import Fields, OnAxis, declare, full_name, put
from busylog.capture.producer import Producer
from busylog.errors import EventError

MAX_BINS = 512  # W&B takes no more.


class Bins(Struct):
    """A histogram of the finite values, with one more edge than counts, and the number of the others."""

    edges: list[float]
    counts: list[int]
    sum: float
    sum_of_squares: float
    nan: int
    inf: int


class _Options(OnAxis, kw_only=True):
    bins: int = 64


class Histogram(_Options):
    """A tensor or array of any shape, binned where it is. Subscribers get `Bins`."""

    name: str
    data: Any
    step: int | None = None


class _Stored(Fields):
    name: str
    data: Bins
    bins: int


@declare(Histogram, _Stored)
def take(producer: Producer, event: Histogram, now: float) -> None:
    from busylog.capture.arrays import Array
    from busylog.capture.histograms import Binned

    name, copies = full_name(event), Copies()
    if not isinstance(event.bins, numbers.Integral) or not 0 < event.bins <= MAX_BINS:
        raise EventError(f"the histogram {name!r} may have 1 to {MAX_BINS} bins, not {event.bins!r:.60}")
    copies.add(binned := Binned(Array(name, event.data), bins := int(event.bins)))
    if producer.ranks.writes:
        put(producer, event, now, _Stored(name, cast(Bins, binned.figures), bins), copies)
    else:
        producer.set_step(event.step, event.axis)
