from typing import cast

from msgspec import Struct

from busylog.capture.checks import whole
from busylog.capture.kinds.base import Capture, Fields, Named, declare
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


class Histogram(Named, kw_only=True):
    """A tensor or array of any shape, binned where it is. Subscribers get `Bins`."""

    bins: int = 64


class _Stored(Fields):
    name: str
    data: Bins
    bins: int


@declare(Histogram, _Stored)
def take(event: Histogram, capture: Capture) -> None:
    from busylog.capture.histograms import Binned

    if (bins := whole(event.bins)) is None or not 0 < bins <= MAX_BINS:
        raise EventError(
            f"the histogram {capture.name!r} may have 1 to {MAX_BINS} bins, not {event.bins!r:.60}"
        )
    capture.copies.add(binned := Binned(capture.name, event.data, bins))
    capture.put(_Stored(capture.name, cast(Bins, binned.figures), bins))
