"""Drives the real reduction with many simulated ranks, on a real TCPStore.

The writer is a real `Bus`. The other ranks are the real sending side of the protocol, in helper processes,
sharing one connection for each helper. Every rank gives ten keys at ten steps a second.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import msgspec
import numpy as np
import psutil
from method import Table
from torch.distributed import TCPStore

from busylog import Bus, Metrics, Subscriber
from busylog.health.live.vitals import report_seconds
from busylog.health.places import Place
from busylog.health.signs import Memory, Report, Signs
from busylog.reduce.parts import Part, Reached
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.ranks.link import SEND_SECONDS
from busylog.reduce.ranks.protocol import Message, Sender, WriterClosed
from busylog.reduce.sums import of_update

KEYS = [f"metric{index}" for index in range(10)]
STEPS_A_SECOND = 10


def host_store() -> None:
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(store.port, flush=True)
    sys.stdin.read()


def report_of(rank: int, step: int) -> bytes:
    """A rank's vital signs, with its time spread over ten lines."""
    place = Place("train.py:100 in train", "torch/nn/modules/linear.py:134 in forward")
    signs = Signs(rank, f"node{rank // 8}", 1, time.time(), step=step, collectives=step, place=place)
    signs.memory = Memory(1 << 35, 1 << 38, 1 << 32)
    seconds = {f"train.py:{100 + line} in train": random.random() for line in range(10)}
    return msgspec.msgpack.encode(Report(signs, seconds, {"time/step": (1.0, 10)}))


def simulate(port: int, ranks: Sequence[int], steps: int, report_seconds: float) -> None:
    store = TCPStore("127.0.0.1", port, is_master=False)
    senders = {rank: Sender(store, Ranks(folder=os.environ["WRITERS_FOLDER"])) for rank in ranks}
    while not all([sender.find_writer(set()) for sender in senders.values()]):  # noqa: C419  Each has to look.
        time.sleep(0.05)
    print("ready", flush=True)
    began = float(sys.stdin.readline())
    sent = dict.fromkeys(ranks, 0)
    due = {rank: began + random.random() * report_seconds for rank in ranks}
    for number in range(1, sys.maxsize):
        round_began = time.time()
        for rank, sender in senders.items():
            reached = min(max(int((time.time() - began) * STEPS_A_SECOND), 0), steps)
            sums = of_update(KEYS, [float(rank)] * len(KEYS), 1, "mean")
            parts = [Part(0, "step", step, sums, step) for step in range(sent[rank], reached)]
            message = Message(rank, number, parts, Reached({"step": reached}))
            if time.time() >= due[rank]:
                message.mail, due[rank] = [report_of(rank, reached)], due[rank] + report_seconds
            if reached == steps:
                message.state, message.is_gone = "finished", True
            try:
                while sender.listen() or not sender.send(message):
                    pass
            except WriterClosed:
                return
            sent[rank] = reached
        if min(sent.values()) == steps:
            return
        time.sleep(max(SEND_SECONDS - (time.time() - round_began), 0))


class Arrivals(Subscriber):
    def __init__(self) -> None:
        self.events: list[tuple[float, Metrics]] = []

    def write(self, events: Sequence[Metrics]) -> None:
        self.events += [(time.time(), event) for event in events]


def _start(*arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure(world: int, seconds: float, folder: str, vitals: bool) -> list[str]:
    steps, arrivals = int(seconds * STEPS_A_SECOND), Arrivals()
    with _start("--host") as host:
        port = host.stdout.readline().strip()
        os.environ.update(RANK="0", WORLD_SIZE=str(world), TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WRITERS_FOLDER=folder)
        bus = Bus(folder, [arrivals], vitals=vitals)
        count = min(world // 64 + 1, 4)
        helpers = [
            _start("--simulate", port, 1 + index, world, steps, count, int(vitals)) for index in range(count)
        ]
        for helper in helpers:
            helper.stdout.readline()
        began = time.time() + 0.2
        for helper in helpers:
            print(began, file=helper.stdin, flush=True)
        processes = [psutil.Process(each) for each in (os.getpid(), host.pid, *(h.pid for h in helpers))]
        before = np.array([sum(process.cpu_times()[:2]) for process in processes])
        for step in range(steps):
            time.sleep(max(began + step / STEPS_A_SECOND - time.time(), 0))
            bus.emit(Metrics(dict.fromkeys(KEYS, 0.0), step, reduce="mean"))
        used = (np.array([sum(process.cpu_times()[:2]) for process in processes]) - before) / (
            time.time() - began
        )
        bus.close(120)
        for helper in helpers:
            helper.communicate()
    exact = dict.fromkeys(KEYS, (world - 1) / 2)
    if [(event.step, event.values) for _, event in arrivals.events] != [
        (step, exact) for step in range(steps)
    ]:
        return [f"{world:,}", "missed the deadline", *["-"] * 5]
    lags = np.array([at - began - event.step / STEPS_A_SECOND for at, event in arrivals.events])
    first, *_, last = np.array_split(lags, 3)
    figures = (np.median(first), np.median(last), lags.max())
    return [
        f"{world:,}",
        *(f"{lag:.2f}" for lag in figures),
        *(f"{share:.0%}" for share in (*used[:2], used[2:].sum())),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--no-vitals", action="store_true", help="To see what vital signs cost.")
    parser.add_argument("--host", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--simulate", type=int, nargs=6, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.host:
        host_store()
    elif arguments.simulate:
        port, first, world, steps, helpers, vitals = arguments.simulate
        simulate(port, range(first, world, helpers), steps, report_seconds(world) if vitals else math.inf)
    else:
        columns = [
            "ranks",
            "lag, first third",
            "last third",
            "worst",
            "writer's CPU",
            "store's",
            "simulated ranks'",
        ]
        rows = []
        for world in arguments.ranks:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(measure(world, arguments.seconds, folder, not arguments.no_vitals))
        print(Table("Seconds from a step to its average, and shares of one core", columns, rows).markdown())
