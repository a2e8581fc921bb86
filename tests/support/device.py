"""A device on the CPU whose stream moves only when the test says so. It leaves torch as it is."""

import threading
from collections import deque
from contextlib import nullcontext

import numpy as np
import torch

from busylog.devices.slots import Device, Pinned

FAKE_PLACE = torch.device("xpu", 7)
_UNTOUCHED = 0x5A5A_5A5A_5A5A_5A5A


class DeviceTensor(torch.Tensor):
    """Claims to be on the fake device, and refuses every read that would wait for a real one."""

    is_cpu = property(lambda self: False)
    device = property(lambda self: FAKE_PLACE)

    def _sync(self, *args, **kwargs):
        raise AssertionError("the host waited for the device")

    item = tolist = numpy = cpu = __float__ = __int__ = __bool__ = __index__ = __array__ = _sync


def on_device(value, dtype=None):
    return torch.as_tensor(value, dtype=dtype).as_subclass(DeviceTensor)


class FakeFence:
    def __init__(self, device):
        self.device, self.passed, self.time = device, True, None

    def record(self):
        self.passed = False
        self.device.enqueue(self)

    def query(self):
        assert threading.current_thread() in self.device.readers
        return self.passed

    def elapsed_time(self, end):
        assert self.passed and end.passed
        return (end.time - self.time) * 1000


class FakeDevice(Device):
    """What is copied reaches the host's view of the memory only when the next fence passes."""

    def __init__(self):
        super().__init__()
        self.paused = False
        self.clock = 0.0
        self.fences_made = 0
        self.blocks, self.stream, self.readers = [], deque(), set()

    def selected(self):
        return nullcontext()

    def is_capturing(self):
        return False

    def pin(self, size):
        written, host = torch.full((size,), _UNTOUCHED & 0xFF, dtype=torch.uint8), np.zeros(size, np.uint8)
        self.blocks.append((written.numpy().view("i8"), host.view("i8")))
        return Pinned(host, written, None)

    def new_fence(self, timing):
        self.fences_made += 1
        return FakeFence(self)

    def prepare_reader(self):
        self.readers.add(threading.current_thread())

    def enqueue(self, fence):
        writes = []
        for written, host in self.blocks:
            where = np.flatnonzero(written != _UNTOUCHED)
            writes.append((host, where, written[where]))
            written[where] = _UNTOUCHED
        self.stream.append((fence, writes, self.clock))
        if not self.paused:
            self.advance()

    def advance(self, fences=None):
        for _ in range(len(self.stream) if fences is None else fences):
            fence, writes, fence.time = self.stream.popleft()
            for host, where, values in writes:
                host[where] = values
            fence.passed = True

    def resume(self):
        self.paused = False
        self.advance()
