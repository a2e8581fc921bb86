"""What the bus does behind a device that is slow or hung, with fences that the test moves by hand."""

import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import scripts, simulated_gpu
from support.device import FAKE_PLACE, on_device
from support.waiting import wait_until

import busylog
from busylog import Bus, Metrics, Text, Video
from busylog.capture import queue
from busylog.runtime import barrier
from busylog.testing import Recorder, RecordingBus


def test_a_late_fence_keeps_the_order_and_the_values_at_emit(device):
    device.paused = True
    value = on_device(0.0)
    with RecordingBus() as bus:
        recorder = bus.recorded
        for step in range(3):
            bus.emit(Metrics({"loss": value.add_(1)}, step))
            bus.emit(Text("note", "on the host", step))
        assert bus.latest("loss") is None
        device.advance(1)
        wait_until(lambda: len(recorder.events) >= 2)
        assert (bus.latest("loss"), bus.stats().queued) == (1.0, 4)
        device.resume()
    assert [(type(e), e.step) for e in recorder.events] == [
        (kind, s) for s in range(3) for kind in (Metrics, Text)
    ]
    assert recorder.scalars("loss") == [(0, 1.0), (1, 2.0), (2, 3.0)]


def test_a_backlog_behind_a_stalled_device_never_makes_emit_sleep(device, run_dir, monkeypatch):
    device.paused = True
    with Bus(run_dir, [], strict=True) as bus, monkeypatch.context() as patch:
        bus.flush()
        patch.setattr(queue, "time", SimpleNamespace(monotonic=time.monotonic))
        bus.emit(Metrics({"stuck": on_device(1.0)}))
        for step in range(60_000):
            bus.emit(Metrics({"loss": 1.0}, step))
        assert bus.stats().bytes_held > 16 << 20
        device.resume()


def test_a_hung_device_costs_only_its_own_values(device, run_dir, warned):
    device.paused = True
    recorder = Recorder()
    bus = Bus(run_dir, [recorder])
    bus.emit(Metrics({"loss": on_device(1.0), "lr": 0.1}, 0))
    with bus.timer("time", device=FAKE_PLACE):
        pass
    bus.emit(Video("clip", on_device(torch.zeros(2, 3, 8, 8))))
    bus.emit(Metrics({"lr": 0.2}, 1))
    assert "behind work on a device" in bus.flush(0.2).problems[0]
    report = bus.close(4)
    assert (report.lost, report.problems) == (3, ("3 values never came back from a device",))
    assert [event.values for event in recorder.events] == [{"lr": 0.1}, {"lr": 0.2}]
    assert "never came back" in warned()[0]


@pytest.mark.slow
def test_close_waits_for_a_gpu_that_is_far_behind(run_dir):
    source = """
        import torch
        with Bus(run_dir, []) as bus:
            value = torch.zeros((), device="cuda").add_(0)
            for step in range(250):
                torch.cuda._sleep(200_000_000)  # A tenth of a second.
                bus.emit(Metrics({"loss": value}, step))
                value.add_(0.5)
            with Bus.attach(run_dir) as guest:
                guest.emit(Metrics({"score": 1}, 0))
    """
    assert scripts.run(source, run_dir, launcher=simulated_gpu.LAUNCHER).stderr == ""
    run = busylog.read(run_dir)
    assert (run.status, run.scalars("loss")) == ("finished", scripts.points(range(250)))


@pytest.mark.parametrize("how", ["by default", "with a timeout", "after SIGTERM"])
def test_the_time_of_a_close_starts_again_at_each_fence_only_by_default(device, monkeypatch, how):
    monkeypatch.setattr(barrier, "CLOSE_SECONDS", 100)
    device.paused = True
    bus = Bus(None, [], strict=True)
    for step in range(3):
        bus.emit(Metrics({"loss": on_device(1.0)}, step))
    if how == "after SIGTERM":
        ours = signal.signal(signal.SIGTERM, lambda *_: None)
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, ours)
        wait_until(lambda: bus._live.loop.expects_a_kill)
    bus._live.begin_closing("finished", 100 if how == "with a timeout" else "auto")
    deadline = (closing := bus._live.loop.closing).deadline
    for count in (1, 2):
        device.advance(1)
        wait_until(lambda count=count: bus.stats().emitted == count)
    assert (closing.deadline > deadline) == (how == "by default")
    device.resume()
    assert bus.close().emitted == 3


def test_by_default_a_hung_device_is_still_given_up(device, monkeypatch):
    monkeypatch.setattr(barrier, "CLOSE_SECONDS", 4)
    device.paused = True
    bus = Bus(None, [recorder := Recorder()])
    for step in range(2):
        bus.emit(Metrics({"loss": on_device(1.0), "lr": 0.1}, step))
    device.advance(1)
    assert bus.close().lost == 1
    assert [event.values for event in recorder.events] == [{"loss": 1, "lr": 0.1}, {"lr": 0.1}]


def test_timers_use_the_devices_clock_and_nest(device):
    device.paused = True
    with RecordingBus() as bus:
        with bus.timer("outer", 3, device=FAKE_PLACE, rates={"items_per_s": 10}) as outer:
            device.clock += 1
            with bus.timer("inner", device=FAKE_PLACE):
                device.clock += 4
            outer.rates["tokens_per_s"] = on_device(100)
        device.resume()
        inner, outer = bus.recorded.events
        with bus.timer("again", device=FAKE_PLACE):
            pass
    assert (inner.step, inner.values) == (3, {"inner": 4.0})
    assert (outer.step, outer.values) == (3, {"outer": 5.0, "items_per_s": 2.0, "tokens_per_s": 20.0})
    assert outer.span.device_seconds == 5.0 != outer.span.host_seconds
    assert device.fences_made == 5


def test_a_full_queue_makes_emit_wait_and_lose_nothing(device, run_dir, monkeypatch):
    monkeypatch.setattr(queue, "STALL_SECONDS", 1000)
    device.paused = True
    with Bus(run_dir, [], max_bytes=100_000) as bus:
        bus.emit(Metrics({"stuck": on_device(1.0)}))
        events = [Metrics({"loss": 1.0}, step) for step in range(2000)]
        producer = threading.Thread(target=lambda: list(map(bus.emit, events)))
        producer.start()
        wait_until(lambda: bus.stats().bytes_held > 74_000)
        assert producer.is_alive()
        assert bus.stats().bytes_held <= 100_000
        device.resume()
        producer.join()
    assert bus.stats().ok
    assert busylog.read(run_dir).scalars("loss") == [(step, 1.0) for step in range(2000)]


def test_a_stalled_bus_sheds_media_first_and_counts_each_loss(device, run_dir, monkeypatch, warned):
    monkeypatch.setattr(queue, "STALL_SECONDS", 0.05)
    device.paused = True
    clip = np.zeros((10, 3, 32, 32), np.uint8)
    with Bus(run_dir, [], max_bytes=100_000) as bus:
        bus.emit(Metrics({"stuck": on_device(1.0)}))
        bus.emit(Video("queued", clip))
        bus.emit(Video("refused", np.concatenate([clip, clip])))
        assert bus.stats().shed == 1
        for step in range(150):
            bus.emit(Metrics({"loss": 1.0}, step))
        assert bus.stats().shed == 2
        for step in range(150, 400):
            bus.emit(Metrics({"loss": 1.0}, step))
        device.resume()
    events = list(busylog.read(run_dir).events())
    assert {type(event) for event in events} == {Metrics}
    assert [event.step for event in events[1:]] == list(range(len(events) - 1))
    assert 150 < len(events) < 400
    assert len(events) + bus.stats().shed == 403
    assert ["media will be" in warned()[0], "events will be" in warned()[1]] == [True, True]
