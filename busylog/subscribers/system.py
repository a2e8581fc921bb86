"""Samples the machine, and logs it on a time axis."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import truediv
from typing import Any

from busylog.errors import SubscriberError, needs_extra
from busylog.events import Event, Metrics
from busylog.subscribers.base import Run, Subscriber

AXIS = "seconds"
_GIB = 2**30


def _started_cuda() -> Any:
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _names(entry: str, index: int, uuid: str) -> bool:
    """Whether an entry of `CUDA_VISIBLE_DEVICES` refers to the GPU with this index and UUID."""
    return int(entry) == index if entry.isdecimal() else uuid.startswith(entry)


class SystemMetrics(Subscriber):
    """Logs the use of the CPU, memory, disk and GPUs of the writer's machine. It needs the `system` extra.

    The metrics are on the axis `seconds`, which counts from when the run first began. It samples from its own
    thread, and never touches a CUDA context. Its name in a config is `system`. These names are logged, each
    under `system/`:

    - `cpu_percent`, `memory_percent`, `disk_free_gib`, `process_cpu_percent` and `process_memory_gib` come
      from psutil.
    - `gpuN/percent`, `gpuN/memory_gib`, `gpuN/watts` and `gpuN/celsius` come from NVML, for each GPU in
      `CUDA_VISIBLE_DEVICES`. Once torch has started CUDA, N is torch's own index.
    - `gpuN/torch_allocated_gib` and `gpuN/torch_reserved_gib` come from torch's allocator, once the script
      uses that GPU.
    - `bus_lag` is the number of events that the slowest subscriber has yet to get, and `bus_mib` is the
      memory that the bus holds.

    Args:
        every: The seconds between samples, which must be at least 1. The default is 10.
    """

    accepts = ()

    def __init__(self, *, every: float = 10.0) -> None:
        if not every >= 1:
            raise SubscriberError(
                f"every must be at least 1, as the axis counts whole seconds, not {every!r}"
            )
        import psutil

        try:
            import pynvml
        except ImportError:
            raise SubscriberError(needs_extra("SystemMetrics", "system")) from None
        self.tick_interval = every
        self._psutil, self._nvml = psutil, pynvml

    def open(self, run: Run) -> None:
        self._run, self._process = run, self._psutil.Process()
        # The wall clock covers the time between attempts. If it was set back, the axis still goes on.
        since_first = max(
            time.time() - run.state.setdefault("began", time.time()), run.state.get("seconds", 0)
        )
        self._began: float = time.monotonic() - since_first
        run.save_state()
        self._disk, self._has_driver = str(run.dir or "."), False
        with suppress(self._nvml.NVMLError):
            self._nvml.nvmlInit()
            self._has_driver = True
        self._psutil.cpu_percent(), self._process.cpu_percent()  # Each call measures from the last call.

    def write(self, events: Sequence[Event]) -> None:
        pass

    def tick(self) -> None:
        values = {}
        for name, read in self._readings():
            # Not every card has every sensor.
            with suppress(self._nvml.NVMLError, self._psutil.Error, OSError):
                values[name] = read()
        # After a sample that was late, the next may come within the same second.
        seconds = max(int(time.monotonic() - self._began), self._run.state.get("seconds", 0))
        self._run.emit(Metrics(values, seconds, axis=AXIS, prefix="system"))
        self._run.state["seconds"] = seconds + 1
        with suppress(OSError):
            self._run.save_state()

    def _visible_gpus(self) -> list[Any]:
        """Returns NVML's handles in CUDA's order. Like CUDA, it stops at an entry that names no one GPU."""
        nvml, visible = self._nvml, []
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        uuids = list(map(nvml.nvmlDeviceGetUUID, handles))
        # CUDA and NVML may number the GPUs differently, so use torch's order once it has started CUDA.
        if cuda := _started_cuda():
            known = [f"GPU-{cuda.get_device_properties(index).uuid}" for index in range(cuda.device_count())]
            if set(known) <= set(uuids):
                return list(map(nvml.nvmlDeviceGetHandleByUUID, known))
        for name in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).split(",")):
            matches = [uuid for index, uuid in enumerate(uuids) if name and _names(name, index, uuid)]
            if len(matches) != 1 and not name.startswith("MIG-"):
                if name not in ("", "-1"):
                    self._run.warn(f"{name!r} in CUDA_VISIBLE_DEVICES is no GPU, so the list ends before it")
                break
            visible.append(nvml.nvmlDeviceGetHandleByUUID(matches[0] if matches else name))
        return visible

    def _readings(self) -> Iterator[tuple[str, Callable[[], float]]]:
        psutil, nvml, report = self._psutil, self._nvml, self._run.stats()
        yield "cpu_percent", psutil.cpu_percent
        yield "process_cpu_percent", self._process.cpu_percent
        yield "memory_percent", lambda: psutil.virtual_memory().percent
        yield "process_memory_gib", lambda: self._process.memory_info().rss / _GIB
        yield "disk_free_gib", lambda: psutil.disk_usage(self._disk).free / _GIB
        slowest = max((each.lag for each in report.subscribers.values()), default=0)
        yield "bus_lag", lambda: report.queued + slowest
        yield "bus_mib", lambda: report.bytes_held / 2**20
        sensors: dict[str, Callable[[Any], float]] = {
            "percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
            "watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        }
        try:
            gpus = self._visible_gpus() if self._has_driver else []
        except nvml.NVMLError as error:
            gpus = []
            self._run.warn(f"can't list the GPUs ({error}), so they have no metrics")
        for index, gpu in enumerate(gpus):
            yield from ((f"gpu{index}/{name}", partial(sensor, gpu)) for name, sensor in sensors.items())
        cuda = _started_cuda()
        for index in range(cuda.device_count() if cuda else 0):
            if reserved := cuda.memory_reserved(index):
                yield f"gpu{index}/torch_reserved_gib", partial(truediv, reserved, _GIB)
                yield f"gpu{index}/torch_allocated_gib", partial(truediv, cuda.memory_allocated(index), _GIB)
