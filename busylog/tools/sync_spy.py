"""Notes the calls that make the host wait for a device, by the user's line that made each.

It patches `Tensor` itself, since a `TorchFunctionMode` misses other threads and backward hooks.
"""

import functools
import linecache
import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

import msgspec
import torch
from torch.utils.weak import WeakIdKeyDictionary

_LOG_IT = (
    "log the tensor itself with bus.emit(Metrics(...)), average it with a tracker, or show bus.latest(name)"
)
_KEEP_IT = "keep it on the device: busylog's Vector, Image, Video and Histogram take device tensors"
_TIME_IT = "time the block with `with bus.timer(name):`, which uses the device's clock"
_OTHER = "a device operation"
_TENSOR_CALLS = {
    "item": (".item()", _LOG_IT),
    "__float__": ("float()", _LOG_IT),
    "__int__": ("int()", _LOG_IT),
    "__index__": ("a tensor as an index", "keep the number on the host, or use a mask"),
    "__bool__": ("if tensor:", "use torch.where, or test it less often; Watch can alert on NaN"),
    "__repr__": ("printing a tensor", "emit Progress(..., values=...), or show bus.latest(name)"),
    "__format__": ("printing a tensor", "emit Progress(..., values=...), or show bus.latest(name)"),
    "cpu": (".cpu()", _KEEP_IT),
    "to": (".cpu()", _KEEP_IT),
    "tolist": (".tolist()", _KEEP_IT),
    "numpy": (".numpy()", _KEEP_IT),
    "__array__": (".numpy()", _KEEP_IT),
}
_ADVICE = dict(_TENSOR_CALLS.values()) | {
    "synchronize()": _TIME_IT,
    _OTHER: "avoid boolean masks, nonzero and unique, and copy from pinned memory with non_blocking=True",
}
_TORCH, _BUSYLOG = (
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "busylog")
)
_LIBRARIES = (
    _TORCH,
    _BUSYLOG,
    "<",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_TORCHS_WARNING = "called a synchronizing CUDA operation"


class Finding(msgspec.Struct):
    file: str
    line: int
    call: str
    source: str
    instead: str
    count: int = 0
    seconds: float | None = None


class Spy:
    def __init__(self) -> None:
        self._found: dict[bool, dict[tuple[str, int, str], Finding]] = {True: {}, False: {}}
        """The calls on device tensors are under True, and those that would wait on a GPU under False."""
        self._thread = threading.local()
        self._on_host = WeakIdKeyDictionary()

    def install(self) -> None:
        for name, (call, _) in _TENSOR_CALLS.items():
            setattr(torch.Tensor, name, self._watched(getattr(torch.Tensor, name), call, name))
        owners: list[Any] = [torch.cuda, torch.cuda.Stream, torch.cuda.Event, torch.accelerator, torch.cpu]
        for owner in owners:
            owner.synchronize = self._watched(owner.synchronize, "synchronize()", "synchronize")
        warnings.filterwarnings("always", _TORCHS_WARNING)
        show = warnings.showwarning

        def show_or_note(message: Any, *details: Any, **options: Any) -> None:
            if not str(message).startswith(_TORCHS_WARNING):
                show(message, *details, **options)
            elif not getattr(self._thread, "is_inside", False):
                self._note(sys._getframe(1), _OTHER, True, None)

        warnings.showwarning = show_or_note
        if torch.version.cuda or torch.version.hip:  # Deferred, so that the spy doesn't start CUDA.
            torch.cuda._lazy_call(lambda: torch._C._cuda_set_sync_debug_mode(1))  # type: ignore[no-untyped-call]

    def results(self) -> tuple[bool, list[Finding]]:
        measured = bool(torch.cuda.is_initialized() or self._found[True])  # type: ignore[no-untyped-call]
        findings = self._found[measured].values()
        return measured, sorted(findings, key=lambda found: (-(found.seconds or 0), -found.count))

    def _watched(self, original: Callable[..., Any], call: str, name: str) -> Callable[..., Any]:
        thread = self._thread

        @functools.wraps(original)
        def watched(*arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or getattr(thread, "is_inside", False):
                return original(*arguments, **options)
            if name == "to" and not _is_to_the_host(arguments, options):
                return original(*arguments, **options)
            thread.is_inside, start = True, perf_counter()
            try:
                result = original(*arguments, **options)
                seconds, frame = perf_counter() - start, sys._getframe(1)
                if name == "synchronize":
                    self._note(frame, call, torch.cuda.is_initialized(), seconds)  # type: ignore[no-untyped-call]
                elif not arguments[0].is_cpu:
                    self._note(frame, call, True, seconds)
                elif self._would_wait(frame, call, arguments[0]):
                    self._note(frame, call, False, seconds)
                return result
            finally:
                thread.is_inside = False

        return watched

    def _would_wait(self, frame: FrameType, call: str, tensor: torch.Tensor) -> bool:
        """Whether this CPU tensor would be on the device, if there were one."""
        place = (frame.f_code, frame.f_lineno)
        if call == ".cpu()":
            self._on_host[tensor], self._thread.copied_at = True, place
        elif tensor in self._on_host or getattr(self._thread, "copied_at", None) == place:
            return False
        if frame.f_code.co_filename.startswith(_TORCH):
            return False  # torch keeps optimizers' step counters and loaders' seeds on the host.
        caller: FrameType | None = frame
        while caller is not None:
            is_getting = caller.f_code.co_name == "__getitem__"
            is_sample = is_getting and hasattr(caller.f_locals.get("self"), "__len__")
            if is_sample or caller.f_code.co_filename.startswith(os.path.join(_TORCH, "utils", "data")):
                return False
            caller = caller.f_back
        return True

    def _note(self, frame: FrameType | None, call: str, on_device: bool, seconds: float | None) -> None:
        if frame is not None and frame.f_code.co_filename.startswith(_BUSYLOG) and not on_device:
            return
        while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        if frame is None:
            return
        file, line = os.path.abspath(frame.f_code.co_filename), frame.f_lineno
        found = self._found[on_device].get((file, line, call))
        if found is None:
            source = linecache.getline(file, line).strip()
            found = Finding(file, line, call, source, _ADVICE[call])
            self._found[on_device][file, line, call] = found
        found.count += 1
        if on_device and seconds is not None:
            found.seconds = (found.seconds or 0) + seconds


def _is_to_the_host(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """On a CPU, `.to(device)` is how data goes to the device, so only the word "cpu" in the source counts."""
    target = options.get("device", arguments[1] if len(arguments) > 1 else None)
    if options.get("non_blocking") or not isinstance(target, str | torch.device) or str(target) != "cpu":
        return False
    frame = sys._getframe(2)
    return not arguments[0].is_cpu or "cpu" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
