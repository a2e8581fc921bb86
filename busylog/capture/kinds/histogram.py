from typing import cast

from msgspec import Struct, ValidationError, convert, structs

from busylog.capture.checks import whole
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError

MAX_BINS = 512  # W&B takes no more.


class Bins(Struct):
    """The contents of a `Histogram`.

    Attributes:
        edges: The bins' edges, in rising order. There is one more than there are counts.
        counts: How many finite values lie in each bin.
        sum: The sum of the finite values.
        sum_of_squares: The sum of their squares.
        nan: How many values were NaN.
        inf: How many were infinite.
    """

    edges: list[float]
    counts: list[int | float]
    sum: float
    sum_of_squares: float
    nan: int
    inf: int


class Histogram(Named, kw_only=True):
    """The distribution of a tensor's values, binned on the tensor's own device.

    Args:
        name: Its name.
        data: A tensor or array of any shape, or `Bins` that you have made yourself.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        bins: How many equal bins to make, up to 512.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: The `Bins`.
        bins: How many there are.
    """

    bins: int = 64


class _Stored(Fields):
    name: str
    data: Bins
    bins: int


@declare(Histogram, _Stored)
def take(event: Histogram, capture: Capture) -> None:
    from busylog.capture.histograms import Binned

    if isinstance(event.data, Bins):
        given = _checked(capture.name, event.data)
        capture.put(_Stored(capture.name, given, len(given.counts)))
        return
    if (bins := whole(event.bins)) is None or not 0 < bins <= MAX_BINS:
        raise EventError(
            f"the histogram {capture.name!r} may have 1 to {MAX_BINS} bins, not {event.bins!r:.60}"
        )
    capture.copies.add(binned := Binned(capture.name, event.data, bins))
    capture.put(_Stored(capture.name, cast(Bins, binned.figures), bins))


def _checked(name: str, given: Bins) -> Bins:
    try:
        bins = convert(structs.asdict(given), Bins)
    except ValidationError as error:
        raise EventError(f"the bins of the histogram {name!r} can't be logged: {error}") from None
    if not 0 < len(bins.counts) == len(bins.edges) - 1 <= MAX_BINS:
        raise EventError(f"the histogram {name!r} needs 1 to {MAX_BINS} counts, and one edge more")
    return bins
