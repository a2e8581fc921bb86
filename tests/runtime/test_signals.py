"""A signal that would kill the job drains it first, and no signal changes a value."""

import signal

import pytest
from support import scripts
from support.backends import csv_scalars
from support.scripts import points

import busylog


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_a_fatal_signal_drains_and_then_kills(run_dir, name):
    source = f"""
        signal.signal(signal.{name}, signal.SIG_DFL)
        log(Bus(run_dir), range(300))
        assert signal.getsignal(signal.{name}) == signal.SIG_DFL  # Or Lightning would not requeue.
        os.kill(os.getpid(), signal.{name})
        time.sleep(1000)
    """
    scripts.run(source, run_dir, code=-getattr(signal, name))
    run = busylog.read(run_dir)
    assert (run.status, run.attempts[0].error) == ("interrupted", name)
    assert run.scalars("loss") == csv_scalars(run_dir / "metrics.csv")["loss"] == points(range(300))


def test_a_terminal_that_hangs_up(run_dir):
    source = """
        import pty
        child, terminal = pty.fork()
        if not child:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            log(bus := Bus(run_dir), range(300))
            bus.emit(Log("a line"))
            say("logged")
            time.sleep(1000)
        heard = b""
        while b"logged" not in heard: heard += os.read(terminal, 1000)
        os.close(terminal)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGHUP
    """
    scripts.run(source, run_dir)
    assert csv_scalars(run_dir / "metrics.csv")["loss"] == points(range(300))
    assert "a line" in (run_dir / "log.txt").read_text()


@pytest.mark.parametrize(
    "set_up",
    [
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)",
        "import faulthandler; faulthandler.register(signal.SIGHUP)",
    ],
    ids=["nohup", "faulthandler"],
)
def test_a_signal_that_is_ignored_or_handled_natively_is_left_alone(run_dir, set_up):
    source = f"""
        {set_up}
        with Bus(run_dir, []) as bus:
            os.kill(os.getpid(), signal.SIGHUP)
            log(bus, [0])
        os.kill(os.getpid(), signal.SIGHUP)
    """
    scripts.run(source, run_dir)
    assert busylog.read(run_dir).status == "finished"


def test_a_handler_that_ends_by_the_default_action_still_drains(run_dir):
    source = """
        def handle(number, frame):
            log(bus, [1])
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        signal.signal(signal.SIGTERM, handle)
        log(bus := Bus(run_dir, []), [0])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1000)
    """
    scripts.run(source, run_dir, code=-signal.SIGTERM)
    assert busylog.read(run_dir).scalars("loss") == points([0, 1])


MICRO_BATCHES = """
    bus = Bus(run_dir, [Csv(), recorder := Recorder()])
    for step in range(2):
        for loss in (1.0, 3.0):
            bus.emit(Metrics({"loss": loss}, step, reduce="mean"))
            if (step, loss) == (1, 1.0):
                os.kill(os.getpid(), signal.SIGTERM)
                wait_until(lambda: busylog.runtime.endings.requests_to_stop and recorder.events)
                wait_until(lambda: not bus._live.loop._barriers)
"""


def test_a_handled_signal_between_micro_batches_leaves_the_step_whole(run_dir):
    scripts.run("    signal.signal(signal.SIGTERM, lambda *_: None)" + MICRO_BATCHES, run_dir)
    assert busylog.read(run_dir).scalars("loss") == [(0, 2), (1, 2)]


def test_a_step_that_a_signal_cuts_short_does_not_pass_for_a_whole_one(run_dir):
    scripts.run(MICRO_BATCHES, run_dir, code=-signal.SIGTERM)
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": [(0, 2)], "loss/partial": [(1, 1)]}


def test_a_native_handler_that_came_after_the_bus_outlasts_it(run_dir):
    source = """
        import faulthandler
        bus = Bus(run_dir, [])
        faulthandler.register(signal.SIGUSR1)
        bus.close()
        os.kill(os.getpid(), signal.SIGUSR1)
        say("alive")
        faulthandler.unregister(signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(100)
    """
    assert scripts.run(source, run_dir, code=-signal.SIGUSR1).stdout == "alive\n"
