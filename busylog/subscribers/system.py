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


class SystemMetrics(Subscriber):
    """Emits `system/...` every `every` seconds, on the axis "seconds" since the run first began.

    It makes no CUDA call: GPUs are read through NVML, and torch's memory from its allocator's own counts.
    """

    accepts = ()
    _emits = True

    def __init__(self, *, every: float = 10.0) -> None:
        if not every >= 1:
            raise SubscriberError(
                f"every must be at least 1, as the axis counts whole seconds, not {every!r}"
            )
        try:
            import psutil
            import pynvml
        except ImportError:
            raise SubscriberError(needs_extra("SystemMetrics", "system")) from None
        self.tick_interval = every
        self._psutil, self._nvml = psutil, pynvml

    def open(self, run: Run) -> None:
        self._run, self._process = run, self._psutil.Process()
        self._began: float = run.state.setdefault("began", time.time())
        run.save_state()
        self._gpus: list[Any] = []
        with suppress(self._nvml.NVMLError):  # There is no driver.
            self._nvml.nvmlInit()
            self._gpus = self._visible_gpus()
        self._psutil.cpu_percent(), self._process.cpu_percent()  # Each reading is since the last.

    def write(self, events: Sequence[Event]) -> None:
        pass

    def tick(self) -> None:
        values = {}
        for name, read in self._readings():
            with suppress(
                self._nvml.NVMLError, self._psutil.Error, OSError
            ):  # Not every card has every sensor.
                values[name] = read()
        self._run.emit(Metrics(values, max(int(time.time() - self._began), 0), axis=AXIS, prefix="system"))

    def _visible_gpus(self) -> list[Any]:
        nvml, visible = self._nvml, os.environ.get("CUDA_VISIBLE_DEVICES")
        names = (
            map(str, range(nvml.nvmlDeviceGetCount()))
            if visible is None
            else filter(None, visible.split(","))
        )
        return [
            nvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.strip().isdecimal()
            else nvml.nvmlDeviceGetHandleByUUID(name)
            for name in names
        ]

    def _readings(self) -> Iterator[tuple[str, Callable[[], float]]]:
        psutil, nvml, report = self._psutil, self._nvml, self._run.stats()
        yield "cpu_percent", psutil.cpu_percent
        yield "process_cpu_percent", self._process.cpu_percent
        yield "memory_percent", lambda: psutil.virtual_memory().percent
        yield "process_memory_gib", lambda: self._process.memory_info().rss / _GIB
        yield "disk_free_gib", lambda: psutil.disk_usage(str(self._run.dir or ".")).free / _GIB
        yield (
            "bus_lag",
            lambda: report.queued + max((each.lag for each in report.subscribers.values()), default=0),
        )
        yield "bus_mib", lambda: report.bytes_held / 2**20
        sensors: dict[str, Callable[[Any], float]] = {
            "percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
            "watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        }
        for index, gpu in enumerate(self._gpus):
            yield from ((f"gpu{index}/{name}", partial(sensor, gpu)) for name, sensor in sensors.items())
        cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
        for index in range(cuda.device_count() if cuda is not None and cuda.is_initialized() else 0):
            if reserved := cuda.memory_reserved(index):
                yield f"gpu{index}/torch_reserved_gib", partial(truediv, reserved, _GIB)
                yield f"gpu{index}/torch_allocated_gib", partial(truediv, cuda.memory_allocated(index), _GIB)
