"""Progress, trackers' lines and captured logging, on the console and in log.txt."""

import io
import logging
import re
import signal

import pyte
import pytest
from support import scripts
from support.device import on_device
from support.jobs import torchrun

import busylog
from busylog import Bus, Log, Metrics, Progress
from busylog.subscribers import Console


def without_times(run_dir):
    return [re.sub(r"^[-\d]+ [\d:,]+ ", "", line) for line in (run_dir / "log.txt").read_text().splitlines()]


def test_a_pipe_and_the_log_get_the_same_plain_lines(run_dir, device):
    console = Console(every=10, file=(file := io.StringIO()), names={"note": "is"}, hide=["x*"])
    with Bus(run_dir, [console], strict=True) as bus:
        for step in range(1, 101):
            values = {"loss": on_device(1 / step), "lr": 0.001, "note": "ok\x1b", "xtra": 1}
            bus.emit(Progress("test", step, 100, epoch=2, suffix=" (EMA)", values=values, wall_time=step / 4))
    tail = r"lr 1.00e-03  is ok\x1b"
    expected = [
        f"test (EMA)  epoch 2  [  1/100]  1%  loss 1  {tail}",
        f"test (EMA)  epoch 2  [ 41/100]  41%  4.0 it/s  left 14.8 s  loss 0.02439  {tail}",
        f"test (EMA)  epoch 2  [ 81/100]  81%  4.0 it/s  left 4.75 s  loss 0.01235  {tail}",
        f"test (EMA)  epoch 2  [100/100]  100%  4.0 it/s  loss 0.01  {tail}",
        f"test (EMA)  epoch 2  done in 24.8 s  4.0 it/s  loss 0.01  {tail}",
    ]
    assert file.getvalue().splitlines() == without_times(run_dir) == expected


def test_phases_end_however_their_steps_are_counted():
    with Bus(None, [Console(file=(file := io.StringIO()))]) as bus:
        bus.emit(Progress("from zero", 0, 3))
        bus.emit(Progress("from one", 1, 2))
        bus.emit(Progress("inner", 1, done=True))
        bus.emit(Progress("from one", 2, 2))
        bus.emit(Progress("from zero", 2, 3))
        bus.emit(Progress("cut short", 5, 9, epoch=0))
        bus.emit(Progress("cut short", 1, 9, epoch=1))
    ends = re.findall(r"^(.*?)  (done|ended at step \d)", file.getvalue(), re.MULTILINE)
    assert ends == [
        ("inner", "done"),
        ("from one", "done"),
        ("from zero", "done"),
        ("cut short  epoch 0", "ended at step 5"),
        ("cut short  epoch 1", "ended at step 1"),
    ]


def test_a_terminal_gets_a_live_bar_under_all_that_is_printed(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def shown():
        screen = pyte.Screen(60, 4)
        pyte.Stream(screen).feed(file.getvalue().replace("\n", "\r\n"))
        return [line.rstrip() for line in screen.display if line.strip()]

    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("TERM", "xterm")
    with Bus(None, [Console(file=(file := Terminal()))]) as bus:
        for step in range(1, 6):
            print("mine", step, file=file)
            bus.emit(Progress("train", step, 10, values={"loss": 1, "cut": "x" * 50}, wall_time=step))
            bus.flush()
        assert shown() == ["mine 4", "mine 5", "train  ━━━━━·····  [ 5/10]  50%  1.0 it/s  left 5 s  loss 1"]
        bus.emit(Progress("train", 10, 10, wall_time=10))
    assert shown() == ["mine 4", "mine 5", "train  done in 9 s  1.0 it/s"]


def test_a_trackers_line(run_dir, monkeypatch):
    monkeypatch.setattr(busylog.tracker, "peak_memory", lambda: 3 << 29)
    with Bus(run_dir, [Console(file=(file := io.StringIO()))]) as bus:
        train = bus.tracker("train")
        train.update({"loss": 0.5})
        train.emit(3, axis="epoch", note="best so far", memory=True)
    [line] = without_times(run_dir)
    assert re.fullmatch(
        r"train  epoch 3  loss 0.5  time/iter \S+ m?s  duration \S+ m?s  memory 1.5 GiB  best so far", line
    )
    assert file.getvalue() == line + "\n"


def test_captured_lines_appear_once_as_typed_and_handlers_come_back(run_dir):
    source = r"""
        import logging
        logging.basicConfig(format="theirs %(message)s")
        before = logging.root.handlers[:], logging.root.level
        with Bus(run_dir, []) as bus:
            bus.capture_logging()
            bus.capture_logging()
            logging.debug("too quiet")
            logging.getLogger("a.b").info("%s [bold]100%% {x} \x1b[2J", "é")
            try: 1 / 0
            except ZeroDivisionError: logging.exception("failed")
        assert (logging.root.handlers, logging.root.level) == before
        logging.warning("after")
    """
    result = scripts.run(source, run_dir)
    assert (result.stdout, result.stderr) == ((run_dir / "log.txt").read_text(), "theirs after\n")
    first, second, *traceback = without_times(run_dir)
    assert re.fullmatch(r"INFO script.py:\d+ é \[bold\]100% \{x\} \\x1b\[2J", first)
    assert (second[:5], traceback[0], traceback[-1]) == (
        "ERROR",
        "Traceback (most recent call last):",
        "ZeroDivisionError: division by zero",
    )


def test_levels_and_format(run_dir):
    logger = logging.getLogger("tests.lines")
    with Bus(run_dir, [Console(file=io.StringIO())]) as bus:
        with pytest.raises(ValueError, match="nonsense"):
            bus.capture_logging(logger, format="%(nonsense)s")
        bus.capture_logging(logger, level="debug", format="%(name)s %(funcName)s %(rank)d: %(message)s")
        logger.debug("hi")
    assert (run_dir / "log.txt").read_text() == "tests.lines test_levels_and_format 0: hi\n"
    assert (logger.handlers, logger.propagate, logger.level) == ([], True, 0)


def test_other_ranks_show_errors_and_journal_warnings(run_dir):
    source = """
        import logging
        rank, world = join()
        with Bus(run_dir) as bus:
            bus.capture_logging(format="%(levelname)s %(message)s")
            dist.barrier()
            for level in (20, 30, 40):
                logging.log(level, "from %d", rank)
    """
    shown = [
        line for line in torchrun(source, run_dir).stdout.splitlines() if " from " in line
    ]  # Not gloo's.
    expected = ["ERROR from 0", "INFO from 0", "WARNING from 0", "[rank 1] ERROR from 1"]
    assert sorted(shown) == sorted(without_times(run_dir)) == expected
    assert [event.level for event in busylog.read(run_dir).events() if event.rank == 1] == [30, 40]


def test_the_log_has_each_line_once_across_a_kill_and_a_rewind(run_dir):
    source = """
        Subscriber.flush_interval = 1000
        bus = Bus(run_dir)
        bus.emit(Log("one"))
        bus.flush()
        bus.emit(Log("two"))
        wait_until(lambda: "two" in (run_dir / "log.txt").read_text())
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_dir.mkdir()
    (run_dir / "log.txt").write_text("already here\n")
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    with Bus(run_dir) as bus:
        state = bus.state_dict()
        bus.emit(Log("three"))
        bus.emit(Metrics({"loss": 1}))
        bus.load_state_dict(state)
    assert without_times(run_dir) == ["already here", "INFO one", "INFO two", "INFO three"]
    assert [event.message for event in busylog.read(run_dir).events()] == ["one", "two", "three"]


def test_other_handlers_above_still_get_lines_and_those_below_do_not_print_twice(run_dir):
    source = """
        import logging
        logging.basicConfig(handlers=[logging.FileHandler("theirs.log"), logging.StreamHandler()])
        logging.getLogger("app.part").addHandler(below := logging.StreamHandler())
        with Bus(run_dir) as bus:
            bus.capture_logging("app", format="%(message)s")
            logging.getLogger("app.part").warning("once")
        assert logging.getLogger("app.part").handlers == [below]
    """
    result = scripts.run(source, run_dir)
    assert (result.stdout, result.stderr, (run_dir.parent / "theirs.log").read_text()) == (
        "once\n",
        "",
        "WARNING:app.part:once\n",
    )
