"""What one call costs its caller, and how many scalars a second get all the way to disk."""

import tempfile
import time
from time import perf_counter, perf_counter_ns

import numpy as np
from loggers import OPTIONAL_PEERS
from method import Estimate, Table, in_rounds, opened

import busylog


def floats(keys: int = 10) -> dict[str, float]:
    return {f"train/metric{index}": index + 0.5 for index in range(keys)}


def clock_cost() -> float:
    return float(np.median([-(perf_counter_ns() - perf_counter_ns()) for _ in range(1000)]))


def latency(scale: float, per_second: int | None) -> Table:
    """Each call is timed alone, less the clock's own cost. Paced calls have a busy loop between them."""
    names = ["bare append", "busylog", "SummaryWriter", "wandb", *OPTIONAL_PEERS]
    calls, rounds = max(int(1000 * scale), 20), max(int(7 * scale), 2)
    values, gap = floats(), 10**9 // per_second if per_second else 0
    with opened(names) as loggers:

        def measure(name: str) -> np.ndarray:
            log, spent = loggers[name].logger.log, []
            for step in loggers[name].take(calls):
                start = perf_counter_ns()
                log(values, step)
                spent.append(perf_counter_ns() - start)
                while perf_counter_ns() < start + gap:
                    pass
            loggers[name].logger.drain()
            return (np.array(spent) - clock_cost()) / 1000

        results = {name: found[1:] for name, found in in_rounds(names, rounds + 1, measure).items()}
    pace = f"{per_second:,} calls a second" if per_second else "back to back"
    table = Table(f"Ten floats, {pace}: µs in the caller", ["", "p50", "p99", "p99.9", "p50 ÷ bare append"])
    for name, found in results.items():
        ratio = Estimate.of(np.median(found, axis=1) / np.median(results["bare append"], axis=1))
        percentiles = dict(zip(PERCENTILES, np.percentile(found, PERCENTILES).tolist(), strict=True))
        table.rows.append([name, *(f"{percentiles[p]:,.2f}" for p in (50, 99, 99.9)), ratio.text(",.1f")])
        table.data[name] = {"percentiles": percentiles, "p50_over_bare": ratio}
    return table


PERCENTILES = (10, 25, 50, 75, 90, 95, 99, 99.5, 99.9)


def scalars_a_second(name: str, steps: int, keys: int = 10) -> float:
    values = floats(keys)
    with opened([name], keys) as loggers:
        logger = loggers[name].logger
        log, start = logger.log, perf_counter()
        for step in loggers[name].take(steps):
            log(values, step)
        loggers[name].close()
        return steps * keys / (perf_counter() - start)


def throughput(scale: float) -> Table:
    """A peer gets fewer scalars than busylog's million, enough for a few seconds' work."""
    steps = {"busylog": 100_000, "SummaryWriter": 4_000, "wandb": 8_000} | dict.fromkeys(
        OPTIONAL_PEERS, 15_000
    )
    results = in_rounds(
        list(steps),
        max(int(5 * scale), 1),
        lambda name: scalars_a_second(name, max(int(steps[name] * scale), 10)),
    )
    table = Table("Scalars a second, through close", ["", "scalars", "a second", "busylog ÷ this"])
    for name, rates in results.items():
        rate, ratio = Estimate.of(rates), Estimate.of(np.divide(results["busylog"], rates))
        table.rows.append([name, f"{int(steps[name] * scale) * 10:,}", rate.text(",.0f"), ratio.text(",.1f")])
        table.data[name] = {"a_second": rate, "busylog_over_this": ratio}
    return table


def reading(scale: float) -> Table:
    import pandas  # noqa: F401  Its import is not what is timed.

    table = Table("A million scalars from the journal to pandas", ["scalars an event", "seconds"])
    for keys in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            with busylog.Bus(folder, []) as bus:
                values = floats(keys)
                for step in range(int(10**6 * scale) // keys):
                    bus.emit(busylog.Metrics(values, step))
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                busylog.read(folder).to_pandas()
                seconds.append(time.perf_counter() - start)
        table.data[str(keys)] = estimate = Estimate.of(seconds)
        table.rows.append([str(keys), estimate.text(".2f")])
    return table
