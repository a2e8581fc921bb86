"""Subscribers in a child process."""

import os
import signal

import pytest
from support import scripts
from support.scripts import is_gone, log
from support.subscribers import InChild, child_pid, child_steps
from support.waiting import wait_until

from busylog import Bus


def test_the_child_is_a_fresh_interpreter_outside_the_jobs_group(run_dir):
    with Bus(run_dir, [InChild()], strict=True) as bus:
        log(bus, range(10))
        bus.flush()
        assert os.getpgid(child_pid(run_dir)) != os.getpgid(0)
    assert child_steps(run_dir) == list(range(10))
    assert not {"torch", "pytest"} & set((run_dir / "modules").read_text().split())
    assert (run_dir / "status").read_text() == "finished"
    assert is_gone(child_pid(run_dir))


def test_a_class_from_the_script_is_refused(run_dir):
    source = """
        class Mine(InChild): pass
        Bus(run_dir, [Mine()])
    """
    assert "Mine is defined in __main__" in scripts.run(source, run_dir, code=1).stderr


@pytest.mark.usefixtures("patient")
def test_a_child_that_dies_is_restarted_from_its_cursor(run_dir, warned):
    subscriber = InChild()
    subscriber.flush_interval = 1000
    with Bus(run_dir, [subscriber], strict=True) as bus:
        log(bus, range(10))
        bus.flush()
        log(bus, range(10, 20))
        wait_until(lambda: bus.stats().subscribers["InChild"].delivered == 20)
        os.kill(first := child_pid(run_dir), signal.SIGKILL)
        wait_until(lambda: child_pid(run_dir) != first)
    assert child_steps(run_dir) == list(range(20))
    assert "exit code -9" in warned()[0]


@pytest.mark.usefixtures("patient")
def test_an_event_that_kills_the_child_is_set_aside(run_dir):
    with Bus(run_dir, [InChild(dies_at=5)]) as bus:
        log(bus, range(9))
        assert bus.flush().subscribers["InChild"].failed == 1
    assert child_steps(run_dir) == [0, 1, 2, 3, 4, 6, 7, 8]


def test_a_hung_child_does_not_outlive_close(run_dir):
    bus = Bus(run_dir, [InChild(hangs_at=0)])
    log(bus, [0])
    wait_until((run_dir / "hung").exists)
    assert "InChild did not finish" in bus.close(1).problems[-1]
    wait_until(lambda: is_gone(child_pid(run_dir)))


@pytest.mark.parametrize("hangs_at", [None, 3])
def test_a_child_ends_when_its_parent_is_killed(run_dir, hangs_at):
    source = f"""
        bus = Bus(run_dir, [InChild(hangs_at={hangs_at})])
        log(bus, range(5))
        wait_until(lambda: bus.stats().subscribers["InChild"].delivered == 5 or (run_dir / "hung").exists())
        if os.fork() == 0:  # A loader's worker, which must not keep the pipe open.
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with scripts.started(source, run_dir) as process:
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: is_gone(child_pid(run_dir)))
    if hangs_at is None:
        assert (child_steps(run_dir), (run_dir / "status").read_text()) == (list(range(5)), "crashed")
