"""Reads the runtime's counters, from any thread, and puts what is wrong into words."""

import shlex
from collections.abc import Iterator

from busylog.capture.pending import MediaJob, Message, Pending
from busylog.capture.weighted import Weighted
from busylog.journal.records import Data, Scalars
from busylog.report import Report, SubscriberReport
from busylog.runtime.barriers import Barrier, Closing
from busylog.runtime.loop import ENCODER, JOURNAL, Runtime
from busylog.runtime.worker import Worker
from busylog.text import counted


def report(runtime: Runtime, barrier: Barrier | None = None) -> Report:
    workers = list(runtime.workers.values())
    subscribers = {worker.name: worker.report() for worker in workers}
    shed = runtime.inbox.shed + runtime.encoder.dropped + runtime.tail.unstored + runtime.exchange.shed
    problems = list(_bus_problems(runtime, barrier, shed))
    for worker in workers:
        problems += _subscriber_problems(runtime, worker, subscribers[worker.name], barrier)
    return Report(
        emitted=runtime.dispatcher.emitted,
        queued=len(runtime.inbox.entries),
        bytes_held=runtime.inbox.held + runtime.tail.held,
        shed=shed,
        lost=runtime.dispatcher.lost,
        journal_errors=runtime.tail.retries.total,
        subscribers=subscribers,
        problems=tuple(problems),
    )


def _bus_problems(runtime: Runtime, barrier: Barrier | None, shed: int) -> Iterator[str]:
    if runtime.crash:
        yield f"the bus thread has stopped ({runtime.crash})"
    if shed:
        yield f"{counted(shed, 'event')} had to be dropped"
    if runtime.dispatcher.lost:
        yield f"{counted(runtime.dispatcher.lost, 'value')} never came back from a device"
    if trouble := runtime.tail.trouble:
        yield f"the journal is {counted(runtime.tail.unwritten, 'event')} behind ({trouble})"
    yield from runtime.exchange.problems(barrier)
    if barrier is None:
        return
    if barrier.position is None or isinstance(barrier, Closing):
        entries = [entry for entry, *_ in runtime.inbox.entries.copy()]
        queued = sum(
            isinstance(entry, dict | Scalars | Data | Pending | MediaJob | Weighted | Message)
            for entry in entries
        )
        if queued or barrier.position is None:
            why = (
                ", behind work on a device" if entries and isinstance(entries[0], Pending | MediaJob) else ""
            )
            yield f"the queue still held {counted(queued, 'event')} after {barrier.timeout:g} s{why}"
    for part in (JOURNAL, ENCODER):
        if part in barrier.unfinished:
            yield f"{part} did not finish within {barrier.timeout:g} s"


def _subscriber_problems(
    runtime: Runtime, worker: Worker, figures: SubscriberReport, barrier: Barrier | None
) -> Iterator[str]:
    if figures.failed:
        yield f"{worker.name} set aside {counted(figures.failed, 'event')} that it always fails on"
    if figures.shed:
        yield f"{worker.name} missed {counted(figures.shed, 'event')} that had been dropped"
    is_late = barrier is not None and worker.name in barrier.unfinished
    is_closing = isinstance(barrier, Closing)
    if not (figures.error or is_late or (is_closing and figures.lag)):
        return
    problem = f"{worker.name} is failing ({figures.error})"
    if barrier is not None and not figures.error:
        problem = f"{worker.name} did not finish within {barrier.timeout:g} s"
    if figures.lag:
        problem += f", and is {counted(figures.lag, 'event')} behind"
    if is_closing and runtime.run_dir is not None:
        if worker.subscriber._stored_options(runtime.run_dir):
            problem += f". To finish, run: busylog sync {shlex.quote(str(runtime.run_dir))}"
        elif figures.lag and worker.subscriber._catches_up:
            problem += ". It will catch up when this run is next opened with it"
    yield problem
