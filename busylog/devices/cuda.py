"""The calls that busylog makes to CUDA. The private ones are in `torch_internals.py`."""

import ctypes
import threading
from contextlib import AbstractContextManager, suppress

import torch

from busylog._base.warner import Warner
from busylog.devices import self_check
from busylog.devices.slots import Device, Fence, Pinned, Pool, Slot, copy_stacked
from busylog.devices.torch_internals import copy_in_one_launch

CHECK_SECONDS = 10.0
"""How long a device's first use waits for its self-check. The device may be waiting for this very thread."""

_RELAXED_CAPTURE_MODE = 2
_reader = threading.local()


class _AsDeviceMemory:
    def __init__(self, pinned: torch.Tensor) -> None:
        self.__cuda_array_interface__ = {
            "shape": tuple(pinned.shape),
            "typestr": "|u1",
            "data": (pinned.data_ptr(), False),
            "version": 3,
        }


class CudaDevice(Device):
    """Copies scalars in one launch, through torch's private calls, once it has seen those work."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.one_launch_fault: str | None = "the self-check has not finished"
        self._index, self.place = index, torch.device("cuda", index)
        self._warn = Warner()
        # On its own thread, the check is outside the caller's stream, `vmap`, autocast and dispatch modes.
        self._unstarted = [threading.Thread(target=self._check, name="busylog self-check", daemon=True)]

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._index)

    def is_current(self) -> bool:
        return torch.cuda.current_device() == self._index

    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def pin(self, size: int) -> Pinned:
        mode = self._set_capture_mode(_RELAXED_CAPTURE_MODE)
        try:
            tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        finally:
            self._set_capture_mode(mode)
        try:
            mapped = torch.as_tensor(_AsDeviceMemory(tensor), device=self.place)
        except (RuntimeError, TypeError, ValueError):
            return Pinned(tensor.numpy(), tensor, None)
        # torch makes a copy if it takes the memory to be another device's, and the host would never see that.
        return Pinned(tensor.numpy(), tensor, mapped if mapped.data_ptr() == tensor.data_ptr() else None)

    def new_fence(self, timing: bool) -> Fence:
        return torch.Event(self.place, enable_timing=timing)  # Records far faster than torch.cuda.Event.

    def prepare_reader(self) -> None:
        previous = getattr(_reader, "index", None)
        if previous != self._index:
            torch.cuda.set_device(self._index)  # Else the first call creates a context on device 0.
            _reader.index = self._index
            if previous is None:
                self._set_capture_mode(_RELAXED_CAPTURE_MODE)

    def copy_scalars(self, slot: Slot, tensors: list[torch.Tensor]) -> None:
        if self.one_launch_fault is None and tensors[0].dtype in self_check.KNOWN_VALUES:
            try:
                return copy_in_one_launch(slot, tensors)
            except RuntimeError:  # Only these tensors or this slot may be at fault, so try again next time.
                pass
        return copy_stacked(slot, tensors)

    def _grow(self, pool: Pool) -> Slot:
        # The first slot starts the self-check. At exit no thread can start, so the public copy is used.
        with suppress(IndexError, RuntimeError):
            check = self._unstarted.pop()
            check.start()
            check.join(CHECK_SECONDS)
        return super()._grow(pool)

    def _check(self) -> None:
        with suppress(RuntimeError):  # A device that has failed fails the checks too.
            self.prepare_reader()
        public_fault = self_check.fault_in(copy_stacked, self, self.place)
        self.one_launch_fault = fault = self_check.fault_in(copy_in_one_launch, self, self.place)
        if public_fault:
            self._warn(
                f"{self.place} failed its self-check ({public_fault}), so values logged from it may be "
                "wrong or lost. Run `busylog doctor`"
            )
        elif fault:
            self._warn(
                f"the one-launch copy doesn't work on {self.place} ({fault}). busylog uses torch's public "
                "copy instead, which is a little slower and still never waits"
            )

    def _set_capture_mode(self, mode: int) -> int:
        """Sets this thread's mode and returns the old one. Only relaxed queries spare others' captures."""
        exchanged = ctypes.c_int(mode)
        try:
            if torch.version.hip:
                exchange = ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
            else:
                exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
            if code := exchange(ctypes.byref(exchanged)):
                raise OSError(f"driver error {code}")
        except (OSError, AttributeError) as error:
            self._warn(f"could not make room for graph captures ({error}): call bus.flush() before each")
        return exchanged.value
