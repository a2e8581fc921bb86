"""Kills a logging process at random moments, recovers the run, and checks every point.

After each SIGKILL the run is either resumed from its last checkpoint or finished with `busylog sync`. The
journal, TensorBoard and CSV must then each hold steps 0 to n once, with n at or past the last flush.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import busylog
from busylog import Bus, Metrics
from busylog.subscribers import Csv, Subscriber, TensorBoard

KILLS_A_FOLDER = 5


def job(run_dir: Path, seed: int) -> None:
    """Logs for ever, and says on standard output how far it has emitted and flushed."""
    chance = random.Random(seed)
    checkpoint = run_dir.with_suffix(".json")
    Subscriber.flush_interval = 0.05  # So that kills often fall inside a flush.
    subscribers = [TensorBoard(), Csv()]
    print("starting", flush=True)
    bus = Bus(run_dir, subscribers)
    step = 0
    if checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        bus.load_state_dict(saved["bus"])
        step = saved["step"]
    else:
        bus.rewind(0)
    flushes = chance.random() < 0.7
    while True:
        for _ in range(chance.randint(1, 30)):
            bus.emit(Metrics({"loss": step / 2, f"extra{step // 300 % 7}": 1.0}, step))
            step += 1
        print("emitted", step, time.time(), flush=True)
        if flushes and chance.random() < 0.1 and bus.flush().ok:
            print("flushed", step, flush=True)
            if chance.random() < 0.3:
                scratch = checkpoint.with_suffix(".part")
                scratch.write_text(json.dumps({"bus": bus.state_dict(), "step": step}))
                scratch.replace(checkpoint)
        time.sleep(chance.random() * 0.004)


def in_tensorboard(run_dir: Path) -> list[tuple[int, float]]:
    """Every record in the files, so that no loader's purging can hide a double."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    paths = sorted(run_dir.glob("*tfevents*"))
    events = (event for path in paths for event in LegacyEventFileLoader(str(path)).Load())
    return [(e.step, value.simple_value) for e in events for value in e.summary.value if value.tag == "loss"]


def in_csv(run_dir: Path) -> list[tuple[int, float]]:
    if not (run_dir / "metrics.csv").exists():
        return []
    with (run_dir / "metrics.csv").open(newline="") as file:
        return [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]


@dataclass
class Tally:
    kills: int = 0
    syncs: int = 0
    points: int = 0
    oldest_loss_seconds: float = 0.0


def kill_once(run_dir: Path, chance: random.Random, tally: Tally, *, sync: bool) -> None:
    checkpoint = run_dir.with_suffix(".json")
    command = [sys.executable, __file__, "--job", str(run_dir), "--seed", str(chance.getrandbits(32))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        assert process.stdout.readline() == "starting\n"
        time.sleep(chance.random() ** 2 * 0.9)  # Often while it recovers from the last kill.
        process.kill()
        killed_at = time.time()
        said = [line.split() for line in process.stdout if line.endswith("\n")]
    tally.kills += 1
    if not (run_dir / "journal.busylog").exists():
        return
    flushed = [int(words[1]) for words in said if words[0] == "flushed"]
    safe = max([json.loads(checkpoint.read_text())["step"] if checkpoint.exists() else 0, *flushed])
    journal = busylog.read(run_dir).scalars("loss")
    assert journal == [(step, step / 2) for step in range(len(journal))], "the journal has a gap or a double"
    assert len(journal) >= safe, f"{safe} points were flushed, and {len(journal)} are left"
    lost = [float(words[2]) for words in said if words[0] == "emitted" and int(words[1]) > len(journal)]
    tally.oldest_loss_seconds = max(tally.oldest_loss_seconds, killed_at - min([killed_at, *lost]))
    if sync:
        subprocess.run(
            [sys.executable, "-m", "busylog", "sync", run_dir], check=True, stdout=subprocess.DEVNULL
        )
        assert in_tensorboard(run_dir) == journal, "TensorBoard differs from the journal"
        assert in_csv(run_dir) == journal, "the CSV differs from the journal"
        tally.syncs += 1
        tally.points += len(journal)


def run(kills: int, seed: int) -> Tally:
    chance, tally = random.Random(seed), Tally()
    while left := min(kills - tally.kills, KILLS_A_FOLDER):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(1, left + 1):
                kill_once(Path(folder, "run"), chance, tally, sync=number == left or chance.random() < 0.4)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        job(arguments.job, arguments.seed)
    tally = run(arguments.kills, arguments.seed)
    print(
        f"{tally.kills} kills, {tally.syncs} followed by sync; {tally.points:,} points compared.\n"
        "No flushed point was lost and none doubled. The oldest point lost without a flush was "
        f"{tally.oldest_loss_seconds:.2f} s old."
    )
