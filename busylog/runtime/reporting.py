"""Reads the loop's counters, from any thread, and puts what is wrong into words."""

from collections.abc import Iterator
from pathlib import Path

from busylog._base.text import counted
from busylog.delivery.host import DISPLACED
from busylog.delivery.worker import Worker
from busylog.report import Report, SubscriberReport
from busylog.runtime.barrier import Barrier
from busylog.runtime.loop import JOURNAL, MEDIA, Loop
from busylog.subscribers.rebuilding import sync_command


def report(loop: Loop, workers: list[Worker], barrier: Barrier | None) -> Report:
    subscribers = {worker.name: worker.report() for worker in workers}
    shed = loop.queue.shed + loop.media.dropped + loop.journal.unstored
    shed += loop.dispatcher.dropped + loop.dispatcher.reducer.shed
    problems = list(_bus_problems(loop, barrier, shed))
    for worker in workers if barrier is None or barrier.to_subscribers else ():
        if subscribers[worker.name].error != DISPLACED.message or not loop.journal.displacement:
            problems += _subscriber_problems(worker, subscribers[worker.name], barrier, loop.run_dir)
    return Report(
        emitted=loop.dispatcher.emitted,
        queued=loop.queue.length,
        bytes_held=loop.queue.held + loop.journal.held,
        shed=shed,
        lost=loop.dispatcher.lost,
        journal_errors=loop.journal.retries.total,
        subscribers=subscribers,
        problems=(loop.death,) if loop.death else tuple(problems),  # A death explains the rest.
    )


def _bus_problems(loop: Loop, barrier: Barrier | None, shed: int) -> Iterator[str]:
    if loop.journal.displacement:
        yield loop.journal.displacement
    if loop.continuity.problem:
        yield loop.continuity.problem
    for feature in loop.features.copy():
        yield from feature.problems()
    if shed:
        yield f"{counted(shed, 'event')} had to be dropped"
    if loop.dispatcher.lost:
        yield f"{counted(loop.dispatcher.lost, 'value')} never came back from a device"
    if trouble := loop.journal.trouble:
        yield f"the journal is {counted(loop.journal.unwritten, 'event')} behind ({trouble})"
    yield from loop.dispatcher.reducer.problems(barrier is not None)
    if barrier is None:
        return
    if not barrier.has_left_queue or (barrier.status and loop.queue.events()):
        queued = counted(len(loop.queue.events()), "event")
        why = ", behind work on a device" * loop.queue.waits_for_device
        yield f"the queue still held {queued} after {barrier.timeout:g} s{why}"
    for part in (JOURNAL, MEDIA):
        if part in barrier.unfinished:
            yield f"{part} did not finish within {barrier.timeout:g} s"


def _subscriber_problems(
    worker: Worker, figures: SubscriberReport, barrier: Barrier | None, run_dir: Path | None
) -> Iterator[str]:
    command = sync_command(run_dir, worker.subscription.backend)
    if figures.failed:
        again = f". To send them again, run: {command}" if command else ""
        yield f"{worker.name} set aside {counted(figures.failed, 'event')} that it always fails on{again}"
    if figures.shed:
        yield f"{worker.name} missed {counted(figures.shed, 'event')} that had been dropped"
    is_left_behind = bool(barrier and barrier.status and figures.lag)
    if figures.error:
        problem = f"{worker.name} is failing ({figures.error})"
    elif is_left_behind and worker.had_all:
        problem = f"{worker.name} closed while a subscriber was still emitting"
    elif barrier and (is_left_behind or worker.name in barrier.unfinished):
        problem = f"{worker.name} did not finish within {barrier.timeout:g} s"
    else:
        return
    if figures.lag:
        problem += f", and is {counted(figures.lag, 'event')} behind"
    if barrier and barrier.status and run_dir is not None:
        if command:
            problem += f". To finish, run: {command}"
        elif figures.lag and worker.subscription.catches_up:
            problem += ". It will catch up when this run is next opened with it"
    yield problem
