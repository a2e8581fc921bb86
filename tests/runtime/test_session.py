"""What happens after `close`, and when the bus's own thread dies."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import scripts
from support.backends import board_scalars
from support.scripts import log, points
from support.subscribers import Wedged
from support.waiting import wait_until

import busylog
from busylog import Bus, DeliveryError, Histogram, Log, Metrics, ReductionError, SubscriberError
from busylog.journal import format
from busylog.journal.writer import JournalWriter
from busylog.subscribers import Console, TensorBoard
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


def test_anyones_subscriber_can_have_a_companion(run_dir):
    class Keeping(Recorder):
        def declare_companion(self):
            return companion

    (companion := Wedged()).released.set()
    with Bus(run_dir, [Keeping()], strict=True) as bus:
        log(bus, [0])
        assert list(bus.flush().subscribers) == ["Keeping", "Wedged"]
        bus.emit(Log("first"))
    assert [type(event) for event in companion.events] == [Metrics, Log]


def test_a_forked_child_closes_its_own_bus_at_exit(run_dir):
    source = """
        import warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12 on.
        parents = Bus(None, [])
        if os.fork() == 0:
            log(Bus(run_dir, []), [1])
            sys.exit()
        os.wait()
    """
    assert scripts.run(source, run_dir).stderr == ""
    assert (busylog.read(run_dir).scalars("loss"), busylog.read(run_dir).status) == (points([1]), "finished")


def test_an_event_that_its_kind_let_through_costs_only_itself(run_dir, monkeypatch, warned):
    monkeypatch.setattr("busylog.capture.histograms.unpack", lambda *_: 1 / 0)
    with Bus(run_dir, []) as bus:
        log(bus, [0])
        bus.emit(Histogram("values", [1.0]))
        log(bus, [1])
    assert (busylog.read(run_dir).scalars("loss"), bus.stats().shed) == (points([0, 1]), 1)
    assert "ZeroDivisionError" in warned()[0]


def test_a_loader_that_was_left_half_way_is_no_late_event():
    with Bus(None, []) as bus:
        next(batches := iter(bus.timed([1, 2], "wait")))
    del batches
    assert bus.stats().ok


def test_the_first_lines_of_many_threads_all_reach_the_log(run_dir):
    start = threading.Barrier(8)
    with Bus(run_dir, [Console(file=io.StringIO())], strict=True) as bus, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: (start.wait(), bus.emit(Log(f"line {number}"))), range(8)))
    assert len((run_dir / "log.txt").read_text().splitlines()) == 8


def test_a_checkpoint_is_hurried_to_the_disk(run_dir, monkeypatch):
    synced = []
    monkeypatch.setattr(JournalWriter, "sync", lambda writer: synced.append(writer.outline.end))
    with Bus(run_dir, []) as bus:
        log(bus, range(3))
        bus.state_dict()
        wait_until(lambda: synced == [3])
