"""Puts a random fault, or none, into real jobs of gloo ranks, and scores what `busylog why` says of each.

The jobs have default settings and no timer. One that has not ended 20 s after its fault is killed outright.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from method import Table

import busylog
from busylog import Bus, Metrics

KINDS = {
    "exception": "error",
    "segfault": "fault",
    "abort": "fault",
    "SIGKILL": "killed",
    "stuck loader": "hang",
    "lock": "hang",
    "GIL": "hang",
    "SIGSTOP": "hang",
    "skipped collective": "hang",
    "slow loader": "slow",
    "none": None,
    "none, with an evaluation": None,
}
STEP_SECONDS, SLOW_SECONDS, HANG_SECONDS = 0.01, 10, 20
FORK = multiprocessing.get_context("fork")


class Case(NamedTuple):
    fault: str
    world: int
    rank: int
    step: int
    delay: float


def load(case: Case, step: int) -> None:
    if case.fault == "slow loader" and step >= case.step:
        time.sleep(case.delay)
    if step != case.step:
        return
    match case.fault:
        case "exception":
            raise torch.OutOfMemoryError("out of memory")
        case "segfault":
            ctypes.string_at(0)
        case "abort":
            os.abort()
        case "SIGKILL" | "SIGSTOP":
            os.kill(os.getpid(), signal.Signals[case.fault])
        case "stuck loader":
            time.sleep(1000)
        case "lock":
            threading.Semaphore(0).acquire()
        case "GIL":
            ctypes.PyDLL(None).sleep(1000)
        case "none, with an evaluation":
            until = time.monotonic() + 12
            while time.monotonic() < until:
                torch.randn(300, 300).sum(), time.sleep(0.002)


def train(case: Case, rank: int, folder: Path, port: int, reached: Any) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=case.world)
    is_odd, batch = rank == case.rank, torch.zeros(4)
    with Bus(folder, []) as bus:
        for step in range(case.step + int(SLOW_SECONDS / (STEP_SECONDS + case.delay))):
            if step == case.step:
                reached.value = True
            if is_odd:
                load(case, step)
            if not (is_odd and step == case.step and case.fault == "skipped collective"):
                dist.all_reduce(batch)
            if step % 50 == 49:
                dist.barrier()
            time.sleep(STEP_SECONDS)
            bus.emit(Metrics({"loss": 1.0}, step))
        dist.barrier()


def verdict_on(case: Case) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        reached = FORK.RawValue("b")
        ranks = [
            FORK.Process(target=train, args=(case, rank, folder, port, reached)) for rank in range(case.world)
        ]
        for process in ranks:
            process.start()
        began = time.monotonic()
        while not reached.value and time.monotonic() < began + 60:
            time.sleep(0.05)
        deadline = time.monotonic() + (HANG_SECONDS if KINDS[case.fault] == "hang" else 120)
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        for number in (signal.SIGSTOP, signal.SIGKILL):  # So that no rank sees another die.
            for process in filter(multiprocessing.Process.is_alive, ranks):
                os.kill(process.pid, number)
        for process in ranks:
            process.join()
        return busylog.read(folder).why()


def is_right(case: Case, found: dict[str, Any]) -> bool:
    if (kind := KINDS[case.fault]) is None:
        return found["rank"] is None
    return (found["kind"], found["rank"]) == (kind, case.rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    chance, cases = random.Random(arguments.seed), []
    for _ in range(arguments.jobs):
        fault, world = chance.choice(list(KINDS)), chance.randint(2, 4)
        delay = chance.uniform(0.01, 0.05)
        cases.append(Case(fault, world, chance.randrange(world), chance.randint(150, 400), delay))
    with ProcessPoolExecutor(arguments.at_once, FORK) as pool:
        results = list(zip(cases, pool.map(verdict_on, cases), strict=True))
    right = Counter(case.fault for case, found in results if is_right(case, found))
    blamed = Counter(case.fault for case, found in results if found["rank"] not in (None, case.rank))
    counts = Counter(case.fault for case in cases)
    rows = [
        [fault, *(str(each[fault]) for each in (counts, right, blamed))] for fault in KINDS if counts[fault]
    ]
    print(Table("The drill", ["fault", "jobs", "right", "another rank blamed"], rows).markdown())
    print(f"Right in {right.total()} of {len(cases)}.")
    slowed = [
        (case, found) for case, found in results if case.fault == "slow loader" and found["extra_seconds"]
    ]
    if errors := [abs(found["extra_seconds"] / case.delay - 1) for case, found in slowed]:
        print(f"The worst of {len(errors)} measured delays was {max(errors):.1%} off.")
    for case, found in results:
        if not is_right(case, found) or (KINDS[case.fault] is None and found["kind"] != "finished"):
            print(f"{case}: {found['verdict']}")


if __name__ == "__main__":
    main()
