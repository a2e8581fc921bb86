"""What attached processes cost themselves and the run's owner."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from method import Estimate, Table, in_rounds, ratios
from shapes import FLOATS, median_call

import busylog
from busylog import Bus, Metrics, Subscriber
from busylog.subscribers import Csv, TensorBoard

GUESTS, EVENTS_A_SECOND = 32, 100

_ATTACH = """
import sys, time, busylog
start = time.perf_counter()
bus = busylog.Bus.attach(sys.argv[1])
print(time.perf_counter() - start)
"""


def emitting(scale: float) -> Table:
    count, steps = max(int(300 * scale), 3), iter(range(2**62))
    with (
        tempfile.TemporaryDirectory() as folder,
        Bus(folder, [TensorBoard()]) as owner,
        Bus.attach(folder) as guest,
    ):

        def measure(name: str) -> float:
            bus, first = owner if name == "the owner" else guest, next(steps) * count
            spent = median_call(lambda step: bus.emit(Metrics(FLOATS, step)), range(first, first + count))
            guest.flush()
            owner.flush()
            return spent

        return ratios(
            "emit of ten floats", "µs", in_rounds(["the owner", "a guest"], max(int(40 * scale), 1), measure)
        )


class Delays(Subscriber):
    """It is called as seldom as the built-in ones are."""

    takes_rows, write_interval = True, TensorBoard.write_interval

    def __init__(self) -> None:
        self.worst = 0.0

    def write(self, rows: Sequence) -> None:
        self.worst = max(self.worst, time.time() - min(row.time for row in rows))


def _act(bus: Bus, number: int, count: int, starts: object, ends: object) -> None:
    bus.emit(Metrics(FLOATS, 0, prefix=f"actor{number}"))
    starts.wait()
    starts.wait()  # The owner has measured them idle.
    began = time.monotonic()
    for step in range(1, count + 1):
        time.sleep(max(began + step / EVENTS_A_SECOND - time.monotonic(), 0))
        bus.emit(Metrics(FLOATS, step, prefix=f"actor{number}"))
    ends.wait()


def _share_of_a_core(wait: object) -> float:
    cpu, wall = time.process_time(), time.perf_counter()
    wait()
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)


def _with_guests(subscribers: list[Subscriber], seconds: float, guests: int) -> list[float]:
    context, count = multiprocessing.get_context("fork"), max(int(seconds * EVENTS_A_SECOND), 1)
    starts, ends = context.Barrier(guests + 1), context.Barrier(guests + 1)
    with tempfile.TemporaryDirectory() as folder:
        with Bus(folder, [*subscribers, delays := Delays()], strict=True) as bus:
            bus.flush()
            alone = _share_of_a_core(lambda: time.sleep(seconds / 2))
            actors = [context.Process(target=_act, args=(bus, n, count, starts, ends)) for n in range(guests)]
            for actor in actors:
                actor.start()
            starts.wait()
            bus.flush()
            idle = _share_of_a_core(lambda: time.sleep(seconds / 2))
            starts.wait()
            busy = _share_of_a_core(ends.wait)
            for actor in actors:
                actor.join()
        if len(busylog.read(folder).to_pandas()) != guests * (count + 1) * len(FLOATS):
            raise RuntimeError("the run lacks some of its guests' values")
    return [alone, idle, busy, delays.worst]


def owning(scale: float) -> Table:
    guests = max(int(GUESTS * min(scale * 5, 1)), 1)
    title = f"The owner's CPU in % of a core, with {guests} guests at {EVENTS_A_SECOND} events a second each"
    table = Table(title, ["", "no guests", "idle guests", "busy guests", "worst delay, s"])
    for name, subscribers in {"TensorBoard": [TensorBoard()], "and CSV": [TensorBoard(), Csv()]}.items():
        table.data[name] = figures = _with_guests(subscribers, 10 * scale, guests)
        table.rows.append([name, *(f"{figure:.1f}" for figure in figures)])
    return table


def attaching(scale: float) -> Table:
    context, count, table = (
        multiprocessing.get_context("fork"),
        max(int(1000 * scale), 2),
        Table("Attaching", ["", "ms"]),
    )
    with tempfile.TemporaryDirectory() as folder:
        with Bus(folder, [TensorBoard()], strict=True) as bus:
            command = [sys.executable, "-c", _ATTACH, folder]
            fresh = [float(subprocess.check_output(command)) for _ in range(max(int(7 * scale), 1))]
            lives = []
            for step in range(count):
                start = time.perf_counter()
                (child := context.Process(target=bus.emit, args=[Metrics({"result": step}, step)])).start()
                child.join()
                lives.append(time.perf_counter() - start)
        if any(Path(folder, "guests").iterdir()) or len(busylog.read(folder).scalars("result")) != count:
            raise RuntimeError("the workers left files behind, or lost values")
    tenth = max(count // 10, 1)
    for name, found in {
        "Bus.attach, in a fresh process": fresh,
        f"the whole life of a forked worker that logs once: the first {tenth}": lives[:tenth],
        f"the last {tenth} of {count:,}": lives[-tenth:],
    }.items():
        table.data[name] = estimate = Estimate.of(np.multiply(found, 1000))
        table.rows.append([name, estimate.text(".1f")])
    return table
