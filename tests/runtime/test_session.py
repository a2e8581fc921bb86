"""What happens after `close`, and when the bus's own thread dies."""

import threading

import numpy as np
import pytest
from support.backends import board_scalars
from support.scripts import log, points
from support.subscribers import Wedged

import busylog
from busylog import Bus, DeliveryError, Log, ReductionError, SubscriberError
from busylog.journal import format
from busylog.subscribers import TensorBoard
from busylog.testing import Recorder


def timed_block(timer):
    with timer:
        pass


@pytest.mark.parametrize(
    "call",
    [
        lambda bus, tracker: tracker.update({"loss": 1}),
        lambda bus, tracker: tracker.emit().exception(),
        lambda bus, tracker: timed_block(tracker.timer("time")),
        lambda bus, tracker: timed_block(bus.timer("time")),
        lambda bus, tracker: list(bus.timed([1], "wait")),
    ],
    ids=["update", "tracker.emit", "tracker.timer", "timer", "timed"],
)
def test_whatever_would_log_after_close_is_counted_and_warned_of(warned, call):
    with Bus(None, []) as bus:
        tracker = bus.tracker()
    call(bus, tracker)
    assert (bus.stats().shed, bus.stats().ok) == (1, False)
    assert warned() == ["busylog: an event was emitted after the bus closed, and was not logged"]


def test_a_timer_that_outlasts_the_bus_is_counted():
    bus = Bus(None, [])
    with bus.timer("time"):
        bus.close()
    assert bus.stats().shed == 1


def test_a_dead_loop_is_one_sentence_with_its_cause(run_dir, monkeypatch, warned):
    bus = Bus(run_dir, [Recorder()], strict=True)
    monkeypatch.setattr(format, "records_frame", lambda *_: 1 / 0)
    log(bus, [0])
    sentence = (
        "the bus's own thread died of an error (ZeroDivisionError: division by zero), "
        "and has logged nothing since"
    )
    for call in (bus.flush, bus.flush, bus.close):
        with pytest.raises(DeliveryError) as caught:
            call(None)
        assert str(caught.value) == sentence
        with pytest.raises(ReductionError):
            bus.tracker().emit().result()
    assert f"busylog: {sentence}" in warned()
    assert busylog.read(run_dir).status == "crashed"


def test_flush_waits_even_if_ctrl_c_has_made_python_think_a_thread_is_dead(run_dir, monkeypatch):
    # On Python 3.11, a KeyboardInterrupt inside `is_alive` or `join` leaves a thread marked as stopped.
    monkeypatch.setattr(threading.Thread, "is_alive", lambda self: False)
    with Bus(run_dir, [recorder := Recorder()], strict=True) as bus:
        log(bus, range(100))
        bus.flush()
        assert len(recorder.events) == 100


def test_a_numpy_purge_step_works(run_dir):
    with Bus(run_dir, [TensorBoard(purge_step=np.int64(5))], strict=True) as bus:
        log(bus, range(5, 8))
    assert board_scalars(run_dir) == {"loss": points(range(5, 8))}
    with pytest.raises(SubscriberError, match="purge_step"):
        TensorBoard(purge_step="five")


@pytest.mark.parametrize("option", [np.float32(1), 2**70, "\udc80", object(), {1: {2}}], ids=range(5))
def test_no_option_can_stop_the_bus(run_dir, option):
    class Odd(Recorder):
        def declare_output(self):
            return "odd", {"option": option}

    with Bus(run_dir, [Odd()], strict=True) as bus:
        log(bus, [1])
    assert busylog.read(run_dir).scalars("loss") == points([1])


def test_anyones_subscriber_can_have_a_companion_that_joins_at_the_first_line(run_dir):
    class Keeping(Recorder):
        def declare_companion(self):
            return companion

    (companion := Wedged()).released.set()
    with Bus(run_dir, [Keeping()], strict=True) as bus:
        log(bus, [0])
        assert list(bus.flush().subscribers) == ["Keeping"]
        bus.emit(Log("first"))
    assert [type(event) for event in companion.events] == [Log]
