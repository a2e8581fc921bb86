"""A seeded fault run: three ranks log, checkpoint and resume, while things go wrong at random.

A fault kills one rank or all of them, often with their child processes; or ends a guest; or shifts a rank's
clock; or has the stand-in for W&B answer 429 or 500. Up to the last checkpoint, the journal, TensorBoard and
CSV must hold each point exactly once, and the stand-in must hold each at least once. The same goes for all
that two guests have flushed. They outlive the trainer's attempts.

In some folders the trainer is a script for the drop-in, with timers. There the stand-in must hold each of the
script's rows exactly once, at its own step.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import pytest

import busylog
from busylog import Bus, Metrics
from busylog.subscribers import Csv, Subscriber, TensorBoard, WandB

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.backends import csv_scalars
from support.wandb_server import Service, serving

WORLD, ATTEMPTS_A_FOLDER, STEPS_A_WINDOW = 3, 5, 4
AXES = {"plain": "step", "reduced": "step", "train/tracked": "epoch", "guest0": "visit", "guest1": "visit"}
_processes = multiprocessing.get_context("forkserver")  # So that torch is imported only once.
_processes.set_forkserver_preload(["torch.distributed", "busylog", "kills"])


def expected(steps: int) -> dict[str, list[tuple[int, float]]]:
    ends = range(STEPS_A_WINDOW - 1, steps, STEPS_A_WINDOW)
    return {
        "plain": [(step, step / 2) for step in range(steps)],
        "reduced": [(step, step + 1) for step in range(steps)],
        "train/tracked": [(step // STEPS_A_WINDOW, WORLD * step) for step in ends],
    }


def shift_clock(shifts: Any, rank: int) -> None:
    real = time.time
    for module in [time, *(each for name, each in sys.modules.items() if name.startswith("busylog"))]:
        if getattr(module, "time", None) is real:
            module.time = lambda: real() + shifts[rank]


def train(
    rank: int, run_dir: Path, environment: dict[str, str], shifts: Any, emitted: Any, seed: int
) -> None:
    """Logs until it is killed. `emitted` has the moment of each step's `emit` on the writer."""
    import torch.distributed as dist

    os.environ.update(environment)
    os.dup2(os.open(run_dir.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    shift_clock(shifts, rank)
    chance, checkpoint, step = random.Random(seed), run_dir.with_suffix(".json"), 0
    is_resumed = checkpoint.exists()
    dist.init_process_group("gloo", rank=rank, world_size=WORLD)
    Subscriber.flush_interval = 0.05  # So that kills often fall inside a flush.
    wandb = WandB(mode="online", settings={"x_file_stream_transmit_interval": 1})
    with Bus(run_dir, [TensorBoard(), Csv(), wandb]) as bus:
        if is_resumed:
            saved = json.loads(checkpoint.read_text())
            bus.load_state_dict(saved["bus"])
            step = saved["step"]
        elif rank == 0:
            save(bus, bus.state_dict(), 0, checkpoint)
        tracker = bus.tracker("train", reduce="sum")
        while True:
            dist.barrier()
            time.sleep(random.random() * 0.01)
            bus.emit(Metrics({"plain": step / 2}, step))
            bus.emit(Metrics({"reduced": step + rank}, step, reduce="mean"))
            if step % STEPS_A_WINDOW == STEPS_A_WINDOW - 1:
                tracker.update({"tracked": step})
                tracker.emit(step // STEPS_A_WINDOW, axis="epoch")
            if rank == 0:
                emitted[step] = time.monotonic()
            step += 1
            if chance.random() < 0.05:
                state = bus.state_dict() if rank == 0 or seed % 2 else {}
                if rank == 0:
                    save(bus, state, step, checkpoint)


def script(
    rank: int, run_dir: Path, environment: dict[str, str], shifts: Any, emitted: Any, seed: int
) -> None:
    """The same for the drop-in, alone. It goes back to its checkpoint in either of the two ways."""
    from busylog.integrations import wandb

    os.environ.update(environment, WANDB_RESUME="allow")
    os.dup2(os.open(run_dir.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    shift_clock(shifts, rank)
    chance, checkpoint = random.Random(seed), run_dir.with_suffix(".json")
    saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0}
    step, options = saved["step"], {"mode": "online", "settings": {"x_file_stream_transmit_interval": 1}}
    if step and seed % 2:
        options["resume_from"] = f"{run_dir.name}?_step={step - 1}"
    Subscriber.flush_interval = 0.05
    with wandb.init(
        dir=run_dir.parent, id=run_dir.name, subscribers=[TensorBoard(), Csv()], **options
    ) as run:
        if "bus" not in saved:
            save(run.bus, run.bus.state_dict(), 0, checkpoint)
        elif "resume_from" not in options:
            run.bus.load_state_dict(saved["bus"])
        while True:
            with run.bus.timer("time", step):
                time.sleep(random.random() * 0.01)
            run.log({"plain": step / 2}, step=step)
            emitted[step], step = time.monotonic(), step + 1
            if chance.random() < 0.05:
                save(run.bus, run.bus.state_dict(), step, checkpoint)


def save(bus: Bus, state: dict[str, Any], step: int, checkpoint: Path) -> None:
    if bus.flush(subscribers=False).ok:
        checkpoint.with_suffix(".part").write_text(json.dumps({"bus": state, "step": step}))
        checkpoint.with_suffix(".part").replace(checkpoint)


def visit(number: int, run_dir: Path, flushed: Any) -> None:
    """Goes on from what its last life left, until it is killed. `flushed` counts its safe points."""
    name = f"guest{number}"
    while not (run_dir / "journal.busylog").exists():
        time.sleep(0.02)
    with Bus.attach(run_dir, name=name) as bus:
        for step in itertools.count(len(busylog.read(run_dir).scalars(name))):
            time.sleep(random.random() * 0.02)
            bus.emit(Metrics({name: step / 2}, step, axis="visit"))
            if random.random() < 0.05 and bus.flush().ok:
                flushed[number] = step + 1


def in_tensorboard(run_dir: Path) -> dict[str, list[tuple[int, float]]]:
    """Every record in the files, so that no loader's purging can hide a double."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found: dict[str, list[tuple[int, float]]] = {}
    for path in sorted(run_dir.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


@dataclass
class Tally:
    faults: Counter[str] = field(default_factory=Counter)
    syncs: int = 0
    points: int = 0
    on_service: int = 0
    script_rows: int = 0
    oldest_loss_seconds: float = 0.0


class Job:
    """One run's folder, through its attempts."""

    trainer, world = staticmethod(train), WORLD

    def __init__(self, run_dir: Path, service: Service, chance: random.Random, tally: Tally) -> None:
        self.run_dir, self.service, self.chance, self.tally = run_dir, service, chance, tally
        self.shifts = _processes.RawArray("d", WORLD)
        self.flushed, self.guests = _processes.RawArray("q", 2), {}

    @property
    def safe(self) -> dict[str, list[tuple[int, float]]]:
        checkpoint = self.run_dir.with_suffix(".json")
        return expected(json.loads(checkpoint.read_text())["step"] if checkpoint.exists() else 0)

    def all_that_is_safe(self) -> dict[str, list[tuple[int, float]]]:
        counts = enumerate(self.flushed)
        return self.safe | {f"guest{n}": [(step, step / 2) for step in range(count)] for n, count in counts}

    def start_guests(self) -> None:
        for number in {0, 1} - self.guests.keys():
            self.guests[number] = _processes.Process(
                target=visit, args=(number, self.run_dir, self.flushed), daemon=True
            )
            self.guests[number].start()

    def end_guest(self, number: int) -> None:
        """SIGTERM lets it close, and tidy the run if it is the last one there."""
        guest = self.guests.pop(number)
        assert guest.is_alive()
        self.chance.choice([guest.kill, guest.terminate])()
        guest.join()

    def attempt(self, *, is_last: bool) -> None:
        chance, emitted = self.chance, _processes.RawArray("d", 100_000)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared = (self.run_dir, os.environ | address, self.shifts, emitted, chance.getrandbits(32))
        ranks = [_processes.Process(target=self.trainer, args=(rank, *shared)) for rank in range(self.world)]
        rows = len(self.service.rows)
        for process in ranks:
            process.start()
        self.start_guests()
        while is_last and len(self.service.rows) == rows and all(process.is_alive() for process in ranks):
            time.sleep(0.02)  # So that the last kill finds W&B at work, however slow this machine is.
        before = self.safe
        for _ in range(chance.randint(0, 3)):
            time.sleep(chance.random() * 1.2)
            self.disturb()
        time.sleep(chance.random() * 1.5)
        while is_last and self.safe == before and all(process.is_alive() for process in ranks):
            time.sleep(0.02)
        assert all(process.is_alive() for process in ranks), self.run_dir.with_suffix(".log").read_text()
        victims = ranks if chance.random() < 0.5 else [chance.choice(ranks)]
        self.tally.faults["kills of all ranks" if victims is ranks else "kills of one rank"] += 1
        with_children = victims is ranks and chance.random() < 0.7  # As when the machine goes.
        for process in [*victims, *(psutil.Process(ranks[0].pid).children(True) if with_children else ())]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        killed_at = time.monotonic()
        time.sleep(chance.random() * 0.5)
        for process in ranks:  # As torchrun does.
            process.terminate()
        for process in ranks:
            process.join()
        if (self.run_dir / "journal.busylog").exists():
            run, safe = busylog.read(self.run_dir), self.all_that_is_safe()
            self.compare("the journal", {name: run.scalars(name) for name in run.names}, safe)
            if ranks[0] in victims and (first_lost := emitted[len(run.scalars("plain"))]):
                self.tally.oldest_loss_seconds = max(self.tally.oldest_loss_seconds, killed_at - first_lost)
            # A job that is killed at once leaves no subscriber for a sync to finish.
            if is_last or (chance.random() < 0.2 and (self.run_dir / "cursors").exists()):
                self.sync()

    def disturb(self) -> None:
        if (draw := self.chance.random()) < 0.33:
            self.end_guest(self.chance.randrange(2))
            self.start_guests()
            self.tally.faults["ends of a guest"] += 1
        elif draw < 0.66:
            self.shifts[self.chance.randrange(self.world)] += self.chance.choice([-60, -5, 5, 60])
            self.tally.faults["clock shifts"] += 1
        else:
            status, until = self.chance.choice([429, 500]), time.monotonic() + self.chance.random() * 6
            self.service.fault = lambda path, request: time.monotonic() < until and status
            self.tally.faults["outages of W&B"] += 1

    def sync(self) -> None:
        self.service.fault = lambda path, request: None
        for number in [number for number in self.guests if self.chance.random() < 0.5]:
            self.end_guest(number)
        safe = self.all_that_is_safe()
        result = subprocess.run([sys.executable, "-m", "busylog", "sync", self.run_dir], capture_output=True)
        assert result.returncode == 0, result.stderr
        self.compare("TensorBoard", in_tensorboard(self.run_dir), safe)
        in_csv = {
            name: found for path in self.run_dir.glob("*.csv") for name, found in csv_scalars(path).items()
        }
        self.compare("the CSV", in_csv, safe)
        self.compare_service(safe)
        self.tally.syncs += 1

    def compare_service(self, safe: dict[str, list[Any]]) -> None:
        for name, points in safe.items():
            held = Counter((row[AXES[name]], row[name]) for row in self.service.rows if name in row)
            assert not set(points) - set(held), f"W&B lacks {name} at {sorted(set(points) - set(held))}"
            self.tally.points += len(points)
            self.tally.on_service += sum(held[point] for point in points)

    def compare(self, backend: str, found: dict[str, list[Any]], safe: dict[str, list[Any]]) -> None:
        for name, points in safe.items():
            held = [point for point in found.get(name, []) if point[0] < len(points)]
            assert held == points, f"{backend} has {name} wrong at {sorted(set(held) ^ set(points))}: {held}"


class ScriptJob(Job):
    trainer, world = staticmethod(script), 1

    @property
    def safe(self) -> dict[str, list[tuple[int, float]]]:
        return {"plain": super().safe["plain"]}

    def compare_service(self, safe: dict[str, list[Any]]) -> None:
        """Timers and guests only ride in the script's rows, and may be summed up there."""
        rows = self.service.rows
        self.compare("W&B", {"plain": [(row["_step"], row["plain"]) for row in rows]}, self.safe)
        assert not self.safe["plain"] or any("time" in row for row in rows), "W&B has no timer"
        self.tally.script_rows += len(self.safe["plain"])


KINDS = {"ranks": Job, "drop-in": ScriptJob}


def run(faults: int, seed: int, only: str | None = None) -> Tally:
    chance, tally = random.Random(seed), Tally()
    next_kinds = itertools.cycle([KINDS[only]] if only else KINDS.values())
    while tally.faults.total() < faults:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            pytest.MonkeyPatch.context() as patch,
        ):
            for name, value in {
                "WANDB_MODE": "online",
                "WANDB_ERROR_REPORTING": "false",
                "GLOO_SOCKET_IFNAME": "lo",
            }.items():
                patch.setenv(name, value)
            with serving(patch, allows_rewind=chance.random() < 0.7) as service:
                job, attempts = next(next_kinds)(Path(folder, "run"), service, chance, tally), 1
                while attempts < ATTEMPTS_A_FOLDER and tally.faults.total() < faults - 1:
                    job.attempt(is_last=False)
                    attempts += 1
                job.attempt(is_last=True)
                for number in list(job.guests):
                    job.end_guest(number)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=list(KINDS))
    tally = run(**vars(parser.parse_args()))
    print(
        f"{tally.faults.total()} faults: {', '.join(f'{n} {fault}' for fault, n in tally.faults.items())}.\n"
        f"After {tally.syncs} syncs, the ranks' and their guests' {tally.points:,} safe points "
        f"were each in the journal, TensorBoard and CSV once, "
        f"and in W&B {tally.on_service / max(tally.points, 1):.2f} times on average.\n"
        f"W&B had each of the drop-in's {tally.script_rows:,} safe rows once, at its own step.\n"
        f"The oldest plain point lost without a flush was {tally.oldest_loss_seconds:.2f} s old."
    )
