"""`busylog doctor`'s checks of one GPU. Each logs through a real bus, as a script would."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch

from busylog import Bus, Histogram, Metrics, Vector
from busylog.devices.cuda import CudaDevice
from busylog.devices.finding import device_for
from busylog.devices.self_check import KNOWN_VALUES, known_tensors
from busylog.testing import Recorder
from busylog.tools.doctor import Finding, attempt

_cuda: Any = torch.cuda  # Half of it has no annotations.

# About 0.05, 0.25 and 1 s of work. A busy host can spoil a short try, but a real fault spoils them all.
_CYCLES = (10**8, 5 * 10**8, 2 * 10**9)
_TIMER_TOLERANCE = 0.02


class _Trial:
    def __init__(self, index: int) -> None:
        _cuda.set_device(index)
        self._place, self._recorder = torch.device("cuda", index), Recorder()
        self.bus = Bus(None, [self._recorder], ranks="local", strict=True)
        self._steps = itertools.count()
        self._ten = {f"value{number}": self._full(number) for number in range(10)}
        self._emit(Metrics(self._ten))
        _cuda._sleep(1)
        _cuda.synchronize()

    def _emit(self, event: Metrics | Vector | Histogram) -> None:
        event.step = next(self._steps)  # Else the bus warns of a name that stays at step 0.
        self.bus.emit(event)

    def _full(self, value: float) -> torch.Tensor:
        return torch.full((), float(value), device=self._place)

    def _last_event(self) -> Any:
        self.bus.flush(10)
        return self._recorder.events[-1]

    def copy(self) -> Finding:
        device = device_for(self._place)
        assert isinstance(device, CudaDevice)
        if fault := device.one_launch_fault:
            return Finding("public", advice=f"the one-launch copy is off ({fault})")
        return Finding("one launch")

    def values(self) -> Finding:
        for dtype, known in KNOWN_VALUES.items():
            names, tensors = list(map(str, range(len(known)))), known_tensors(dtype, self._place)
            for event in (
                Metrics(dict(zip(names, tensors, strict=True))),
                Vector(names, torch.stack(tensors)),
            ):
                self._emit(event)
                if (found := tuple(self._last_event().values.values())) != known:
                    return Finding(f"the {dtype} values {known} were logged as {found}", ok=False)
        self._emit(Histogram("spread", torch.stack(list(self._ten.values())), bins=2))
        if (counts := self._last_event().data.counts) != [5, 5]:
            return Finding(f"a histogram of 0 to 9 in two bins counted {counts}", ok=False)
        return Finding("exact")

    def no_wait(self) -> Finding:
        for cycles in _CYCLES:
            _cuda._sleep(cycles)
            (kernels := _cuda.Event()).record()
            seconds = _seconds(lambda: self._emit(Metrics(self._ten)))
            has_waited = kernels.query()
            _cuda.synchronize()
            if not has_waited:
                return Finding("yes", figures={"seconds": seconds})
        return Finding(f"emit took {seconds:.2g} s, and outlasted the kernels before it", ok=False)

    def timer(self) -> Finding:
        for cycles in _CYCLES:
            start = perf_counter()
            with self.bus.timer("time", device=self._place):
                _cuda._sleep(cycles)
            _cuda.synchronize()
            clock = perf_counter() - start
            timed = self._last_event().values["time"]
            if abs(error := timed / clock - 1) <= _TIMER_TOLERANCE:
                return Finding(f"{error:+.1%}", figures={"timer": timed, "synchronised": clock})
        return Finding(f"a timer gave {timed:.3g} s, and a synchronised clock {clock:.3g} s", ok=False)

    def graph(self) -> Finding:
        value, graph = self._full(0).add_(1), _cuda.CUDAGraph()
        _cuda.synchronize()
        _cuda._sleep(_CYCLES[0])
        self._emit(Metrics({"pending": value}))
        with _cuda.stream(_cuda.Stream()):  # Unlike `torch.cuda.graph`, this leaves the value pending.
            graph.capture_begin()
            try:
                value.add_(1)
                self.bus.flush(10)  # The bus queries its fence in the middle of the capture.
            finally:
                graph.capture_end()
        graph.replay()
        self._emit(Metrics({"replayed": value}))
        if (found := self._last_event().values["replayed"]) != 2:
            return Finding(f"a replayed graph's 2.0 was logged as {found}", ok=False)
        return Finding("survives")

    def cost(self) -> Finding:
        def median(call: Callable[[], object]) -> float:
            for _ in range(2):  # The first round fills the pool of slots.
                self.bus.flush(10)
                seconds = statistics.median(_seconds(call) for _ in range(50))
            return seconds

        emit = median(lambda: self._emit(Metrics(self._ten)))
        item = median(lambda: [value.item() for value in self._ten.values()])
        return Finding(f"{emit * 1e6:,.0f} / {item * 1e6:,.0f} µs", figures={"emit": emit, "item": item})


def _seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


_CHECKS = {
    "copy": _Trial.copy,
    "values": _Trial.values,
    "no wait": _Trial.no_wait,
    "timer": _Trial.timer,
    "graph": _Trial.graph,
    "ten: emit / .item()": _Trial.cost,
}


def check_gpu(index: int) -> dict[str, Finding]:
    def run(check: Callable[[_Trial], Finding]) -> Finding:
        trial = _Trial(index)
        with trial.bus:
            return check(trial)

    findings: dict[str, Finding] = {}
    for name, check in _CHECKS.items():
        has_hung = any(finding.has_hung for finding in findings.values())
        findings[name] = Finding("not tried", ok=False) if has_hung else attempt(partial(run, check))
    return findings
