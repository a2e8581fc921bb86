import pytest
import torch
from support import simulated_gpu
from support.simulated_gpu import driver

from busylog import Metrics
from busylog.devices import finding
from busylog.testing import RecordingBus


@pytest.fixture
def unused_gpu(monkeypatch):
    """The next use of a GPU is busylog's first. On the simulated one, it is every kernel's first too."""
    monkeypatch.setattr(finding, "known", {})
    finding._fullest.cache_clear()
    if simulated_gpu.is_installed():
        driver.state.kernels.clear()
        driver.state.contexts &= {0}


@pytest.fixture
def bus(unused_gpu):
    """One whose GPU has had its first use."""
    with RecordingBus() as warm_up:
        torch.cuda._sleep(1)
        warm_up.emit(Metrics({"warm-up": torch.zeros((), device="cuda").add_(1)}))
    with RecordingBus() as bus:
        yield bus
