"""Real processes hang, or are only quiet."""

import os
import signal
import textwrap
import time

import psutil
import pytest
from support import faults, scripts
from support.faults import IMPATIENT, line_of
from support.waiting import wait_until

import busylog
from busylog.health import hangs
from busylog.health.places import place_of
from busylog.health.signs import Job, Signs

WAYS = {
    "loader": "time.sleep(1000)",
    "lock": "(lock := threading.Lock()).acquire(); lock.acquire()",
    "GIL": "ctypes.PyDLL(None).sleep(1000)",
}


@pytest.mark.parametrize(("way", "rank"), [("loader", 1), ("lock", 0), ("GIL", 1)])
def test_the_rank_that_hangs_is_named_with_one_alert_and_still_after_all_are_killed(run_dir, way, rank):
    with faults.job(run_dir, f"if rank == {rank} and step == 30: {WAYS[way]}") as job:
        line = line_of(run_dir, WAYS[way])
        live = job.until(kind="hang", rank=rank, line=line)
        assert f"rank {rank} hung" in scripts.command("ls", run_dir).stdout
        [alert] = wait_until(job.alerts)
        quiet = job.why()["ranks"][2]["quiet_for"]
        job.until(lambda found: found["ranks"][2]["quiet_for"] > quiet + 1)
        found = job.killed()
    assert ("[rank 1] The job hangs" in scripts.command("show", run_dir).stdout) == (rank == 1)
    assert (alert.rank, len(job.alerts()), job.errors.count("stuck")) == (rank, 1, 1)
    assert "has been stuck" in live["verdict"] and "was stuck" in found["verdict"]
    assert (found["kind"], found["rank"], found["step"], found["line"]) == ("hang", rank, 29, line)
    assert found["host"] in found["verdict"]
    others = dict(found["evidence"])["ranks 0, 2" if rank else "ranks 1-2"]
    assert others.startswith(f"waiting at {line_of(run_dir, 'all_reduce', '<module>')}")


@pytest.mark.slow
def test_a_writer_that_keeps_the_gil_is_named_from_the_ranks_own_files(run_dir):
    with faults.job(run_dir, f"if rank == 0 and step == 30: {WAYS['GIL']}") as job:
        job.until(kind="hang", rank=0, line=line_of(run_dir, "PyDLL"))
        found = job.killed()
    assert (found["kind"], found["rank"], "keeps the GIL" in found["verdict"]) == ("hang", 0, True)


@pytest.mark.slow
def test_a_stopped_rank_is_named_and_the_job_can_go_on(run_dir):
    with faults.job(run_dir, "if rank == 1 and step == 30: os.kill(os.getpid(), signal.SIGSTOP)") as job:
        found = job.until(kind="hang", rank=1)
        assert (found["step"], "stopped answering" in found["verdict"]) == (29, True)
        assert wait_until(job.alerts)[0].rank == 1
        os.kill(job.pids[1], signal.SIGCONT)
        assert job.ended()["kind"] == "finished"


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.slow
def test_a_rank_that_skips_a_collective_is_named(run_dir, world):
    body = "if rank == 1 and step == 30: return None\nif step == 31: dist.barrier()"
    with faults.job(run_dir, body, world=world) as job:
        job.until(kind="hang", rank=1)
        found = job.killed()
    assert (found["rank"], "skipped a collective" in found["verdict"]) == (1, True)


@pytest.mark.slow
def test_a_collective_that_times_out_is_the_hangs_echo(run_dir):
    before = IMPATIENT + "import datetime"
    body = """
        if step == 29: dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=8))
        if rank == 1 and step == 30: time.sleep(1000)
    """
    with faults.job(run_dir, body, before=before) as job:
        wait_until(lambda: scripts.is_gone(job.pids[0]) and scripts.is_gone(job.pids[2]), 120)
        found = job.why()
    assert (found["kind"], found["rank"], found["line"]) == ("hang", 1, line_of(run_dir, "sleep(1000)"))


def test_a_lone_process_that_waits_for_a_loaders_worker(run_dir):
    source = """
        import torch
        class Data:
            def __len__(self): return 100
            def __getitem__(self, at): return time.sleep(1000) if at == 30 else at
        bus = Bus(run_dir)
        for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=1)):
            bus.emit(Metrics({"loss": 1.0}, step))
    """
    with scripts.started(IMPATIENT + textwrap.dedent(source), run_dir) as process:
        line = line_of(run_dir, "enumerate(", "<module>")
        said = next(each for each in process.stdout if "Alert" in each)
        found = busylog.read(run_dir).why()
    assert "The job hangs" in said and line in said
    assert (found["kind"], found["line"], found["step"]) == ("hang", line, 29)
    assert "has been stuck for" in found["verdict"] and "DataLoader" in found["verdict"]


PAUSES = """
def is_over(): return Path(f"over{step}").exists()
def score():
    while not is_over(): torch.randn(200, 200).sum()
def save_checkpoint():
    while not is_over(): time.sleep(0.5)
def in_a_child():
    subprocess.run([sys.executable, "-c", f"import os\\nwhile not os.path.exists('over{step}'): pass"])
def slow_backend(graph, inputs):
    while not is_over(): time.sleep(0.5)
    return graph
def build():
    torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
def debug():
    pdb.Pdb(stdin=open("commands"), stdout=open(os.devnull, "w"), nosigint=True).set_trace()
"""


@pytest.mark.parametrize("call", ["score", "save_checkpoint", "in_a_child", "build", "debug"])
@pytest.mark.slow
def test_a_job_that_is_only_busy_gets_no_alert(run_dir, call):
    os.mkfifo(commands := run_dir.parent / "commands")
    before = f"{IMPATIENT}\nimport pdb, subprocess\n{PAUSES}"
    with (
        os.fdopen(os.open(commands, os.O_RDWR), "w") as debugger,
        faults.job(run_dir, f"if rank == 0 and step == 30: {call}()", before=before) as job,
    ):
        found = job.until(lambda found: faults.quiet_for(found) > 7 and found["step"] == 29)
        (run_dir.parent / "over30").touch()
        print("continue", file=debugger, flush=True)
        assert job.ended()["kind"] == "finished"
    assert (found["kind"], found["rank"], "for rank 0" in found["verdict"]) == ("running", None, True)
    assert (job.alerts(), job.errors) == ([], "")


@pytest.mark.slow
def test_a_job_that_was_suspended_gets_no_alert(run_dir):
    with faults.job(run_dir, "if Path('over').exists(): sys.exit()", steps="itertools.count()") as job:
        wait_until(lambda: busylog.read(run_dir).names)
        for pid in job.pids:
            os.kill(pid, signal.SIGSTOP)
        assert job.until(kind="hang")["rank"] is None
        for pid in job.pids:
            os.kill(pid, signal.SIGCONT)
        steps = job.why()["step"] or 0
        job.until(lambda found: (found["step"] or 0) > steps + 100)
        job.killed()
    assert job.alerts() == []


def test_a_notebook_that_is_left_idle_is_no_hang(run_dir):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    try:
        client.execute_interactive(f"{IMPATIENT}\nimport busylog\nbus = busylog.Bus({str(run_dir)!r}, [])")
        found = faults.until(run_dir, lambda found: faults.quiet_for(found) > 3)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (found["kind"], found["verdict"].endswith("was idle.")) == ("running", True)


def test_with_nccl_ranks_wait_at_a_later_line_and_spin_there():
    def rank(number, collectives, line, is_busy):
        place = place_of((("/home/a/train.py", line, "main"),))
        return Signs(number, "h", step=7, collectives=collectives, place=place, quiet_for=30, is_busy=is_busy)

    ranks = [rank(number, 90, 50, True) for number in range(1024)]
    assert hangs.stall(Job(world=1024, patience=8, ranks=ranks)).kind == "running"
    ranks[700] = rank(700, 89, 40, False)
    found = hangs.stall(Job(world=1024, patience=8, ranks=ranks))
    assert ([each.rank for each in found.culprits], found.line, found.is_clear) == (
        [700],
        "train.py:40 in main",
        True,
    )


@pytest.mark.slow
def test_by_default_a_hang_is_on_disk_and_then_alerts_under_torchrun(run_dir):
    from support import jobs

    source = jobs.START + faults.source_of(f"if rank == 1 and step == 30: {WAYS['loader']}", before="")
    with scripts.started(source, run_dir, launcher=jobs.launcher(3), env=jobs.ENV) as process:
        found, run = faults.until(run_dir, kind="hang"), busylog.read(run_dir)
        assert found["rank"] == 1 and found["ranks"][1]["quiet_for"] < 20
        wait_until(
            lambda: time.sleep(0.5) or [each for each in run.events() if isinstance(each, busylog.Alert)], 300
        )
        assert 50 < run.why()["ranks"][1]["quiet_for"] < 120
        process.terminate()
        wait_until(lambda: not psutil.Process(process.pid).children(), 120)
    assert (run.why()["kind"], run.why()["rank"]) == ("hang", 1)


@pytest.mark.parametrize(("outer", "excuse"), [("train_and_evaluate", ""), ("evaluate", "in evaluate")])
def test_a_function_that_does_the_whole_job_is_no_excuse(outer, excuse):
    assert place_of((("a.py", 1, "load"), ("a.py", 2, outer))).excuse == excuse
