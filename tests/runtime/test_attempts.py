"""Each attempt records what it ran, and how it ended."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support import scripts
from support.waiting import wait_until

import busylog
from busylog import Bus, HParams


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def outside_any_repository():
    pass


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys.modules["__main__"], "__file__", str(tmp_path / "code" / "train.py"), raising=False
    )
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text("token = 1\n")
    git(folder, "init"), git(folder, "add", "."), git(folder, "commit", "-m", "first")
    return folder


def recorded(run_dir, field):
    with Bus(run_dir, []) as bus:
        bus.flush()
        wait_until(lambda: getattr(last := busylog.read(run_dir).attempts[-1], field) and last.host)
    return busylog.read(run_dir).attempts[-1]


def program(tmp_path, monkeypatch, name, source):
    (path := tmp_path / "bin" / name).parent.mkdir()
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")


def test_the_commit_and_a_diff_that_brings_the_code_back(run_dir, repository):
    (repository / "train.py").write_text("token = 2\n")
    git(repository, "config", "diff.noprefix", "true")
    attempt = recorded(run_dir, "changes")
    assert (attempt.commit, attempt.changes) == (git(repository, "rev-parse", "HEAD"), "saved")
    git(repository, "checkout", "."), git(repository, "apply", attempt.diff)
    assert (repository / "train.py").read_text() == "token = 2\n"


def test_each_attempt_has_its_own_diff_and_leaves_the_script_no_child(run_dir, repository):
    assert recorded(run_dir, "changes").changes == "none"
    (repository / "train.py").write_text("changed\n")
    children = psutil.Process().children()
    with Bus(run_dir, []):
        wait_until(lambda: set(psutil.Process().children()) <= set(children))
    assert "+changed" in recorded(run_dir, "changes").diff.read_text()


def test_an_error_that_quotes_a_secret_keeps_none(run_dir, monkeypatch):
    secrets = [f"{each}-0123456789abc" for each in ("command", "variable", "hparam")]
    monkeypatch.setattr(sys, "orig_argv", ["python", f"--api-key={secrets[0]}"])
    monkeypatch.setenv("SOME_API_KEY", secrets[1])
    with pytest.raises(PermissionError), Bus(run_dir, []) as bus:
        bus.emit(HParams({"password": secrets[2]}))
        raise PermissionError(" ".join(secrets) + " and on" * 10**6)
    (attempt,) = busylog.read(run_dir).attempts
    assert (
        attempt.error.startswith("PermissionError: *** *** *** and on")
        and "test_attempts" in attempt.traceback
    )
    assert b"0123456789abc" not in (run_dir / "journal.busylog").read_bytes()


def test_a_diff_past_the_limit_is_said_to_be(run_dir, repository):
    (repository / "train.py").write_text("a line\n" * 200_000)
    attempt = recorded(run_dir, "changes")
    assert (attempt.changes, attempt.diff) == ("too large", None)


def test_a_git_that_hangs_holds_nothing_up_and_is_ended(run_dir, repository, tmp_path, monkeypatch):
    program(tmp_path, monkeypatch, "git", f"echo $$ > {tmp_path}/pid; exec sleep 1000")
    with Bus(run_dir, []) as bus:
        bus.flush()
        wait_until(lambda: [each.host for each in busylog.read(run_dir).attempts if each.host])
        pid = int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    wait_until(lambda: scripts.is_gone(pid))
    (attempt,) = busylog.read(run_dir).attempts
    assert (attempt.status, attempt.commit, attempt.host) == ("finished", None, socket.gethostname())


def test_the_machine_the_job_and_the_command_without_its_secrets(run_dir, repository, tmp_path, monkeypatch):
    program(tmp_path, monkeypatch, "nvidia-smi", "echo Stand-in")
    monkeypatch.setattr(
        sys, "orig_argv", ["python", "a\udcff.py", "--api-key", "k3y", "hf_token=t0k", "--lr", "1"]
    )
    monkeypatch.setenv("SLURM_JOB_ID", "77"), monkeypatch.setenv("PRIVATE", "nobody's business")
    began, attempt = time.time(), recorded(run_dir, "gpus")
    assert attempt.command == ["python", "a\\udcff.py", "--api-key", "***", "hf_token=***", "--lr", "1"]
    assert (attempt.job, attempt.gpus, attempt.folder) == ("77", ["Stand-in"], os.getcwd())
    assert (attempt.packages["pytest"], attempt.torch) == (
        pytest.__version__,
        sys.modules["torch"].__version__,
    )
    assert began <= attempt.start <= attempt.end
    assert not any(b"business" in path.read_bytes() for path in run_dir.rglob("*") if path.is_file())


def test_each_ending_has_its_cause(run_dir):
    opening = "bus = Bus(run_dir, []); bus.flush()\n"
    scripts.run(opening + "raise ValueError('bad password=hunter2')", run_dir, code=1)
    scripts.run(
        opening + "os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)", run_dir, code=-signal.SIGTERM
    )
    scripts.run(opening + "os.kill(os.getpid(), signal.SIGKILL)", run_dir, code=-signal.SIGKILL)
    with Bus(run_dir, []) as bus:
        try:
            raise KeyError("caught")
        except KeyError:
            bus.set_status("failed")
    with Bus(run_dir, []) as bus:
        bus.flush()
        attempts = busylog.read(run_dir).attempts
    assert [(each.status, each.error, each.end is None) for each in attempts] == [
        ("failed", "ValueError: bad password=***", False),
        ("interrupted", "SIGTERM", False),
        ("crashed", None, True),
        ("failed", "KeyError: 'caught'", False),
        ("running", None, True),
    ]
    assert "script.py" in attempts[0].traceback and "hunter2" not in attempts[0].traceback


def test_a_run_knows_whose_checkpoint_it_started_from(run_dir, tmp_path):
    with Bus(run_dir, []) as bus:
        scripts.log(bus, [40])
        saved = bus.state_dict()
    for folder in (tmp_path / "tuned", run_dir):
        with Bus(folder, []) as bus:
            bus.load_state_dict(saved)
    (tuned,), first = busylog.read(tmp_path / "tuned").attempts, busylog.read(run_dir)
    assert (tuned.parent_id, tuned.parent_dir, tuned.parent_step) == (first.id, str(run_dir), 40)
    assert [each.parent_id for each in first.attempts] == [None, None]


def test_one_option_turns_it_off(run_dir):
    with pytest.raises(KeyError), Bus(run_dir, [], provenance=False):
        raise KeyError
    (attempt,) = busylog.read(run_dir).attempts
    assert (attempt.status, attempt.error, attempt.command) == ("failed", None, [])
    assert [path.name for path in run_dir.iterdir()] == ["journal.busylog"]
