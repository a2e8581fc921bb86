"""The real CUDA path. Everything after warm-up runs with any synchronisation made an error."""

import time
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from support import scripts
from test_metrics import FLOATS, INTEGERS

import busylog
from busylog import Bus, EventError, Metrics, Video
from busylog.subscribers import TensorBoard
from busylog.testing import RecordingBus

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Queues about a second of work, and returns an event that follows it."""
    torch.cuda._sleep(2_000_000_000)
    done = torch.cuda.Event()
    done.record()
    return done


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        keep_busy()
        with bus.timer("warm-up"):
            bus.emit(Metrics({"warm-up": torch.zeros((), device="cuda").add_(1)}))
        bus.flush()
        yield bus


def test_emit_returns_while_earlier_kernels_still_run(bus):
    loss = torch.zeros((), device="cuda")
    with no_sync():
        busy = keep_busy()
        for step in range(50):
            with bus.timer("time", step, rates={"rate": loss}):
                bus.emit(Metrics({"loss": loss.add_(1)}, step))
        assert bus.latest("loss") is None
        assert not busy.query()
        assert bus.recorded.scalars("loss") == [(step, step + 1.0) for step in range(50)]


def test_every_dtype_is_exact(bus):
    expected = {str(dtype): 1.5 for dtype in FLOATS} | {
        str(dtype): torch.iinfo(dtype).max for dtype in INTEGERS
    }
    given = {
        str(dtype): torch.tensor([expected[str(dtype)]], dtype=dtype).cuda() for dtype in FLOATS + INTEGERS
    }
    given |= {
        "bool": torch.tensor(True).cuda(),
        "graph": torch.ones((), device="cuda", requires_grad=True) * 2,
    }
    with no_sync():
        bus.emit(Metrics(given))
        assert bus.recorded.events[-1].values == expected | {"bool": 1, "graph": 2.0}


def test_a_side_stream(bus):
    loss = torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with no_sync(), torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        bus.emit(Metrics({"loss": loss.add_(3)}, 0))
    assert bus.recorded.scalars("loss") == [(0, 3.0)]


def test_graphs_are_captured_beside_the_bus_and_replays_change_no_value(bus):
    value = torch.zeros((), device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    keep_busy()
    bus.emit(Metrics({"pending": value}, 0))
    with torch.cuda.stream(side):  # Unlike torch.cuda.graph, this doesn't wait for the pending value.
        graph.capture_begin()
        value.add_(1)
        with pytest.raises(EventError, match="after replay"):
            bus.emit(Metrics({"loss": value}))
        bus.flush()  # So the bus thread queries its fence in the middle of the capture.
        graph.capture_end()
    with no_sync():
        for step in range(100):
            graph.replay()
            bus.emit(Metrics({"loss": value}, step))
    assert bus.recorded.scalars("pending") == [(0, 0.0)]
    assert bus.recorded.scalars("loss") == [(step, step + 1.0) for step in range(100)]


def test_a_timer_measures_the_device(bus):
    began = time.perf_counter()
    with no_sync(), bus.timer("time"):
        keep_busy()
    torch.cuda.synchronize()
    waited = time.perf_counter() - began
    span = bus.recorded.events[-1].span
    assert span.host_seconds < span.device_seconds <= waited


def test_a_video(run_dir):
    frames = torch.ones(4, 3, 32, 32, device="cuda")
    with Bus(run_dir, [TensorBoard()], strict=True) as bus, no_sync():
        bus.emit(Video("clip", frames))
        frames.zero_()
    [video] = busylog.read(run_dir).events()
    with Image.open(video.data.with_suffix(".gif")) as gif:
        assert gif.convert("RGB").getpixel((5, 5)) == (255, 255, 255)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_creates_no_context_on_the_first(run_dir):
    source = """
        import torch
        with Bus(run_dir, []) as bus:
            loss = torch.full((), 3.0, device="cuda:1")
            with bus.timer("time"):
                bus.emit(Metrics({"loss": loss}))
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    scripts.run(source, run_dir)
    assert busylog.read(run_dir).scalars("loss") == [(0, 3.0)]


def test_trackers_vectors_and_media_need_no_wait(bus):
    values, done = torch.arange(4.0, device="cuda"), torch.tensor([True, False, False, True]).cuda()
    with no_sync():
        train = bus.tracker()
        with train.timer("time"):
            train.update({"return": values}, weight=done)
        future = train.emit(memory=True)
        bus.emit(busylog.Vector(list("abcd"), values))
        bus.emit(busylog.Histogram("spread", values, bins=2))
        bus.emit(busylog.Image("picture", values.view(2, 2)))
        bus.emit(busylog.Audio("sound", values, sample_rate=8000))
        values.zero_()
        assert future.result()["return"] == 1.5
    *_, averages, vector, histogram, _, _ = bus.recorded.events
    assert (averages.values["gpu_memory_gib"] > 0, vector.values["d"], histogram.data.counts) == (
        True,
        3,
        [2, 2],
    )
