"""A job of gloo ranks in which something goes wrong. They are forks, so torch is imported only once."""

import json
import os
import signal
import textwrap
import time
from contextlib import contextmanager

import psutil

import busylog
from support import jobs, scripts
from support.waiting import wait_until

IMPATIENT = """
from busylog.health.live import keeper, sampler
keeper.QUIET_SECONDS, keeper.ALERT_SECONDS, keeper.STORE_SECONDS, sampler._WORK_SECONDS = 2, 3, 0.2, 0.5
"""
_FORKS = """
pids = []
for rank in range(WORLD):
    if not (pid := os.fork()):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD))
        break
    pids.append(pid)
else:
    Path("pids.part").write_text(json.dumps(pids))
    Path("pids.part").rename("pids.json")
    for pid in pids:
        os.waitpid(pid, 0)
    sys.exit()
"""
_LOOP = """
import ctypes, gc, itertools
rank, world = join()
{before}
def load(step):
{body}
    return torch.ones(4)
bus = Bus(run_dir, {options})
wait_until(lambda: len(busylog.read(run_dir).why()["ranks"]) == world) if rank == 0 else None
if {shares_folder}: wait_until(lambda: list(run_dir.glob(f"attempts/*.rank{{rank}}")))
dist.barrier()
for step in {steps}:
    batch = load(step)
    if batch is not None: dist.all_reduce(batch)
    time.sleep(0.005)
    bus.emit(Metrics({{"loss": 1.0}}, step))
dist.barrier()
"""


def source_of(body, *, before=IMPATIENT, options="[]", steps="range(60)", shares_folder=True):
    """`body` is that of the loader, which has `rank` and `step`."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return _LOOP.format(
        before=textwrap.dedent(before), body=body, options=options, steps=steps, shares_folder=shares_folder
    )


def line_of(run_dir, text, function="load"):
    lines = (run_dir.parent / "script.py").read_text().splitlines()
    return f"script.py:{next(at for at, line in enumerate(lines, 1) if text in line)} in {function}"


def until(run_dir, is_it=bool, **wanted):
    """Waits for such a verdict."""

    def look():
        time.sleep(0.1)  # The job needs the cores.
        found = (run_dir / "journal.busylog").exists() and busylog.read(run_dir).why()
        return found and found.items() >= wanted.items() and is_it(found) and found

    return wait_until(look, 120)


def quiet_for(found):
    return min((each["quiet_for"] for each in found["ranks"]), default=0)


class Job:
    def __init__(self, run_dir, process):
        self.run_dir, self.process = run_dir, process
        wait_until((run_dir.parent / "pids.json").exists, 120)
        self.pids = json.loads((run_dir.parent / "pids.json").read_text())
        wait_until((run_dir / "journal.busylog").exists, 120)

    def why(self):
        return busylog.read(self.run_dir).why()

    def until(self, is_it=bool, **wanted):
        return until(self.run_dir, is_it, **wanted)

    def alerts(self):
        return [event for event in busylog.read(self.run_dir).events() if isinstance(event, busylog.Alert)]

    def ended(self):
        self.errors = scripts.finished(self.process).stderr
        return self.why()

    def killed(self):
        """All are stopped first, so that none sees another die."""
        for pid in self.pids:
            os.kill(pid, signal.SIGSTOP)
        for pid in self.pids:
            wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
        return self.ended()


@contextmanager
def job(run_dir, body, *, world=3, env=None, **settings):
    source = jobs.START + _FORKS.replace("WORLD)", f"{world})") + source_of(body, **settings)
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    with scripts.started(source, run_dir, env=jobs.ENV | address | (env or {})) as process:
        yield Job(run_dir, process)
