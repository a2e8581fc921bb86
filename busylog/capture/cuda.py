"""Every call that busylog makes to CUDA."""

import ctypes
import threading
from contextlib import AbstractContextManager, nullcontext

import torch

from busylog.capture.device import Device, Fence, Pinned
from busylog.warner import Warner

_RELAXED_CAPTURE_MODE = 2
_ALREADY_SELECTED = nullcontext()
_reader = threading.local()
_warn = Warner()


class _AsDeviceMemory:
    def __init__(self, pinned: torch.Tensor) -> None:
        self.__cuda_array_interface__ = {
            "shape": tuple(pinned.shape),
            "typestr": "|u1",
            "data": (pinned.data_ptr(), False),
            "version": 3,
        }


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self._device = torch.device("cuda", index)

    def selected(self) -> AbstractContextManager[object]:
        if torch.cuda.current_device() == self._index:
            return _ALREADY_SELECTED
        return torch.cuda.device(self._index)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def pin(self, size: int) -> Pinned:
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        try:
            mapped = torch.as_tensor(_AsDeviceMemory(tensor), device=self._device)
        except (RuntimeError, TypeError, ValueError):
            return Pinned(tensor.numpy(), tensor, None)
        # torch makes a copy if it takes the memory to be another device's, and the host would never see that.
        return Pinned(tensor.numpy(), tensor, mapped if mapped.data_ptr() == tensor.data_ptr() else None)

    def new_fence(self, timing: bool) -> Fence:
        return torch.Event(self._device, enable_timing=timing)  # Records far faster than torch.cuda.Event.

    def prepare_reader(self) -> None:
        previous = getattr(_reader, "index", None)
        if previous != self._index:
            torch.cuda.set_device(self._index)  # Else the first call creates a context on device 0.
            _reader.index = self._index
            if previous is None:
                _relax_capture_mode()


def _relax_capture_mode() -> None:
    """Without this, a query on this thread breaks a graph capture on any other."""
    try:
        if torch.version.hip:
            exchange = ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
        else:
            exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        if code := exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))):
            raise OSError(f"driver error {code}")
    except (OSError, AttributeError) as error:
        _warn(f"could not make room for graph captures ({error}): call bus.flush() before capturing a graph")


def device_in_use() -> torch.device:
    """The current device, unless the script works on another and never made that one current."""
    current = torch.cuda.current_device()
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True)
    if not has_context(current):
        current = next(filter(has_context, range(torch.cuda.device_count())), current)
    return torch.device("cuda", current)
