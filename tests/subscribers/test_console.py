import io
import os
import pty
import termios

import pyte
from support import scripts
from support.scripts import log
from support.waiting import wait_until

import busylog
from busylog import Bus, HParams, Log, Metrics, Text
from busylog.subscribers import Console


def printed(events, **options):
    with Bus(None, [Console(file=(file := io.StringIO()), **options)], strict=True) as bus:
        for event in events:
            bus.emit(event)
    return file.getvalue()


def test_lines_are_plain_when_piped():
    events = [
        HParams({"model": {"depth": 2}}),
        Metrics({"loss": 0.123456, "lr": 3e-5, "tokens": 1234567}, 1200),
        Metrics({"accuracy": 0.5}, 3, axis="epoch"),
    ]
    assert printed(events, every=0).splitlines() == [
        "hparams  model/depth 2",
        "step 1,200  loss 0.1235  lr 3.00e-05  tokens 1,234,567",
        "epoch 3  accuracy 0.5",
    ]


def test_lines_are_throttled_and_the_last_is_always_shown():
    file = io.StringIO()
    with Bus(None, [Console(every=1000, file=file)]) as bus:
        for step in range(5):
            log(bus, [step])
            wait_until(lambda: bus.stats().subscribers["Console"].delivered > step)  # noqa: B023
    assert file.getvalue().splitlines() == ["step 0  loss 0", "step 4  loss 2"]


def test_users_text_cannot_drive_the_terminal():
    text = printed(
        [Metrics({"\x1b[2Ja\r": 1}, axis="\x07"), Text("t\n", "\x1b]0;x\x07"), HParams({"k": "\x9b1m"})]
    )
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2Ja\r 1" in text


def test_lines_go_above_a_tqdm_bar_and_wrap_between_fields(run_dir):
    source = """
        from tqdm import tqdm
        for descriptor in (1, 2):
            os.dup2(os.open(sys.argv[2], os.O_WRONLY), descriptor)
        with Bus(run_dir, [Console()]) as bus:
            for step in tqdm(range(2), bar_format="bar {n}/{total}", mininterval=0):
                bus.emit(Metrics({"a_long_name": step, "another_long_name": 0.5, "b": 2}, step))
                bus.flush()
    """
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (6, 40))
    scripts.run(source, run_dir, os.ttyname(theirs), env={"COLUMNS": "40"})
    screen = pyte.Screen(40, 6)
    pyte.ByteStream(screen).feed(os.read(ours, 1 << 16))
    os.close(ours)
    os.close(theirs)
    assert [line.rstrip() for line in screen.display] == [
        "step 0  a_long_name 0",
        "        another_long_name 0.5  b 2",
        "step 1  a_long_name 1",
        "        another_long_name 0.5  b 2",
        "bar 2/2",
        "",
    ]


def test_metrics_wait_for_the_next_printing_but_lines_do_not(run_dir):
    console = Console(every=1000, file=(file := io.StringIO()))
    console.write_interval = 1000
    with Bus(run_dir, [console]) as bus:
        bus.emit(Metrics({"loss": 1.0}, 0))
        wait_until(lambda: bus.stats().subscribers["Console"].delivered == 1)
        for step in (1, 2):
            bus.emit(Metrics({"loss": 1.0}, step))
            wait_until(lambda step=step: len(busylog.read(run_dir).scalars("loss")) > step)
        assert bus.stats().subscribers["Console"].delivered == 1
        bus.emit(Log("a line"))
        wait_until(lambda: "a line" in file.getvalue())
        (tracker := bus.tracker()).update({"average": 1.0})
        tracker.emit()
        wait_until(lambda: "average" in file.getvalue())


def test_a_timed_printing_has_the_newest_values(run_dir):
    console = Console(every=1000, file=(file := io.StringIO()))
    console.write_interval = 1000
    with Bus(run_dir, [console]) as bus:
        loop, [worker, _] = bus._live.loop, bus._live.workers
        log(bus, [0])
        wait_until(lambda: worker.report().delivered == 1)
        log(bus, [1])
        wait_until(lambda: loop.journal._written == 2)
        loop.order(lambda: (setattr(worker, "_flush_due", 0), worker.wakeup.set())[1])  # Its time has come.
        wait_until(lambda: "step 1" in file.getvalue())
