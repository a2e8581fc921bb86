"""For tests that run alike on a real GPU and on the simulated one."""

from contextlib import contextmanager

import pytest
import torch

from support import simulated_gpu
from support.simulated_gpu import driver

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

simulated_only = pytest.mark.skipif(not simulated_gpu.is_installed(), reason="needs the simulated GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@contextmanager
def syncs_refused():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def busy_device():
    if simulated_gpu.is_installed():
        with driver.held():
            yield
    else:
        torch.cuda._sleep(2_000_000_000)  # About a second.
        yield


@contextmanager
def behind_busy_device():
    """Fails unless the block ends before the work that is queued ahead of it does."""
    with busy_device():
        (work := torch.cuda.Event()).record()
        yield
        if simulated_gpu.is_installed():
            assert not any(hold.is_set() for hold in torch.cuda.current_stream().holds), "the host waited"
        assert not work.query(), "the host waited"


def never_waits(work):
    """Calls `work` with the steps 0, 1 and 2: to warm up, under torch's detection, and behind a busy device.

    The last pass finds the waits that torch doesn't know of, such as that of a kernel's first use.
    """
    work(0)
    torch.cuda.synchronize()
    with syncs_refused():
        work(1)
    with behind_busy_device():
        work(2)
