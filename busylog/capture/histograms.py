"""Bins a tensor where it is. `histc` and `bincount` would wait for the device, and fail on NaN."""

import math
import sys

import torch

from busylog.events import Bins

_CHUNK = 1 << 22  # Bounds the float64 copies.


def pack(tensor: torch.Tensor, bins: int) -> torch.Tensor:
    """The counts, those of NaN and infinity, the lowest and highest value, the sum and that of squares."""
    flat = tensor.reshape(-1)
    chunks = [flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK)]
    low = flat.new_full((), math.inf, dtype=torch.float64)
    high, sums = -low, low.new_zeros(2)
    for chunk in chunks:
        values = chunk.double()
        low = low.minimum(values.nan_to_num(math.inf, math.inf, math.inf).amin())
        high = high.maximum(values.nan_to_num(-math.inf, -math.inf, -math.inf).amax())
    counts = flat.new_zeros(bins + 2, dtype=torch.int64)
    for chunk in chunks:
        values = chunk.double()
        finite = values.nan_to_num(0, 0, 0)
        sums += torch.stack([finite.sum(), finite.dot(finite)])
        # Halved, so that the range is finite. If it is empty, all goes in the middle.
        index = (
            finite.div_(2)
            .sub_(low / 2)
            .div_(high / 2 - low / 2)
            .nan_to_num_(0.5)
            .mul_(bins)
            .clamp_(0, bins - 1)
            .long()
        )
        index.masked_fill_(values.isnan(), bins).masked_fill_(values.isinf(), bins + 1)
        counts.scatter_add_(0, index, torch.ones_like(index))
    return torch.cat([counts.double(), torch.stack([low, high]), sums])


def unpack(packed: list[float]) -> Bins:
    *counts, nan, inf, low, high, total, squares = packed
    if low > high:
        low = high = 0.0
    if low == high:
        margin = max(abs(low) / 1024, 0.5)
        low, high = max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max)
    shares = (index / len(counts) for index in range(len(counts) + 1))
    edges = [low * (1 - share) + high * share for share in shares]
    return Bins(edges, list(map(int, counts)), total, squares, int(nan), int(inf))
