"""The trainer and each subscriber emit apart from each other, from the first event to the last."""

import asyncio

import anyio
import pytest
from support import scripts
from support.scripts import log, points
from support.subscribers import Echo
from support.waiting import wait_until

import busylog
from busylog import Bus, Metrics, Subscriber, Text
from busylog.subscribers import Csv
from busylog.testing import Recorder


class Emitting(Subscriber):
    """Answers each loss with `answer(run, event)`."""

    accepts = (Metrics,)

    def __init__(self, answer):
        self.answer = answer

    def open(self, run):
        self.run = run

    def write(self, events):
        for event in events:
            if "loss" in event.values:
                self.answer(self.run, event)


def far_ahead(event):
    return Metrics({"loss_again": 1.0}, event.step + 1000)


async def from_a_task(event):
    if "loss" in event.values:
        await asyncio.to_thread(busylog.current().emit, far_ahead(event))


@pytest.mark.parametrize(
    "subscriber",
    [
        Emitting(lambda run, event: run.emit(far_ahead(event))),
        lambda event: "loss" in event.values and busylog.current().emit(far_ahead(event)),
        from_a_task,
    ],
    ids=["run.emit", "bus.emit", "async"],
)
def test_a_subscribers_step_never_moves_the_trainers(run_dir, subscriber):
    with Bus(run_dir, [subscriber], strict=True) as bus:
        for step in range(5):
            bus.set_step(step)
            bus.emit(Metrics({"loss": step / 2}))
            bus.flush()
            bus.emit(Metrics({"later": step / 2}))
        assert bus.state_dict()["steps"] == {"step": 4}
    run = busylog.read(run_dir)
    assert run.scalars("later") == points(range(5))
    assert run.scalars("loss_again") == [(1000 + step, 1) for step in range(5)]


def test_a_subscribers_step_does_not_end_the_trainers_reduction(run_dir):
    with Bus(run_dir, [Emitting(lambda run, event: run.emit(far_ahead(event)))]) as bus:
        bus.emit(Metrics({"mean": 1}, 0, reduce="mean"))
        log(bus, [0])
        wait_until(lambda: bus.latest("loss_again") and not bus.stats().queued)
        bus.emit(Metrics({"mean": 3}, 0, reduce="mean"))
    assert busylog.read(run_dir).scalars("mean") == [(0, 2)]


def test_a_subscriber_follows_the_trainers_step_until_it_gives_one_and_reduces_apart(run_dir):
    def answer(run, event):
        run.emit(Text("before", "", None))
        for value in (1, 3):
            run.emit(Metrics({"mean": value}, 2, reduce="mean"))
        run.emit(Text("after", ""))

    with Bus(run_dir, [Emitting(answer), recorder := Recorder()], strict=True) as bus:
        log(bus, [7])
    assert [(text.name, text.step) for text in recorder.of(Text)] == [("before", 7), ("after", 2)]
    assert recorder.scalars("mean") == [(2, 2)]


@pytest.mark.parametrize("process", [False, True])
def test_what_a_subscriber_emits_from_its_last_write_reaches_the_others(run_dir, process):
    with Bus(run_dir, [Echo(process), recorder := Recorder()], strict=True) as bus:
        log(bus, range(3))
    assert recorder.scalars("echo") == busylog.read(run_dir).scalars("echo") == points(range(3))


def test_a_flush_covers_a_chain_of_subscribers(run_dir):
    def relay(heard, said):
        return lambda event: heard in event.values and bus.emit(Metrics({said: 1}))

    with Bus(run_dir, [relay("b", "c"), relay("loss", "b"), recorder := Recorder()], strict=True) as bus:
        log(bus, [5])
        bus.flush()
        assert recorder.scalars("c") == [(5, 1)]


def test_what_a_subscriber_emits_as_it_closes_is_kept_and_reported(run_dir):
    class Summing(Emitting):
        def close(self, status):
            self.run.emit(Metrics({"total": 1}, 0))

    problems = Bus(run_dir, [Summing(None), Csv()]).close().problems
    assert busylog.read(run_dir).scalars("total") == [(0, 1)]
    assert problems[-1].startswith("Csv closed while a subscriber was still emitting, and is 1 event behind")
    scripts.command("sync", run_dir)
    assert "total" in (run_dir / "metrics.csv").read_text()


def test_a_subscriber_that_answers_itself_for_ever_does_not_hold_up_close(run_dir):
    bus = Bus(run_dir, [Emitting(lambda run, event: run.emit(event))])
    log(bus, [0])
    assert bus.flush(None).ok
    bus.close(None)
    assert busylog.read(run_dir).status == "finished"


class AsyncCallable:
    def __init__(self, steps):
        self.steps = steps

    async def __call__(self, event):
        await anyio.sleep(0)
        self.steps.append(event.step)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda call: call,
        lambda call: lambda event: call(event),
        lambda call: lambda event: call(event) if event.step % 2 else call.steps.append(event.step),
    ],
    ids=["__call__", "lambda", "now and then"],
)
def test_whatever_a_function_returns_is_awaited_in_order(run_dir, wrap):
    with Bus(run_dir, [wrap(AsyncCallable(steps := []))], strict=True) as bus:
        log(bus, range(6))
    assert steps == list(range(6))


def test_a_plain_function_may_run_a_loop_of_its_own(run_dir):
    call = AsyncCallable(steps := [])
    with Bus(run_dir, [lambda event: asyncio.run(call(event))], strict=True) as bus:
        log(bus, range(2))
    assert steps == [0, 1]


def test_a_subscriber_follows_the_trainer_on_an_axis_that_it_used_first(run_dir):
    with Bus(run_dir, [Emitting(lambda run, event: run.emit(Metrics({"seen": 1}, axis="epoch")))]) as bus:
        for epoch in range(3):
            log(bus, [epoch])
            bus.flush()
            bus.set_step(epoch + 1, "epoch")
    assert busylog.read(run_dir).scalars("seen") == [(0, 1), (1, 1), (2, 1)]
