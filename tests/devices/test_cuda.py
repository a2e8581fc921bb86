"""The real CUDA code, on a GPU or on the simulated one."""

import gc
import json
import math
import time
import weakref

import PIL.Image
import pytest
import torch
from support import scripts, simulated_gpu
from support.gpu import (
    FLOATS,
    INTEGERS,
    behind_busy_device,
    busy_device,
    never_waits,
    simulated_only,
    two_gpus,
)
from support.simulated_gpu import driver

import busylog
from busylog import EventError, Histogram, Image, Metrics, Video
from busylog.devices import finding

pytestmark = pytest.mark.cuda


def slots_made():
    return len(finding.device_for(torch.device("cuda", 0)).slots)


def test_values_are_those_at_emit_and_keep_their_order(bus):
    loss = torch.zeros((), device="cuda")

    def work(turn):
        for step in range(20 * turn, 20 * turn + 20):
            with bus.timer("time", step, rates={"rate": loss}):
                bus.emit(Metrics({"loss": loss.add_(1), "host": step}, step))

    never_waits(work)
    assert bus.recorded.scalars("loss") == [(step, step + 1.0) for step in range(60)]
    assert [list(event.values) for event in bus.recorded.events] == [["loss", "host"], ["time", "rate"]] * 60


def test_nothing_is_read_before_the_device_gets_there(bus):
    value = torch.full((), 3.0, device="cuda")
    with behind_busy_device():
        bus.emit(Metrics({"loss": value}))
        assert bus.latest("loss") is None
        with pytest.raises(busylog.DeliveryError, match="behind work on a device"):
            bus.flush(0.2)
    assert bus.recorded.scalars("loss") == [(0, 3.0)]


def test_every_dtype_is_exact(bus):
    expected = {str(dtype): 1.5 for dtype in FLOATS}
    expected |= {str(dtype): torch.iinfo(dtype).max for dtype in INTEGERS}
    given = {
        str(dtype): torch.tensor([expected[str(dtype)]], dtype=dtype).cuda() for dtype in FLOATS + INTEGERS
    }
    given |= {
        "host": 2.0,
        "bool": torch.tensor(True).cuda(),
        "graph": torch.ones((), device="cuda", requires_grad=True) * 2,
    }
    assert all(value.is_cuda for name, value in given.items() if name != "host")
    never_waits(lambda step: bus.emit(Metrics(given, step)))
    for event in bus.recorded.events:
        assert event.values == expected | {"host": 2.0, "bool": 1, "graph": 2.0}
        assert list(event.values) == list(given)


def test_a_side_stream(bus):
    loss = torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        never_waits(lambda step: bus.emit(Metrics({"loss": loss.add_(3)}, step)))
    assert bus.recorded.scalars("loss") == [(0, 3.0), (1, 6.0), (2, 9.0)]


def test_nothing_of_the_tensor_is_kept(bus):
    base = torch.arange(3, device="cuda").float().requires_grad_() * 2
    bus.emit(Metrics({"view": base[1], "loss": base.sum()}))
    reference = weakref.ref(base)
    del base
    gc.collect()
    assert reference() is None
    assert bus.recorded.events[0].values == {"view": 2.0, "loss": 6.0}


def test_a_slot_made_in_inference_mode_works_outside_it(bus):
    with torch.inference_mode():
        bus.emit(Metrics({"a": torch.full((), 1.0, device="cuda"), "b": torch.zeros((), device="cuda")}, 0))
    bus.flush()
    bus.emit(Metrics({"a": torch.full((), 2.0, device="cuda"), "b": torch.zeros((), device="cuda")}, 1))
    assert bus.recorded.scalars("a") == [(0, 1.0), (1, 2.0)]


def test_slots_are_reused_and_grow_only_while_the_device_is_behind(bus):
    value, before = torch.zeros((), device="cuda"), slots_made()

    def log(count):
        for _ in range(count):
            bus.emit(Metrics({"a": value.add_(1)}))

    for _ in range(10):
        log(1)
        bus.flush()
    assert slots_made() == before
    with behind_busy_device():
        log(100)
    bus.flush()
    log(100)
    assert [value for _, value in bus.recorded.scalars("a")] == list(range(1, 211))
    assert slots_made() == before + 99


def test_dropped_trackers_and_failed_timers_give_their_events_back(bus):
    def epoch():
        train = bus.tracker("train")
        with pytest.raises(KeyError), train.timer("failed"):
            raise KeyError
        train.update({"loss": 1.0})
        train.emit(reset=False).result()
        train.emit().result()
        bus.flush()

    for _ in range(20):
        epoch()
    gc.collect()
    timing = [slot for slot in finding.device_for(torch.device("cuda", 0)).slots if slot.memory is None]
    assert len(timing) == len(timing[0].pool.free) < 10


def test_a_graph_is_captured_beside_the_bus(bus):
    value = torch.zeros((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with busy_device():
        bus.emit(Metrics({"pending": value}, 0))
        with torch.cuda.stream(side := torch.cuda.Stream()):
            graph.capture_begin()  # Unlike torch.cuda.graph, this doesn't wait for the pending value.
    with torch.cuda.stream(side):
        value.add_(1)
        bus.flush()  # So the bus thread queries its fence in the middle of the capture.
        graph.capture_end()
    never_waits(lambda step: (graph.replay(), bus.emit(Metrics({"loss": value}, step))))
    assert bus.recorded.scalars("pending") == [(0, 0.0)]
    assert bus.recorded.scalars("loss") == [(0, 1.0), (1, 2.0), (2, 3.0)]


def test_a_capture_refuses_device_values_only(bus):
    value, frames = torch.zeros((), device="cuda"), torch.zeros(2, 3, 8, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        value.add_(1)
        for event in (Metrics({"a": value}), Video("v", frames), Histogram("h", frames)):
            with pytest.raises(EventError, match="emit the graph's outputs after replay"):
                bus.emit(event)
        with pytest.raises(EventError, match="after replay"), bus.timer("time"):
            pass
        bus.emit(Metrics({"host": 1.0}))
    assert [event.values for event in bus.recorded.events] == [{"host": 1.0}]


def test_a_timer_measures_the_device(bus):
    def work(step):
        with bus.timer("time", step):
            torch.cuda._sleep(100_000_000)

    began = time.perf_counter()
    never_waits(work)
    torch.cuda.synchronize()
    waited = time.perf_counter() - began
    assert [0.02 < event.span.device_seconds < waited for event in bus.recorded.events] == [True] * 3


def test_a_video(bus):
    frames = torch.ones(4, 3, 32, 32, device="cuda")
    never_waits(lambda step: (bus.emit(Image("frame", frames.fill_(1)[0], step)), frames.zero_()))
    never_waits(lambda step: (bus.emit(Video("clip", frames.fill_(1), step)), frames.zero_()))
    assert len(bus.recorded.of(Video)) == 3
    for image in bus.recorded.of(Image):
        with PIL.Image.open(image.data[0]) as picture:
            assert picture.convert("RGB").getpixel((5, 5)) == (255, 255, 255)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_frames_on_a_device_match_those_on_the_host(bus, dtype):
    top = 2 if dtype.is_floating_point else 300
    frames = torch.linspace(-0.5, top, 2 * 5 * 7 * 3).view(2, 5, 7, 3).to(dtype)
    for data in (frames, frames.cuda(), list(frames.cuda())):
        bus.emit(Image("frames", data))
        bus.emit(Video("frames", data))
    assert len({image.data[0].read_bytes() for image in bus.recorded.of(Image)}) == 1
    assert len({video.data.read_bytes() for video in bus.recorded.of(Video)}) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_histogram(bus, dtype):
    values = torch.tensor([[0.0, 1, 1, 4], [math.nan, math.inf, -math.inf, 3]], dtype=dtype).cuda()
    never_waits(lambda step: bus.emit(Histogram("a", values, step, bins=4)))
    expected = busylog.events.Bins([0, 1, 2, 3, 4], [1, 2, 0, 2], 9, 27, 1, 2)
    assert [event.data for event in bus.recorded.events] == [expected] * 3


@simulated_only
def test_a_histogram_takes_19_launches_and_no_cublas(bus):
    values = torch.ones(100, device="cuda")
    driver.state.launches.clear()
    bus.emit(Histogram("a", values))
    assert len(driver.state.launches) == 19
    assert {name.split(".")[1] for name in driver.state.launches}.isdisjoint({"dot", "mm", "mv", "vdot"})


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_an_emit_under_vmap_fails_alone(bus, place, monkeypatch):
    values = torch.ones(3, device=place)
    for _ in range(3):
        with pytest.raises(EventError, match=r"inside torch\.vmap"):
            torch.vmap(lambda value: bus.emit(Metrics({"a": value})) or value)(values)
    before = slots_made()
    monkeypatch.delattr(torch, "stack")  # Which only the public copy needs.
    bus.emit(Metrics({"a": values[0]}))
    assert (bus.recorded.scalars("a"), slots_made()) == ([(0, 1.0)], before)


@two_gpus
def test_a_second_gpu_creates_no_context_on_the_first(run_dir):
    source = """
        import gc, torch
        with Bus(run_dir, []) as bus:
            loss = torch.full((), 3.0, device="cuda:1")
            for epoch in range(3):
                train = bus.tracker()
                with bus.timer("time"):
                    bus.emit(Metrics({"loss": loss}, epoch))
                train.emit().result()
        del train, bus
        gc.collect()
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    scripts.run(source, run_dir, launcher=simulated_gpu.launcher())
    assert busylog.read(run_dir).scalars("loss") == [(0, 3.0), (1, 3.0), (2, 3.0)]


@two_gpus
def test_timers_and_memory_come_from_the_gpu_that_the_work_is_on(bus):
    model = torch.zeros(1 << 26, device="cuda:1")
    train = bus.tracker()
    with train.timer("time"), torch.cuda.device(model.device):
        torch.cuda._sleep(200_000_000)
    train.emit(memory=True)
    [event] = bus.recorded.events
    assert (torch.cuda.current_device(), torch._C._cuda_hasPrimaryContext(0)) == (0, True)
    assert min(event.values["time"], event.values["window_seconds"]) > 0.04
    assert event.values["gpu_memory_gib"] >= 0.25


def test_after_a_sticky_error_the_script_ends_with_its_own_traceback_and_a_flush(run_dir):
    source = """
        import torch
        bus = Bus(run_dir, [])
        picture, beyond = torch.ones(3, 1024, 1024, device="cuda"), torch.full((1,), 9, device="cuda")
        picture[0, 0, :9][beyond - 1]
        bus.emit(Image("warm-up", picture))
        bus.emit(Image("warm-up", picture))
        bus.flush()
        from support.gpu import busy_device
        with busy_device():
            picture[0, 0, :9][beyond]  # A kernel's assertion fails.
            bus.emit(Image("pending", picture))
            bus.emit(Metrics({"loss": picture[0, 0, 0], "lr": 0.1}, 1))
        torch.cuda.synchronize()
    """
    errors = scripts.run(source, run_dir, launcher=simulated_gpu.launcher(), code=1).stderr
    assert "torch.cuda.synchronize()" in errors and "2 values never came back" in errors
    run = busylog.read(run_dir)
    assert (run.status, run.scalars("lr"), run.scalars("loss")) == ("failed", [(1, 0.1)], [])


def test_values_that_reached_the_host_before_a_sticky_error_are_kept(run_dir):
    source = """
        import torch
        from support.gpu import busy_device
        busylog.runtime.loop.TICK_SECONDS = 1000  # So the bus asks no fence before the error.
        bus = Bus(run_dir, [])
        values, beyond = torch.arange(9.0).cuda(), torch.full((1,), 9, device="cuda")
        values[beyond - 1]
        def log(step):
            bus.emit(Metrics({"loss": values[step], "count": beyond[0]}, step))
            bus.emit(Metrics({"mean": values[step]}, reduce="mean", weight=values[2]))
            bus.emit(Vector(["a", "b"], values[step : step + 2]))
            bus.emit(Image("picture", values.view(3, 3) / 9))
        log(0)
        bus.flush()
        for step in range(1, 6):
            log(step)
        torch.cuda.synchronize()
        with busy_device():
            values[beyond]  # A kernel's assertion fails.
            log(6)
        torch.cuda.synchronize()
    """
    errors = scripts.run(source, run_dir, launcher=simulated_gpu.launcher(), code=1).stderr
    assert "7 values never came back" in errors
    run, kept = busylog.read(run_dir), [(step, step) for step in range(6)]
    assert (run.scalars("loss"), run.scalars("mean"), run.scalars("a")) == (kept, kept, kept)
    assert run.scalars("count") == [(step, 9) for step in range(6)]
    assert [event.step for event in run.events() if isinstance(event, Image)] == list(range(6))


def test_find_syncs(run_dir):
    lines = [
        "import torch",
        'x = torch.ones(4, device="cuda")',
        "x.sum().item()",
        "x[x > 0]",
        "x.cpu().tolist()",
    ]
    (run_dir.parent / "train.py").write_text("\n".join(lines))
    source = """
        import support.simulated_gpu
        from busylog.cli import main
        from busylog.tools import sync_spy
        sync_spy._LIBRARIES += (*support.simulated_gpu.__path__,)
        main(["find-syncs", "--json", "train.py"])
    """
    report = json.loads(scripts.run(source, run_dir, launcher=simulated_gpu.launcher()).stdout)
    assert (report["measured"], {each["line"] for each in report["syncs"]}) == (True, {3, 4, 5})
