import itertools

import pytest
import torch

from busylog import EventError, Metrics
from busylog.capture import timers
from busylog.testing import RecordingBus


class Clock:
    now = 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers, "perf_counter", lambda: clock.now)
    return clock


def test_a_timer_lands_on_the_step_that_its_block_gave(clock):
    with RecordingBus() as bus:
        with bus.timer("time", device="cpu", rates={"a": 6}) as timer:
            clock.now += 2
            bus.emit(Metrics({"loss": 1.0}, 7))
            timer.rates["b"] = torch.tensor(1)
        event = bus.recorded.events[1]
    assert (event.step, event.values) == (7, {"time": 2.0, "a": 3.0, "b": 0.5})
    assert (event.span.host_seconds, event.span.device_seconds) == (2.0, None)


def test_a_timers_step_holds_inside_its_block(clock):
    with RecordingBus() as bus:
        with bus.timer("time", 4, axis="epoch", device="cpu", rates={"no time passed": 1, "time": None}):
            bus.emit(Metrics({"loss": 1.0}, axis="epoch"))
        assert [(e.axis, e.step, *e.values) for e in bus.recorded.events] == [
            ("epoch", 4, "loss"),
            ("epoch", 4, "time"),
        ]


def test_a_block_that_raises_logs_nothing():
    with RecordingBus() as bus:
        with pytest.raises(KeyError), bus.timer("time"):
            raise KeyError
        with pytest.raises(EventError, match="'tokens'"), bus.timer("time", rates={"tokens": torch.ones(2)}):
            pass
        assert bus.recorded.events == []


def test_timed_logs_only_the_wait_on_the_bodys_step(clock):
    def loader():
        for item in itertools.count(1):
            clock.now += item
            yield item

    with RecordingBus() as bus:
        for item in bus.timed(loader(), "wait"):
            clock.now += 100
            bus.set_step(item * 10)
            if item == 3:
                break
        assert bus.recorded.scalars("wait") == [(10, 1.0), (20, 2.0), (30, 3.0)]


def test_timed_keeps_the_length_and_can_be_iterated_again():
    with RecordingBus() as bus:
        timed = bus.timed([1, 2], "wait")
        assert (len(timed), list(timed), list(timed)) == (2, [1, 2], [1, 2])
        assert list(bus.timed(iter([3]), "wait")) == [3]
