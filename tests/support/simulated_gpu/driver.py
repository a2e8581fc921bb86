"""What CUDA's driver and runtime keep: contexts, streams, events, graphs and pinned memory."""

import atexit
import os
import queue
import threading
import time
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

GPUS = 2
RELAXED = 2


@dataclass
class State:
    contexts: set = field(default_factory=set)
    allocated: Counter = field(default_factory=Counter)
    """Bytes, by device."""
    peak: Counter = field(default_factory=Counter)
    pinned: dict = field(default_factory=dict)
    """Sizes by address."""
    kernels: set = field(default_factory=set)
    launches: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    """Why the host waited, each time."""
    captures: set = field(default_factory=set)
    sync_debug_mode: str = "default"
    error: str | None = None


class PerThread(threading.local):
    def __init__(self):
        self.device, self.capture_mode, self.streams = 0, 0, {}


state, thread = State(), PerThread()
_streams, _default_streams = [], {}


def place_of(device):
    if device is None or isinstance(device, int):
        return torch.device("cuda", thread.device if device is None else device)
    place = torch.device(device)
    return torch.device(place.type, thread.device if place.index is None else place.index)


def use(place):
    """Every call that reaches a device starts here."""
    if state.error:
        raise RuntimeError(f"CUDA error: {state.error}")
    if place.type == "cuda":
        state.contexts.add(place.index)


def sleep(cycles):
    current_stream().put(lambda: time.sleep(cycles / 2e9))


def call_unsafe_during_capture():
    if thread.capture_mode != RELAXED:
        for graph in state.captures.copy():
            graph.is_broken = True


class Stream:
    def __init__(self, device=None):
        self.device, self.graph, self.holds = place_of(device), None, []
        self._jobs = queue.Queue()
        threading.Thread(target=self._run, daemon=True).start()
        _streams.append(self)

    def put(self, job):
        use(self.device)
        (self._jobs.put if self.graph is None else self.graph.jobs.append)(job)

    def wait_stream(self, other):
        other.put((reached := threading.Event()).set)
        self.put(reached.wait)

    def synchronize(self):
        self.drain()

    def drain(self):
        """A hold stands for a long kernel, so whoever waits sees the end of it."""
        for hold in self.holds:
            hold.set()
        self._jobs.join()

    def _run(self):
        while job := self._jobs.get():
            try:
                with torch.inference_mode():
                    if not state.error:
                        job()
            except Exception as error:
                state.error = repr(error)
            del job
            self._jobs.task_done()


def current_stream(device=None):
    place = place_of(device)
    if place not in _default_streams:
        _default_streams.setdefault(place, Stream(place))
    return thread.streams.get(place) or _default_streams[place]


@contextmanager
def on_device(device):
    before, thread.device = thread.device, place_of(device).index
    try:
        yield
    finally:
        thread.device = before


@contextmanager
def on_stream(stream):
    before, thread.streams = thread.streams, thread.streams | {stream.device: stream}
    try:
        with on_device(stream.device):
            yield
    finally:
        thread.streams = before


@contextmanager
def held():
    """Keeps the current stream busy until the block ends, or until the host waits for it."""
    stream, hold = current_stream(), threading.Event()
    stream.holds.append(hold)
    stream.put(hold.wait)
    try:
        yield
    finally:
        hold.set()
        stream.holds.remove(hold)


def synchronize(device=None):
    call_unsafe_during_capture()
    place = place_of(device)
    for stream in _streams.copy():
        if stream.device == place:
            stream.drain()
    use(place)


def wait(place, why):
    """A wait that torch knows of."""
    state.waits.append(why)
    if state.sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if state.sync_debug_mode in (1, "warn"):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=4)
    call_unsafe_during_capture()
    current_stream(place).drain()
    use(place)


def launch(place, kernel, job):
    """`kernel` is an operation's name, and then its dtypes."""
    stream = current_stream(place)
    is_memcpy = kernel[0] == "aten.copy_.default" and len(kernel) == 2
    if not is_memcpy and (place, kernel) not in state.kernels:
        state.kernels.add((place, kernel))
        stream.drain()
    state.launches.append(kernel[0])
    stream.put(job)


class Event:
    def __init__(self, device=None, *, enable_timing=False):
        self._is_timed, self._place, self._reached_at = enable_timing, None, [0.0]

    def record(self):
        """As torch's does, it goes by the current device, and not by the one it was built with."""
        stream = current_stream()
        if self._place not in (None, stream.device):
            raise RuntimeError("the event was first recorded on another device")
        self._place, self._reached_at = stream.device, (reached_at := [])
        stream.put(lambda: reached_at.append(time.perf_counter()))

    def query(self):
        call_unsafe_during_capture()
        use(place_of(None))
        return bool(self._reached_at)

    def synchronize(self):
        synchronize(self._place)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._reached_at[0] - self._reached_at[0]) * 1000

    def __del__(self):
        if self._place is not None:
            state.contexts.add(thread.device)


class Graph:
    def capture_begin(self):
        self.jobs, self.is_broken = [], False
        current_stream().graph = self
        state.captures.add(self)

    def capture_end(self):
        current_stream().graph = None
        state.captures.remove(self)
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        for job in self.jobs:
            current_stream().put(job)


@contextmanager
def capturing(graph):
    synchronize()
    with on_stream(Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def exchange_capture_mode(pointer):
    mode = pointer._obj
    thread.capture_mode, mode.value = mode.value, thread.capture_mode
    return 0


class _PinnedBlock:
    def __init__(self, tensor):
        self._address, self._state, self._abort = tensor.data_ptr(), state, os.abort
        state.pinned[self._address] = tensor.nbytes

    def __del__(self):  # Unlike a weak reference's callback, this also runs as the interpreter ends.
        del self._state.pinned[self._address]
        if self._state.error:
            self._abort()


def pin(tensor):
    call_unsafe_during_capture()
    tensor.untyped_storage().fill_(0x7F).block = _PinnedBlock(tensor)
    return tensor


def is_pinned(tensor):
    return any(0 <= tensor.data_ptr() - start < size for start, size in state.pinned.copy().items())


def allocate(place, shape, strides, dtype):
    use(place)
    if place.type == "mps" and dtype is torch.float64:
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support it"
        )
    memory = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    storage = memory.untyped_storage().fill_(0x7F)
    state.allocated[place] += storage.nbytes()
    state.peak[place] = max(state.peak[place], state.allocated[place])
    weakref.finalize(storage, state.allocated.subtract, {place: storage.nbytes()})
    return memory


@atexit.register
def _drain():
    """A daemon thread that is inside torch at exit aborts the process."""
    for stream in _streams:
        stream.drain()
