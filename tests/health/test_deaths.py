"""Real processes die, and `why` names the first failure."""

import json
import os
import signal
import time

import pytest
from support import faults, jobs, scripts
from support.faults import line_of
from support.waiting import wait_until

import busylog
from busylog import Bus
from busylog.health.live import memory
from busylog.health.signs import Signs

AT_30 = "if rank == 1 and step == 30: "
OUT_OF_MEMORY = AT_30 + "raise torch.OutOfMemoryError('CUDA out of memory. password=hunter2hunter2')"
CGROUP = """
from busylog.health.live import memory
memory.MEMBERSHIP, memory.CGROUPS = Path("membership"), Path("cgroups")
"""


def cgroup(folder, version=2):
    """Imitates a job's cgroup, with a limit of 1 GiB above the process's own. Gives a call that fills it."""
    (folder / "membership").write_text("0::/job/task\n" if version == 2 else "4:cpu,memory:/job/task\n0::/\n")
    job = folder / "cgroups" / ("job" if version == 2 else "memory/job")
    (job / "task").mkdir(parents=True)
    limit, events = ("max", "events") if version == 2 else ("limit_in_bytes", "oom_control")
    (job / f"memory.{limit}").write_text(f"{2**30}\n")
    (job / "task" / f"memory.{limit}").write_text("max\n" if version == 2 else f"{2**63 - 4096}\n")

    def fill(share, kills=0):
        used, cached = int(share * 2**30), int((1 - share) * 2**30)
        stat = (
            f"anon {used}\nfile {cached}\n" if version == 2 else f"total_rss {used}\ntotal_cache {cached}\n"
        )
        for name, text in {"stat": stat, events: f"oom 9\noom_kill {kills}\n"}.items():
            (job / "new").write_text(text)
            (job / "new").replace(job / f"memory.{name}")

    fill(0.1)
    return fill


def test_one_ranks_error_is_the_cause_and_the_others_are_what_followed(run_dir):
    with faults.job(run_dir, OUT_OF_MEMORY) as job:
        found = job.ended()
    line = line_of(run_dir, "OutOfMemoryError")
    assert (found["kind"], found["rank"], found["step"], found["line"]) == ("error", 1, 29, line)
    assert f"rank 1 (on {found['host']}) raised OutOfMemoryError at {line}" in found["verdict"]
    assert "Traceback" in dict(found["evidence"])["traceback"]
    followed = [heading for heading, text in found["evidence"] if text.startswith("then lost touch")]
    assert "".join(followed).count("0") == "".join(followed).count("2") == 1
    assert not [path for path in run_dir.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    assert json.loads(scripts.command("why", run_dir, "--json").stdout) == found
    assert scripts.command("why", run_dir).stdout.startswith(found["verdict"])
    assert found["verdict"] in (shown := scripts.command("show", run_dir).stdout) and "by peer" not in shown
    assert "rank 1: OutOfMemoryError" in scripts.command("ls", run_dir).stdout


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (OUT_OF_MEMORY, "error", "raised OutOfMemoryError"),
        (AT_30 + "os.kill(os.getpid(), 9)", "killed", "probably"),
    ],
    ids=["error", "kill"],
)
@pytest.mark.slow
def test_under_torchrun_the_launchers_sigterm_is_no_preemption(run_dir, body, kind, words):
    jobs.torchrun(faults.source_of(body, before=""), run_dir, 3, code=1)
    found = busylog.read(run_dir).why()
    assert (found["kind"], found["rank"], words in found["verdict"]) == (kind, 1, True)


@pytest.mark.parametrize(
    ("rank", "call", "words"),
    [(1, "ctypes.string_at(0)", "a segmentation fault"), (0, "os.abort()", "an abort")],
    ids=["segfault", "the writer aborts"],
)
def test_a_native_fault_has_its_rank_and_line(run_dir, rank, call, words):
    with faults.job(run_dir, f"if rank == {rank} and step == 30: {call}") as job:
        found = job.ended()
    assert (found["kind"], found["rank"], found["step"]) == ("fault", rank, pytest.approx(29, abs=1))
    assert found["line"] == line_of(run_dir, call) and words in found["verdict"]


@pytest.mark.parametrize("share", [0.98, 0.1], ids=["at the limit", "to spare"])
def test_a_sigkill_is_put_down_to_memory_only_at_its_limit(run_dir, share):
    cgroup(run_dir.parent)(share)
    with faults.job(run_dir, AT_30 + "os.kill(os.getpid(), 9)", before=CGROUP) as job:
        found = job.ended()
    assert (found["kind"], found["rank"]) == ("memory" if share > 0.9 else "killed", 1)
    assert "probably" in found["verdict"]
    assert ("98% of its limit of 1.0 GiB" if share > 0.9 else "memory to spare") in found["verdict"]


def test_a_kill_that_the_other_ranks_saw_the_kernel_make_is_certain(run_dir):
    fill = cgroup(run_dir.parent)
    with faults.job(run_dir, "pass", before=CGROUP, steps="itertools.count()") as job:
        wait_until(lambda: busylog.read(run_dir).names)
        fill(0.2, kills=1)
        os.kill(job.pids[2], signal.SIGKILL)
        assert job.ended()["verdict"].startswith("The kernel killed rank 2 ")


@pytest.mark.parametrize("version", [1, 2])
def test_cached_files_are_not_used_memory(tmp_path, monkeypatch, version):
    fill = cgroup(tmp_path, version)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroups")
    fill(0.999, kills=3)
    gauge = memory.MemoryGauge(memory.psutil.Process())
    assert ((read := gauge.read()).limit, round(read.share, 3), read.killed_at) == (2**30, 0.999, 0)
    fill(0, kills=4)
    assert (read := gauge.read()).is_the_machines and read.killed_at


@pytest.mark.parametrize(("left", "kind"), [(60, "time limit"), (36000, "signal")])
def test_a_time_limit_is_told_from_a_preemption(run_dir, left, kind):
    limit = "os.environ['SLURM_JOB_END_TIME'] = str(int(time.time()) + LEFT)".replace("LEFT", str(left))
    with faults.job(run_dir, "pass", before=limit, steps="itertools.count()") as job:
        wait_until(lambda: busylog.read(run_dir).names)
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            for pid in job.pids:
                os.kill(pid, number)
        found = job.ended()
    assert (found["kind"], found["rank"]) == (kind, None)
    assert ("pre-empted" in found["verdict"]) == (kind == "signal")


def test_ranks_that_share_no_folder_still_have_their_errors_kept(run_dir):
    hidden = (
        "if rank: os.path.exists = lambda path, real=os.path.exists: '.job' not in str(path) and real(path)"
    )
    body = "assert not list(run_dir.glob('attempts/*.rank[12]'))\n" + AT_30 + "{}['key']"
    with faults.job(run_dir, body, before=hidden, shares_folder=False) as job:
        found = job.ended()
    assert (found["rank"], found["line"]) == (1, line_of(run_dir, "['key']")) and "KeyError" in found[
        "verdict"
    ]


def test_a_clean_job_has_no_culprit_and_leaves_no_file_for_each_rank(run_dir):
    with faults.job(run_dir, "pass", steps="range(20)") as job:
        found = job.ended()
    assert (found["kind"], found["rank"], job.errors) == ("finished", None, "")
    assert [each["status"] for each in found["ranks"]] == ["finished"] * 3
    assert list(run_dir.glob("attempts/*.rank*")) == []


def test_a_lone_fault_is_seen_from_the_first_step_and_a_forked_childs_is_not_the_runs(run_dir):
    source = """
        import ctypes
        bus = Bus(run_dir, [])
        if not (child := os.fork()): os.abort()
        os.waitpid(child, 0)
        ctypes.string_at(0)
    """
    scripts.run(source, run_dir, code=-signal.SIGSEGV)
    found = busylog.read(run_dir).why()
    assert (found["kind"], found["line"]) == ("fault", line_of(run_dir, "string_at", "<module>"))
    assert "the script had a segmentation fault" in found["verdict"]


@pytest.mark.parametrize("order", ["{theirs}; {bus}", "{bus}; {theirs}"], ids=["before", "after"])
def test_the_scripts_own_faulthandler_is_left_alone(run_dir, order):
    start = order.format(theirs="faulthandler.enable()", bus="bus = Bus(run_dir, [])")
    source = f"import faulthandler; {start}; bus.close(); os.abort()"
    assert "Fatal Python error: Aborted" in scripts.run(source, run_dir, code=-signal.SIGABRT).stderr


def test_an_allocators_figures_come_with_its_error(run_dir, monkeypatch):
    import torch

    figures = {
        "reserved_bytes.all.peak": 79 << 30,
        "allocated_bytes.all.peak": 60 << 30,
        "num_alloc_retries": 7,
    }
    with pytest.raises(torch.OutOfMemoryError), Bus(run_dir, []):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "memory_stats", lambda index: figures if index else {})
        raise torch.OutOfMemoryError("CUDA out of memory")
    allocator = dict(busylog.read(run_dir).why()["evidence"])["allocator"]
    assert allocator.startswith("cuda:1 had at most 60.0 GiB allocated and 79.0 GiB reserved")


@pytest.mark.parametrize("option", ["vitals", "provenance"])
def test_it_can_be_turned_off(run_dir, option):
    with pytest.raises(KeyError), Bus(run_dir, [], **{option: False}):
        raise KeyError("loss")
    found = busylog.read(run_dir).why()
    assert ("KeyError" in found["verdict"], found["ranks"]) == (option == "vitals", [])
    assert list(run_dir.glob("attempts/*.job")) == []


def test_an_evaluation_afterwards_and_a_copy_keep_the_trainings_verdict(run_dir, tmp_path):
    with pytest.raises(KeyError), Bus(run_dir, []) as bus:
        scripts.log(bus, range(10))
        live = busylog.fork(run_dir, tmp_path / "live") if bus.flush().ok else None
        raise KeyError("loss")
    with Bus(run_dir, []) as bus:
        bus.emit(busylog.Metrics({"score": 1.0}, 9))
    for folder in (run_dir, busylog.fork(run_dir, tmp_path / "fork")):
        assert "raised KeyError" in busylog.read(folder).why()["verdict"]
    assert busylog.read(live).why()["kind"] == "unknown"


@pytest.mark.parametrize(
    "junk", [b"", b"{", b"\xff\n[]\n", b'{"ranks": [{"rank": 0, "host": "\\u001b[2J"}], "world": 9}']
)
def test_damaged_signs_give_a_verdict_all_the_same(run_dir, junk):
    with pytest.raises(KeyError), Bus(run_dir, []):
        raise KeyError("loss")
    [path] = run_dir.glob("attempts/*.job")
    for suffix in (".job", ".pace", ".rank0"):
        path.with_suffix(suffix).write_bytes(junk)
    printed = scripts.command("why", run_dir).stdout
    assert "KeyError" in printed and "\x1b" not in printed


def test_a_kill_after_a_signal_that_the_script_handles_is_the_signals(run_dir):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        bus = Bus(run_dir, [])
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: busylog.read(run_dir).why()["ranks"][0]["signal"])
        os.kill(os.getpid(), 9)
    """
    began = time.time()
    scripts.run(source, run_dir, code=-9)
    found = busylog.read(run_dir).why()
    assert "stopped by SIGTERM" in found["verdict"] and sum(found["seconds"].values()) < time.time() - began


def test_an_error_after_a_signal_that_only_asked_for_a_checkpoint_is_the_cause(run_dir):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: None)
        bus = Bus(run_dir, [])
        os.kill(os.getpid(), signal.SIGUSR1)
        wait_until(lambda: busylog.read(run_dir).why()["ranks"][0]["signal"])
        raise ValueError("a bad batch")
    """
    scripts.run(source, run_dir, code=1)
    assert "raised ValueError" in busylog.read(run_dir).why()["verdict"]


def test_a_bus_that_sees_no_other_rank_doesnt_rule_out_their_failure(run_dir):
    source = "bus = Bus(run_dir, [], ranks='local'); os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)"
    scripts.run(source, run_dir, code=-signal.SIGTERM, env={"RANK": "0", "WORLD_SIZE": "2"})
    assert "or a rank that doesn't report here failed" in busylog.read(run_dir).why()["verdict"]


@pytest.mark.parametrize(
    "error",
    ["torch.distributed.DistNetworkError: EADDRINUSE", "ConnectionResetError: Connection reset by peer"],
)
def test_an_error_of_the_ranks_own_is_no_echo(error):
    assert not Signs(0, "host", error=error).echo


@pytest.mark.parametrize(
    ("call", "words"),
    [("open('no such file')", "no such file"), ("os.kill(os.getpid(), 9)", "worker of the script died")],
)
def test_trouble_in_a_loaders_worker(run_dir, call, words):
    source = f"""
        import torch
        class Data:
            def __len__(self): return 9
            def __getitem__(self, at): return {call}
        bus = Bus(run_dir, [])
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
    """
    scripts.run(source, run_dir, code=1)
    found = busylog.read(run_dir).why()
    assert words in found["verdict"]
    assert found["line"] == (line_of(run_dir, call, "__getitem__") if "open" in call else None)


@pytest.mark.parametrize("order", ["{theirs}; {bus}", "{bus}; {theirs}"], ids=["before", "after"])
def test_a_runtimes_own_handler_of_faults_stays(run_dir, order):
    theirs = "ctypes.CDLL(None).signal(signal.SIGSEGV, ctypes.CDLL(None).getpid)"
    start = order.format(theirs=theirs, bus="bus = Bus(run_dir, [])")
    fault = "os.kill(os.getpid(), signal.SIGSEGV)"
    ended = scripts.run(f"import ctypes; {start}; {fault}; bus.close(); {fault}; say('alive')", run_dir)
    assert (ended.stdout, busylog.read(run_dir).why()["ranks"][0]["fault"]) == ("alive\n", "")


def test_a_look_that_takes_long_dumps_no_stack(run_dir):
    source = """
        from busylog.health.live.sampler import Sampler
        dumped = []
        def look(*_):
            until = time.thread_time() + 0.1
            while time.thread_time() < until: pass
            dumped.append(b"Thread" in next(run_dir.glob("attempts/*.rank0")).read_bytes())
        Sampler.look = look
        with Bus(run_dir, []):
            wait_until(lambda: len(dumped) >= 2)
        assert not any(dumped)
    """
    scripts.run(source, run_dir)
