"""The calls that training loops really make: what each costs its caller, and the whole process."""

import tempfile
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns, process_time

import numpy as np
import torch
from calls import clock_cost, floats
from loggers import BareEvent
from method import Estimate, Table, in_rounds, opened

from busylog import Bus, Metrics, Vector
from busylog.subscribers import TensorBoard

Call = Callable[[int], object]

FLOATS = floats()
TENSORS = {name: torch.tensor(value) for name, value in FLOATS.items()}
NUMPY = {name: np.float32(value) for name, value in FLOATS.items()}
NESTED = {"train": {name.removeprefix("train/"): value for name, value in FLOATS.items()}}
LAYERS = [f"grad_norm/blocks.{index // 10}.w{index % 10}" for index in range(1000)]
NORMS = torch.rand(1000)

BARE, TOLIST = "bare copy and append", "bare tolist of each"
TEN, WIDE = "ten floats", "a Vector of 1,000"
SHAPES: dict[str, Callable[[Bus], Call]] = {
    "ten CPU tensors": lambda bus: lambda step: bus.emit(Metrics(TENSORS, step)),
    TEN: lambda bus: lambda step: bus.emit(Metrics(FLOATS, step)),
    "with a prefix": lambda bus: lambda step: bus.emit(Metrics(FLOATS, step, prefix="run")),
    "with no step": lambda bus: lambda step: bus.emit(Metrics(FLOATS)),
    "on another axis": lambda bus: lambda step: bus.emit(Metrics(FLOATS, step, axis="epoch")),
    "with reduce=": lambda bus: lambda step: bus.emit(Metrics(FLOATS, step, reduce="mean")),
    "as NumPy scalars": lambda bus: lambda step: bus.emit(Metrics(NUMPY, step)),
    "in a nested dict": lambda bus: lambda step: bus.emit(Metrics(NESTED, step)),
    "tracker.update": lambda bus: (lambda tracker: lambda step: tracker.update(FLOATS))(bus.tracker()),
    WIDE: lambda bus: lambda step: bus.emit(Vector(LAYERS, NORMS, step)),
}
PEERS_GIVEN = {"ten CPU tensors": TENSORS, TEN: FLOATS, WIDE: dict(zip(LAYERS, NORMS.tolist(), strict=True))}
PEERS = ("SummaryWriter", "wandb")


def median_call(call: Call, steps: range) -> float:
    spent = []
    for step in steps:
        start = perf_counter_ns()
        call(step)
        spent.append(perf_counter_ns() - start)
    return (float(np.median(spent)) - clock_cost()) / 1000


def on_the_caller(scale: float) -> Table:
    """Each call is timed alone, back to back. Rounds are short and many, as the machine's speed drifts."""
    count, rounds = max(int(300 * scale), 3), max(int(40 * scale), 1)
    entries: deque[object] = deque()
    bases: dict[str, Call] = {
        BARE: lambda step: entries.append(BareEvent(FLOATS.copy(), step)),
        TOLIST: lambda step: entries.append({key: each.tolist() for key, each in TENSORS.items()}),
    }
    with tempfile.TemporaryDirectory() as folder, Bus(folder, [TensorBoard()]) as bus:
        calls = {name: make(bus) for name, make in SHAPES.items()}
        steps = iter(range(0, 2**62, count))

        def measure(name: str) -> float:
            spent = median_call((calls | bases)[name], range(first := next(steps), first + count))
            bus.flush(None)
            entries.clear()
            return spent

        results = {
            name: found[1:] for name, found in in_rounds([BARE, TOLIST, *calls], rounds + 1, measure).items()
        }
    table = Table("The calls that users make: µs in the caller", ["", "µs", "÷ bare", *PEERS])
    for name, found in results.items():
        ratio = Estimate.of(
            np.divide(found, results[TOLIST if "tensors" in name or name == TOLIST else BARE])
        )
        peers = (
            _peers(PEERS_GIVEN[name], scale) if name in PEERS_GIVEN and (scale >= 0.1 or name == TEN) else {}
        )
        table.data[name] = {"µs": Estimate.of(found), "over_bare": ratio, **peers}
        cells = [f"{peers[peer]:,.0f}" if peers else "" for peer in PEERS]
        table.rows.append([name, f"{np.median(found):.2f}", ratio.text(".1f"), *cells])
    return table


def _peers(values: dict[str, object], scale: float) -> dict[str, float]:
    with opened(PEERS, len(values)) as loggers:
        count = max(int(3000 * scale) // len(values) * 5, 1)
        return {
            name: median_call(lambda step, log=each.logger.log: log(values, step), each.take(count))
            for name, each in loggers.items()
        }


def in_the_process(scale: float) -> Table:
    """The CPU time of all threads, from the first call until `close` has returned."""

    def measure(name: str) -> float:
        count = max(int((10_000 if name == WIDE else 60_000) * scale), 1)
        with tempfile.TemporaryDirectory() as folder:
            with Bus(folder, [TensorBoard()], strict=True) as bus:
                call = SHAPES[name](bus)
                bus.flush()
                start = process_time()
                for step in range(count):
                    call(step)
            spent = process_time() - start
            if name != "tracker.update" and bus.stats().subscribers["TensorBoard"].delivered != count:
                raise RuntimeError(f"TensorBoard missed some of {name}")
        return spent / count * 1e6

    names = [TEN, "ten CPU tensors", "with reduce=", "tracker.update", WIDE]
    results = in_rounds(names, max(int(5 * scale), 1), measure)
    table = Table(
        "The whole process's CPU for a call, with TensorBoard", ["", "µs", "÷ ten floats", "values a second"]
    )
    for name, found in results.items():
        table.data[name] = figures = Estimate.of(found), Estimate.of(np.divide(found, results[TEN]))
        rate = (1000 if name == WIDE else 10) / figures[0].median * 1e6
        table.rows.append([name, figures[0].text(".1f"), figures[1].text(".1f"), f"{rate:,.0f}"])
    return table
