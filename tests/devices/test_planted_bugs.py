"""The tests of the CUDA code can fail: each of these bugs, planted in it, is caught on the simulated GPU."""

import inspect
import textwrap

import pytest
import test_cuda
import test_plans_on_a_gpu
import torch
from support.gpu import simulated_only

from busylog import DeliveryError, Metrics
from busylog.capture import histograms, readings
from busylog.devices import cuda, finding, slots
from busylog.testing import RecordingBus

pytestmark = [pytest.mark.cuda, simulated_only]

SYNC = "called a synchronizing CUDA operation"
BUGS = {
    "a blocking copy": (
        (slots._copy_array, "non_blocking=True", "non_blocking=False"),
        (test_cuda.test_a_video, SYNC),
    ),
    "a boolean mask": (
        (histograms.pack, "values.nan_to_num(0, 0, 0)", "values[values.isfinite()]"),
        (lambda bus: test_cuda.test_a_histogram(bus, torch.float32), SYNC),
    ),
    "pageable memory": (
        (cuda.CudaDevice.pin, "pin_memory=True", "pin_memory=False"),
        (test_cuda.test_a_video, SYNC),
    ),
    "no relaxed mode": (
        (cuda.CudaDevice.prepare_reader, "_RELAXED_CAPTURE_MODE", "0"),
        (test_cuda.test_a_graph_is_captured_beside_the_bus, "previous error during capture"),
    ),
    "no timing flag": (
        (cuda.CudaDevice.new_fence, "enable_timing=timing", "enable_timing=False"),
        (test_cuda.test_a_timer_measures_the_device, "never came back"),
    ),
    "an early read": (
        (slots.Slot.passed, "self.fence.query()", "True"),
        (
            test_cuda.test_nothing_is_read_before_the_device_gets_there,
            "DID NOT RAISE|is None|behind work on a device",
        ),
    ),
    "a plan that ignores the device": (
        (readings._follow, " or value.device != how.device", ""),
        (test_plans_on_a_gpu.test_a_plan_that_no_longer_fits_is_never_a_wrong_value, "same device|assert"),
    ),
    "a wait that torch doesn't see": (
        (slots.Device.stamp, "slot.fence.record()", "slot.fence.record(); slot.fence.synchronize()"),
        (test_cuda.test_a_timer_measures_the_device, "the host waited"),
    ),
}


def plant(monkeypatch, function, right, wrong):
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


@pytest.mark.parametrize("bug", BUGS)
def test_it_is_caught(bug, monkeypatch):
    change, (test, complaint) = BUGS[bug]
    plant(monkeypatch, *change)
    monkeypatch.setattr(finding, "known", {})
    failures = (AssertionError, RuntimeError, DeliveryError, pytest.fail.Exception)
    with RecordingBus() as warm_up:
        warm_up.emit(Metrics({"warm-up": torch.zeros((), device="cuda").add_(1)}))
    with pytest.raises(failures, match=complaint), RecordingBus() as bus:
        test(bus)
