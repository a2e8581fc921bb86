"""Bins a tensor where it is. `histc` and `bincount` would wait for the device, and fail on NaN.

Each operation here is a launch on the caller's thread, so whatever can wait is left to `unpack`.
"""

import math
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from busylog.capture.arrays import Array
from busylog.capture.checks import is_sparse
from busylog.capture.copies import Copies

_CHUNK = 1 << 22  # Bounds the float64 copies.
_LARGEST = sys.float_info.max


class Binned:
    """An array, of which only the bins are copied."""

    def __init__(self, name: str, data: Any, bins: int) -> None:
        self._zeros = 0
        """How many zeros a sparse tensor leaves out. They are only counted, as they may not fit in memory."""
        if is_sparse(data):
            stored = (data.detach().coalesce() if data.is_sparse else data.detach()).values().reshape(-1)
            has_gaps = len(stored) < data.numel()
            self._zeros = data.numel() - len(stored) - has_gaps
            data = torch.cat([stored, stored.new_zeros(int(has_gaps))])  # One zero puts 0 in the range.
        self._array, self._bins, self._scale = Array(name, data), bins, 0.0
        self.size = 100 * bins

    def snapshot(self, copies: Copies) -> None:
        tensor = self._array.as_tensor()
        self._array, self._scale = Array("the bins", pack(tensor, self._bins)), scale_of(tensor)
        self._array.snapshot(copies)

    def figures(self) -> dict[str, Any]:
        """The fields of `Bins`."""
        return unpack(self._array.flat(), self._bins, self._scale, self._zeros)


def scale_of(tensor: torch.Tensor) -> float:
    """Float64 values are halved, so that the width of their range is finite too."""
    return 0.5 if tensor.dtype is torch.float64 else 1.0


def pack(tensor: torch.Tensor, bins: int) -> torch.Tensor:
    """Bins the tensor into one int64 vector, which takes only one fill and one copy.

    The vector starts with a 1. Next come the counts, each plus one, of the bins, the highest value, NaN and
    infinity. Last come the bits of four floats for each chunk: minimum, maximum, sum and sum of squares.
    """
    chunks = torch.split(tensor.reshape(-1), _CHUNK) if tensor.numel() else ()
    packed = tensor.new_ones(bins + 4 + 4 * len(chunks), dtype=torch.int64)
    one, counts = packed[:1], packed[1 : bins + 4]
    figures = packed[bins + 4 :].view(torch.float64).view(len(chunks), 4)
    if not chunks:
        return packed

    def widened(chunk: torch.Tensor) -> torch.Tensor:
        return chunk * scale_of(chunk) if chunk.dtype is torch.float64 else chunk.double()

    for chunk, row in zip(chunks, figures, strict=True):
        values = widened(chunk)
        torch.amin(values.nan_to_num(_LARGEST, _LARGEST, _LARGEST), 0, out=row[0])
        torch.amax(values.nan_to_num(-_LARGEST, -_LARGEST, -_LARGEST), 0, out=row[1])
        finite = values.nan_to_num(0, 0, 0)
        torch.sum(finite, 0, out=row[2])
        torch.sum(finite.square_(), 0, out=row[3])  # `dot` would start cuBLAS.
    is_whole = len(chunks) == 1
    low, high = figures[0, :2] if is_whole else (figures[:, 0].amin(), figures[:, 1].amax())
    width = (high - low).clamp_min_(math.ulp(0))
    for chunk in chunks:
        # NaN and infinity come through the arithmetic as they are.
        places = (values if is_whole else widened(chunk)).sub_(low).div_(width).mul_(bins)
        index = places.nan_to_num_(bins + 1, bins + 2, bins + 2).long()
        counts.scatter_add_(0, index, one.expand(len(index)))
    return packed


def unpack(packed: NDArray[Any], bins: int, scale: float, zeros: int = 0) -> dict[str, Any]:
    *counts, at_the_top, nan, inf = (packed[1 : bins + 4] - 1).tolist()
    counts[-1] += at_the_top
    lows, highs, sums, squares = packed[bins + 4 :].view(np.float64).reshape(-1, 4).T.tolist()
    low, high = (min(lows) / scale, max(highs) / scale) if any(counts) else (0.0, 0.0)
    shares = (index / bins for index in range(bins + 1))
    edges = [low * (1 - share) + high * share for share in shares]
    if low == high:  # TensorBoard shows a constant as bins of no width, with every value in the last.
        edges, counts = [low] * (bins + 1), [0] * (bins - 1) + [counts[0] + zeros]
    elif zeros:
        counts[min(int(-low * scale / (high * scale - low * scale) * bins), bins - 1)] += zeros
    totals = {"sum": sum(sums) / scale, "sum_of_squares": sum(squares) / scale**2}
    return {"edges": edges, "counts": counts, **totals, "nan": nan, "inf": inf}
