"""`request` and `lines` work out what a chart shows. `terminal` and `figure` draw it."""

import math
import struct


def is_rounding_error(low: float, high: float) -> bool:
    """Whether values that span this range are all one number, as far as their type can tell."""
    if not (low < high and max(-low, high) < 1e38) or (low == round(low) and high == round(high)):
        return False
    is_single = struct.unpack("2f", struct.pack("2f", low, high)) == (low, high)
    return math.isclose(low, high, rel_tol=5e-7 if is_single else 1e-13)
