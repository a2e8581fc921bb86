"""Checks many small frames of events at once, and makes one frame of them.

A slow loop writes a frame for each step, so a long run has millions. No Python runs for each of them here.
"""

from functools import lru_cache
from itertools import repeat
from operator import itemgetter

import numpy as np
from google_crc32c import extend
from google_crc32c import value as crc32c

from busylog.journal.format import EVENTS, FRAME_HEADER_SIZE, FRAME_MAGIC, Frame, sealed

_SHORT_ARRAY, _MOST_IN_A_SHORT_ARRAY, _LONG_ARRAY = 0x90, 15, b"\xdd"
"""msgpack opens a short array with one byte, which counts its items."""
_START = np.dtype(
    [
        ("magic", "V4"),
        ("kind", "u1"),
        ("first", "<u8"),
        ("count", "<u4"),
        ("length", "<u4"),
        ("checksum", "<u4"),
        ("seal", "V4"),
        ("opening", "u1"),
    ]
)
"""A frame's header, and the first byte of its payload."""
_records_of = itemgetter(slice(_START.itemsize - len(FRAME_MAGIC), None))


@lru_cache(1024)
def _share_of_header(length: int) -> int:
    """What a sound header changes in the checksum of the payload behind it, which has this length.

    A checksum is linear, and is the same for every sealed header. So one checksum tests both parts.
    """
    header, payload = sealed(FRAME_MAGIC.ljust(FRAME_HEADER_SIZE - 4)), bytes(length)
    return int(crc32c(header + payload) ^ crc32c(payload))


def joined(data: bytes) -> tuple[Frame, int] | None:
    """Joins the frames that `data` begins with, up to the first that is not small, sound and next in turn.

    Returns the frame, which has no layouts yet, and how many bytes it took.
    """
    pieces = data.split(FRAME_MAGIC)[1:]
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces)) + len(FRAME_MAGIC)
    at_each_byte = np.ndarray(len(data), f"V{_START.itemsize}", data + bytes(_START.itemsize), strides=1)
    starts = at_each_byte[sizes.cumsum() - sizes].view(_START)
    counts, lengths = starts["count"].astype(np.uint64), np.maximum(sizes - FRAME_HEADER_SIZE, 0)
    different = np.unique(lengths)
    shares = np.array(list(map(_share_of_header, different.tolist())))[different.searchsorted(lengths)]
    found = np.fromiter(map(extend, repeat(crc32c(FRAME_MAGIC)), pieces), np.int64, len(pieces))
    is_fit = (
        (starts["kind"] == EVENTS)
        & (starts["length"] == lengths)
        & (lengths > 0)
        & (found ^ shares == starts["checksum"])
        & (starts["first"] == starts["first"][0] + counts.cumsum() - counts)
        & (counts <= _MOST_IN_A_SHORT_ARRAY)
        & (starts["opening"] == _SHORT_ARRAY + counts)
    )
    if not (fit := len(pieces) if is_fit.all() else int(is_fit.argmin())):
        return None
    size, first, count = int(sizes[:fit].sum()), int(starts["first"][0]), int(counts[:fit].sum())
    payload = b"".join([_LONG_ARRAY, count.to_bytes(4, "big"), *map(_records_of, pieces[:fit])])
    return Frame(EVENTS, first, first + count, payload), size
