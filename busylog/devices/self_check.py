"""Sends known values through a copy, and compares. This also loads the kernels that the copy needs."""

import threading
import time
from collections.abc import Callable

import torch

from busylog.devices.slots import Device, Slot

KNOWN_VALUES: dict[torch.dtype, tuple[float, ...]] = {
    torch.float32: (1 + 2**-23, -(2.0**100), 3.0),
    torch.bfloat16: (1 + 2**-7, -(2.0**100), 3.0),
    torch.float16: (1 + 2**-10, -65504.0, 3.0),
    torch.float64: (0.1, -1e300, 3.0),
    torch.int64: (2**62 + 1, -5, 3),
    torch.int32: (2**31 - 1, -5, 3),
    torch.int16: (2**15 - 1, -5, 3),
    torch.int8: (127, -5, 3),
    torch.uint8: (255, 0, 3),
    torch.bool: (True, False, True),
}
"""Each value is exact in its dtype, and the first of each tuple needs all of that dtype's bits."""


def known_tensors(dtype: torch.dtype, place: torch.device) -> list[torch.Tensor]:
    """Unlike `torch.tensor`, `full` doesn't wait for the device."""
    return [torch.full((), value, dtype=dtype, device=place) for value in KNOWN_VALUES[dtype]]


def fault_in(
    copy: Callable[[Slot, list[torch.Tensor]], None], device: Device, place: torch.device
) -> str | None:
    """Returns what is wrong with the copy, or None if it works. This waits for the device."""
    try:
        for dtype, values in KNOWN_VALUES.items():
            pool = device.pool_for(dtype, len(values))
            slot = device.snapshot(pool, len(values), copy, known_tensors(dtype, place))
            while not slot.passed():
                time.sleep(0.0002)
                # A daemon thread that is inside torch at exit aborts the process.
                if not threading.main_thread().is_alive():
                    raise SystemExit
            if (found := tuple(slot.scalars())) != values:
                return f"it gave {found} for the {dtype} values {values}"
            slot.release()
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None
