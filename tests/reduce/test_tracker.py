"""Averages on one rank."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.device import FAKE_PLACE, on_device
from support.waiting import wait_until

import busylog
from busylog import Bus, Log, Metrics, ReductionError, Vector, tracker
from busylog.capture import timers
from busylog.devices import finding
from busylog.reduce import windows
from busylog.testing import Recorder, RecordingBus


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus


@pytest.fixture
def device_clock(device, monkeypatch):
    for module in (tracker, timers):
        monkeypatch.setattr(module, "device_to_time", lambda wanted: finding.known[FAKE_PLACE])
    return device


def test_each_reduction(bus, device_clock):
    names = ["mean", "sum", "min", "max", "last", "rate"]
    train = bus.tracker("train", reduce={name: name for name in names[1:]})
    for value, weight in ((1, 1), (5, 6), (99, 0), (3, 1)):
        with train.timer("forward"):
            device_clock.clock += 0.25
        train.update(dict.fromkeys(names, value), weight)
        device_clock.clock += 0.5
    expected = {"mean": 4.25, "sum": 9, "min": 1, "max": 5, "last": 3, "rate": 3, "forward": 0.25}
    assert train.emit(7, axis="epoch").result() == expected
    [event] = bus.recorded.events
    timing = {"iteration_seconds": 0.75, "window_seconds": 3}
    assert (event.axis, event.step) == ("epoch", 7)
    assert event.values == {f"train/{name}": value for name, value in (expected | timing).items()}


def test_a_window_runs_from_the_last_reset(bus, device_clock):
    train = bus.tracker()
    for value, reset in ((1, False), (3, True), (7, True)):
        train.update({"loss": value})
        device_clock.clock += 1
        train.emit(value, reset=reset)
    assert bus.recorded.scalars("loss") == [(1, 1), (3, 2), (7, 7)]
    assert bus.recorded.scalars("window_seconds") == [(1, 1), (3, 2), (7, 1)]


@pytest.mark.parametrize("place", [torch.as_tensor, on_device])
def test_a_thousand_bf16_ones_sum_to_a_thousand(bus, device, place):
    total = bus.tracker(reduce="sum")
    total.update({"vector": place(torch.ones(1000, dtype=torch.bfloat16))})
    for _ in range(1000):
        total.update({"scalar": place(torch.ones((), dtype=torch.bfloat16))})
    assert total.emit().result() == {"vector": 1000, "scalar": 1000}


@pytest.mark.parametrize("place", [np.array, torch.as_tensor, on_device])
def test_weights_and_vectors_anywhere(bus, device, place):
    device.paused = True
    episodes = bus.tracker(reduce={"best": "max", "steps": "sum"})
    returns, done = place([10.0, math.nan, 20.0]), place([True, False, True])
    episodes.update({"return": returns, "best": returns, "steps": 4}, weight=done)
    returns[:] = 0
    episodes.update({"return": place([5.0, 5.0, 5.0]), "never": 1.0}, weight=place([False] * 3))
    episodes.update({"loss": place(1.0), "a": {"b": 1}}, weight={"loss": place(1), "a/b": 3})
    episodes.update({"loss": place(3.0), "a": {"b": 5}, "empty": place([])}, weight={"loss": place(9)})
    future = episodes.emit()
    device.resume()
    assert future.result() == {"return": 15, "best": 20, "steps": 4, "loss": 2.8, "a/b": 2}


@pytest.mark.parametrize("reduce", ["mean", "sum", "min", "max"])
def test_nan_shows_in_its_window_only(bus, reduce):
    train = bus.tracker(reduce=reduce)
    for value in (1.0, math.nan, 2.0):
        train.update({"loss": value})
    assert math.isnan(train.emit().result()["loss"])
    train.update({"loss": math.nan}, weight=0)
    train.update({"loss": 4.0})
    assert train.emit().result() == {"loss": 4}


def test_an_empty_window_logs_nothing(bus):
    result = bus.tracker().emit().result()
    assert (result, bus.recorded.events) == ({}, [])
    with pytest.raises(KeyError, match="window is empty"):
        result["loss"]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(-100, 100), st.integers(0, 5), st.booleans())))
def test_peek_is_the_weighted_mean_so_far(updates):
    with Bus(None, []) as bus:
        train, seen = bus.tracker(), {}
        for name, value, weight, flush in updates:
            train.update({name: value}, weight)
            seen.setdefault(name, []).extend([value] * weight)
            if flush:
                bus.flush()
            assert train.peek() == {
                name: sum(values) / len(values) for name, values in seen.items() if values
            }
        assert train.peek() == train.emit().result()
        assert train.peek() == {}


def test_a_callback_that_blocks_holds_up_no_logging(bus, device):
    device.paused = True
    train, seen = bus.tracker(), []
    train.update({"loss": on_device(1.0)})
    train.emit().add_done_callback(lambda future: seen.append(wait_until(lambda: bus.latest("later"))))
    device.resume()
    bus.flush()
    bus.emit(Metrics({"later": 2.0}))
    wait_until(lambda: seen == [2.0])


def test_futures_of_a_disabled_or_closed_bus():
    disabled = busylog.current().tracker()
    disabled.update({"loss": 1.0})
    assert disabled.emit().result() == disabled.peek() == {}
    with Bus(None, []) as bus:
        train = bus.tracker()
        train.update({"loss": 1.0})
        future = train.emit()
    assert future.result() == {"loss": 1}
    with pytest.raises(ReductionError, match="closed"):
        train.emit().result()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda bus: bus.tracker(reduce="median"), "one of mean"),
        (lambda bus: bus.tracker(ranks="some"), "local"),
        (lambda bus: bus.tracker().update({"a": "text"}), "'a'"),
        (lambda bus: bus.tracker().update({"a": ["text"]}), "'a'"),
        (lambda bus: bus.tracker().update({"a": 1}, -1), "from 0 up"),
        (lambda bus: bus.tracker().update({"a": 1}, {"a": math.nan}), "from 0 up"),
        (lambda bus: bus.tracker().update({"a": np.ones(3)}, np.ones(2)), r"'a' has shape \(3,\)"),
        (lambda bus: bus.tracker().update({"a": np.ones(2)}, [2, -1]), "from 0 up"),
        (lambda bus: bus.tracker().update({"loss": 1}, {"los": 2}), "none for the values"),
        (lambda bus: bus.emit(Metrics({"a": np.ones(3)}, reduce="sum")), "must be a scalar"),
        (lambda bus: bus.emit(Metrics({"a": 1}, reduce="rate")), "needs a tracker"),
        (lambda bus: bus.emit(Metrics({"a": 1}, 0, weight=2)), "needs a reduction"),
        (lambda bus: bus.emit(Vector(["a"], np.ones(2))), "1 names"),
        (lambda bus: bus.emit(Vector(["a", "a"], np.ones(2))), "given twice"),
        (lambda bus: bus.emit(Vector("ab", np.ones(2))), "list of names"),
        (lambda bus: bus.emit(Log("a", level="loud")), "a level"),
    ],
)
def test_mistakes_raise_at_the_call(bus, call, cause):
    bus.emit(Metrics({"a": 1.0}))
    with pytest.raises(ValueError, match=cause):
        call(bus)
    assert len(bus.recorded.events) == 1


def test_repeats_at_a_step_combine_in_emit_order(bus, device):
    for step in range(3):
        for value, weight in ((1.0, 1), (3.0, on_device(9))):
            values = {"loss": on_device(value + step), "tokens": 10}
            bus.emit(Metrics(values, step, prefix="train", reduce={"tokens": "sum"}, weight=weight))
        bus.emit(Metrics({"lr": 0.1}, step))
    assert bus.recorded.scalars("train/loss") == [(0, 2.8), (1, 3.8), (2, 4.8)]
    assert bus.recorded.scalars("train/tokens") == [(0, 20), (1, 20), (2, 20)]
    assert [event.step for event in bus.recorded.events] == [0, 0, 1, 1, 2, 2]


def test_set_step_completes_a_step(bus):
    bus.emit(Metrics({"loss": 1.0}, 0, reduce="mean"))
    bus.set_step(1)
    wait_until(lambda: bus.latest("loss") == 1)


def test_a_checkpoint_keeps_the_step_that_was_open(bus):
    bus.emit(Metrics({"loss": 1.0}, 0, reduce="mean"))
    state = bus.state_dict()
    bus.emit(Metrics({"loss": 2.0}, 1, reduce="mean"))
    bus.load_state_dict(state)
    bus.emit(Metrics({"loss": 3.0}, 1, reduce="mean"))
    bus.flush()
    assert busylog.read(bus.run_dir).scalars("loss") == [(0, 1), (1, 3)]


@pytest.mark.parametrize("place", [list, np.array, torch.as_tensor, on_device])
def test_a_vector_arrives_as_metrics_through_one_fence(bus, device, place):
    names, data = [f"layer{index}" for index in range(100)], place([index / 2 for index in range(100)])
    bus.emit(Vector(names, data, 3, prefix="norm"))
    data[0], names[0] = 9, "changed"
    for _ in range(2):
        bus.emit(Vector(("a", "b"), place([True, False]), 4, reduce="sum"))
    first, second = bus.recorded.events
    assert (first.step, first.values) == (3, {f"norm/layer{index}": index / 2 for index in range(100)})
    assert second.values == {"a": 2, "b": 0}
    assert device.fences_made <= 3


def test_log_lines_do_not_queue_behind_a_hung_device(run_dir, device):
    device.paused = True
    with Bus(run_dir, [recorder := Recorder()]) as bus:
        bus.emit(Metrics({"loss": on_device(1.0)}))
        bus.emit(Log("still here", level="warning"))
        wait_until(lambda: recorder.events)
        device.resume()
    assert [type(event) for event in recorder.events] == [Log, Metrics]
    assert (recorder.events[0].message, recorder.events[0].level) == ("still here", 30)


def test_no_update_is_lost_while_another_thread_ends_windows(bus):
    tracker, interval = bus.tracker(reduce="sum"), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(lambda: [tracker.update({"n": 1}) for _ in range(20_000)]) for _ in range(2)]
            futures = []
            while not all(job.done() for job in jobs):
                futures.append(tracker.emit())
    finally:
        sys.setswitchinterval(interval)
    assert sum(future.result().get("n", 0) for future in [*futures, tracker.emit()]) == 40_000


@settings(max_examples=50)
@given(st.lists(st.integers(-1, 12), max_size=60))
def test_no_two_windows_get_one_key_however_few_are_remembered(steps):
    with patch.object(windows, "_MOST_REPEATED_STEPS", 3):
        assert len(set(map(windows.WindowKeys().next, steps))) == len(steps)


def test_a_callback_that_exits_holds_up_no_later_future(run_dir):
    with Bus(run_dir, []) as bus:
        (tracker := bus.tracker()).update({"loss": 1})
        gate = threading.Event()
        bus._live.queue.order(lambda: not gate.is_set())  # So that the callback runs on the bus's side.
        tracker.emit(0).add_done_callback(sys.exit)
        gate.set()
        tracker.update({"loss": 2})
        assert tracker.emit(1).result(60) == {"loss": 2}
