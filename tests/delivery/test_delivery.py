"""Slow, failing and wedged subscribers."""

import errno
import itertools
import logging
import random
import threading
import time

import anyio
import pytest
from support import scripts
from support.scripts import log, points
from support.subscribers import Echo, Failing, Wedged
from support.waiting import wait_until

import busylog
from busylog import Bus, BusylogError, DeliveryError, Subscriber, Text
from busylog.delivery import retry
from busylog.delivery.worker import Worker
from busylog.runtime import loop
from busylog.testing import Recorder


def test_a_wedged_subscriber_holds_up_nothing_and_close_names_it(run_dir, warned):
    wedged, healthy = Wedged(), Recorder()
    bus = Bus(run_dir, [wedged, healthy])
    log(bus, range(100))
    wait_until(lambda: len(healthy.events) == 100)
    assert bus.flush(1).problems[-1].startswith("Wedged did not finish within 1 s, and is 100 events behind")
    assert bus.stats().subscribers["Wedged"].bytes_held > 0
    report = bus.close(2)
    assert (report.subscribers["Wedged"].lag, healthy.status) == (100, "finished")
    assert "Wedged did not finish" in warned()[0]
    wedged.released.set()


def test_a_slow_subscriber_catches_up_from_disk_in_order(run_dir):
    slow = Wedged()
    with Bus(run_dir, [slow], max_bytes=200_000, strict=True) as bus:
        log(bus, range(30_000))
        wait_until(lambda: bus.stats().emitted == 30_000 and bus.stats().bytes_held <= 50_000)
        slow.released.set()
        bus.flush()
    assert slow.scalars("loss") == points(range(30_000))


def test_with_no_journal_what_falls_off_is_counted(warned):
    slow = Wedged()
    with Bus(None, [slow], max_bytes=200_000) as bus:
        log(bus, range(30_000))
        wait_until(lambda: bus.stats().emitted == 30_000)
        slow.released.set()
    figures = bus.stats().subscribers["Wedged"]
    steps = [event.step for event in slow.events]
    assert figures.shed == 30_000 - len(steps) > 0
    assert (steps == sorted(set(steps)), steps[-1]) == (True, 29_999)
    assert "no journal" in warned()[0]


@pytest.mark.slow
def test_a_million_events_past_a_wedged_subscriber_leave_memory_flat(run_dir):
    source = """
        class Counting(Wedged):
            count = 0
            def write(self, events):
                self.released.wait()
                assert [event.step for event in events] == list(range(self.count, self.count + len(events)))
                self.count += len(events)
        def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        bus = Bus(run_dir, [counting := Counting()], strict=True)
        idle = peak()
        for step in range(1_000_000):
            bus.emit(Metrics({name: step / 2 for name in "abcdefghij"}, step))
        counting.released.set()
        bus.close(None)
        print(counting.count, peak() - idle)
    """
    count, megabytes = scripts.run(source, run_dir).stdout.split()
    assert int(count) == 1_000_000
    assert float(megabytes) < 100


def test_no_space_left_warns_once_and_flush_returns(run_dir, warned, impatient):
    full = Failing(lambda events: OSError(errno.ENOSPC, "No space left on device"))
    with Bus(run_dir, [full]) as bus:
        log(bus, range(10))
        figures = bus.flush(None).subscribers["Failing"]
        assert (figures.lag, figures.failed, figures.errors > 1) == (10, 0, True)
        [warning] = warned()
        assert "Failing is failing" in warning and "No space left" in warning
        full.fault = lambda events: None
        assert bus.flush().ok
    assert full.scalars("loss") == points(range(10))


@pytest.mark.parametrize("outage", [1, 2, 3, 4, 9, 10, 11, 12])
def test_an_outage_of_any_length_keeps_the_order(run_dir, outage, patient, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    calls = itertools.count()
    flaky = Failing(lambda events: next(calls) < outage and RuntimeError("down"))
    with Bus(run_dir, [flaky], strict=True) as bus:
        log(bus, range(50))
    assert flaky.scalars("loss") == points(range(50))


def test_retries_back_off(run_dir, impatient):
    times = []
    bus = Bus(run_dir, [Failing(lambda events: times.append(time.monotonic()) or ConnectionError())])
    wait_until(lambda: log(bus, [0]) or len(times) >= 6)
    assert all(times[n + 1] - times[n] >= 0.019 * 2**n for n in range(5))


@pytest.mark.parametrize("bad", [{0}, {37}, {5, 60, 61}, set(range(20, 70))], ids=len)
@pytest.mark.parametrize(
    "error", [ValueError("bad"), OSError(errno.ENAMETOOLONG, "bad"), SystemExit(1)], ids=repr
)
def test_an_event_that_always_fails_is_set_aside_alone(run_dir, warned, patient, monkeypatch, bad, error):
    monkeypatch.setattr(retry, "BLAME_SECONDS", 0)
    monkeypatch.setattr(retry, "_LONGEST_DELAY_IF_AWAITED", 0.001)
    picky = Failing(lambda events: any(event.step in bad for event in events) and error)
    with Bus(run_dir, [picky]) as bus:
        log(bus, range(100))
    figures = bus.stats().subscribers["Failing"]
    assert picky.scalars("loss") == points(step for step in range(100) if step not in bad)
    assert (figures.failed, figures.delivered, figures.error) == (len(bad), 100 - len(bad), None)
    assert sum(f"always fails on event {min(bad)} " in warning for warning in warned()) == 1


def test_a_bad_last_event_waits_for_the_next(run_dir, impatient):
    picky = Failing(lambda events: isinstance(events[-1], Text) and ValueError("no text"))
    with Bus(run_dir, [picky]) as bus:
        bus.emit(Text("note", "hi"))
        assert "no text" in bus.flush().problems[0]
        picky.fault = lambda events: any(isinstance(e, Text) for e in events) and ValueError("no text")
        log(bus, [1])
        wait_until(lambda: bus.flush().subscribers["Failing"].failed)
    assert picky.scalars("loss") == points([1])


def test_strict_raises_from_flush_and_close_but_hides_no_exception(run_dir, impatient):
    bus = Bus(run_dir, [Failing(lambda events: ConnectionError("unreachable"))], strict=True)
    log(bus, [0])
    with pytest.raises(DeliveryError, match="unreachable"):
        bus.flush()
    with pytest.raises(KeyError), bus:
        raise KeyError
    with pytest.raises(DeliveryError) as caught:
        bus.close()
    assert caught.value.report.subscribers["Failing"].lag == 1


@pytest.mark.parametrize("method", ["open", "flush"])
def test_open_and_flush_are_retried(run_dir, patient, method):
    attempts = itertools.count()

    def fail_twice(self, *arguments):
        if next(attempts) < 2:
            raise RuntimeError("not yet")

    subscriber = type("Shaky", (Recorder,), {method: fail_twice})()
    with Bus(run_dir, [subscriber], strict=True) as bus:
        log(bus, range(3))
        assert bus.flush().subscribers["Shaky"].errors == 2
    assert subscriber.scalars("loss") == points(range(3))


def test_a_failing_close_is_reported(run_dir):
    subscriber = type("Shaky", (Recorder,), {"close": lambda self, status: 1 / 0})()
    assert "ZeroDivisionError" in Bus(run_dir, [subscriber]).close().problems[0]


def test_one_subscriber_cannot_change_anothers_events(run_dir):
    vandal = Failing(lambda events: events[0].values.clear())
    with Bus(run_dir, [vandal, recorder := Recorder()]) as bus:
        log(bus, [1])
    assert recorder.scalars("loss") == points([1])


def test_an_async_subscriber_has_one_task_on_a_loop_of_its_own(run_dir):
    class Async(Subscriber):
        async def open(self, run):
            self.tasks, self.steps = anyio.create_task_group(), []
            await self.tasks.__aenter__()
            self.tasks.start_soon(self.beat)

        async def beat(self):
            await anyio.sleep(0.01)
            beaten.set()

        async def write(self, events):
            released.wait()  # Blocks its loop.
            self.steps += [event.step for event in events]

        async def close(self, status):
            await self.tasks.__aexit__(None, None, None)

    beaten, released = threading.Event(), threading.Event()
    with Bus(run_dir, [subscriber := Async(), other := Recorder()], strict=True) as bus:
        wait_until(beaten.is_set)
        log(bus, range(3))
        wait_until(lambda: len(other.events) == 3)
        released.set()
    assert subscriber.steps == [0, 1, 2]


@pytest.mark.parametrize("process", [False, True])
def test_a_subscriber_can_emit_warn_and_give_a_url(run_dir, warned, process):
    with Bus(run_dir, [Echo(process)]) as bus:
        log(bus, [4])
        assert bus.flush().subscribers["Echo"].url == "http://localhost/echo"
    assert busylog.read(run_dir).scalars("echo") == points([4])
    assert warned() == ["busylog: Echo: hello"]


def test_a_subscriber_cannot_wait_for_itself(run_dir):
    errors = []

    def flush(events):
        with pytest.raises(BusylogError) as caught:
            bus.flush()
        errors.append(str(caught.value))

    with Bus(run_dir, [Failing(flush)], strict=True) as bus:
        log(bus, [0])
    assert "can't call flush" in errors[0]


def test_a_subscriber_too_far_behind_is_still_closed_and_resumes_from_its_cursor(run_dir):
    class Slow(Recorder):
        def write(self, events):
            wait_until(lambda: closed_at and time.monotonic() > closed_at + 0.85 * 6 + 0.1)
            super().write(events)

    closed_at = None
    bus = Bus(run_dir, [slow := Slow()])
    log(bus, range(10_000))
    closed_at = time.monotonic()
    report = bus.close(6)
    assert slow.status == "finished"
    assert report.subscribers["Slow"].lag == 10_000 - len(slow.events) > 0
    rest = Recorder()
    rest.name = "Slow"
    Bus(run_dir, [rest], strict=True).close()
    assert slow.scalars("loss") + rest.scalars("loss") == points(range(10_000))


@pytest.mark.parametrize("seed", range(3))
def test_a_subscriber_that_fails_at_random_loses_nothing(run_dir, patient, monkeypatch, seed):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)
    chance = random.Random(seed)
    flaky = Failing(lambda events: events and chance.random() < 0.5 and RuntimeError("HTTP 503"))
    with Bus(run_dir, [flaky], strict=True) as bus:
        for step in range(200):
            log(bus, [step])
            bus.flush()
    assert flaky.scalars("loss") == points(range(200))


def test_a_rate_limit_does_not_keep_batches_small(run_dir, patient, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)
    calls = itertools.count(1)
    limited = Failing(lambda events: next(calls) % 5 and RuntimeError("HTTP 429"))
    with Bus(run_dir, [limited], strict=True) as bus:
        log(bus, range(400))
    assert (limited.scalars("loss"), next(calls) < 100) == (points(range(400)), True)


def test_a_logging_handler_that_blocks_does_not_stop_the_bus(run_dir, monkeypatch, impatient):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(
        logging.getLogger("busylog"), "handle", lambda record: entered.set() or released.wait()
    )
    with Bus(run_dir, [Failing(lambda events: ConnectionError())]) as bus:
        log(bus, [0])
        wait_until(entered.is_set)
        log(bus, [1])
        wait_until(lambda: len(busylog.read(run_dir).scalars("loss")) == 2)
        released.set()


def test_state_with_any_keys_comes_back_with_the_cursor(run_dir):
    class Counting(Recorder):
        def open(self, run):
            self.state = run.state
            run.state[7] = run.state.get(7, 0) + 1

    for step in range(2):
        with Bus(run_dir, [counting := Counting()]) as bus:
            log(bus, [step])
    assert (counting.state, counting.scalars("loss")) == ({7: 2}, points([1]))


def test_as_it_comes_one_bad_event_does_not_cost_close_the_rest(run_dir):
    picky = Failing(lambda events: any(event.step == 3 for event in events) and RuntimeError("bad"))
    with Bus(run_dir, [picky]) as bus:
        log(bus, range(10))
    assert picky.scalars("loss") == points(step for step in range(10) if step != 3)


def test_a_subscriber_that_takes_one_call_in_three_seconds_gets_everything_in_order(run_dir):
    calls = [-3.0]

    def limit(events):
        if time.monotonic() - calls[-1] < 3:
            return RuntimeError("429")
        calls.append(time.monotonic())

    with Bus(run_dir, [limited := Failing(limit)], strict=True) as bus:
        log(bus, [0])
        bus.flush()
        log(bus, range(1, 41))
    assert limited.scalars("loss") == points(range(41))


def test_a_flush_that_outlasts_the_first_round_is_not_made_again(run_dir, monkeypatch):
    class Slow(Recorder):
        flushes = 0

        def flush(self):
            self.flushes += 1
            wait_until(lambda: len(waits) > 1)

    waits, flush = [], Worker.flush
    monkeypatch.setattr(loop, "_ROUNDS_SECONDS", 0.2)
    monkeypatch.setattr(Worker, "flush", lambda *arguments: waits.append(1) or flush(*arguments))
    with Bus(run_dir, [slow := Slow()], strict=True) as bus:
        log(bus, [0])
    assert (slow.flushes, slow.status) == (1, "finished")


def test_a_flush_of_the_journal_alone_waits_for_no_subscriber(run_dir):
    with Bus(run_dir, [wedged := Wedged()], strict=True) as bus:
        log(bus, range(3))
        bus.flush(None, subscribers=False)
        assert busylog.read(run_dir).scalars("loss") == points(range(3))
        wedged.released.set()
