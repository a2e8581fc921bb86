"""Building, finding and closing a bus."""

import asyncio
import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import scripts
from support.waiting import wait_until

import busylog
from busylog import Bus, BusylogError, Metrics, Report, Subscriber, SubscriberError, Text
from busylog.subscribers import Console, Csv, TensorBoard, WandB
from busylog.testing import Recorder


def test_importing_loads_neither_torch_nor_an_sdk():
    source = "import sys, busylog, busylog.subscribers, busylog.testing, busylog.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert "busylog.bus" in loaded
    assert not {"torch", "wandb", "tensorboard", "numpy", "av", "PIL", "pandas"} & set(loaded)


def test_default_subscribers(run_dir):
    assert list(Bus(run_dir).close().subscribers) == ["TensorBoard", "Csv", "Console", "TextLog"]
    assert not (run_dir / "log.txt").exists()
    assert list(Bus(None).close().subscribers) == ["Console"]


def test_a_disabled_bus_does_nothing(run_dir):
    threads = threading.active_count()
    for bus in (Bus(run_dir, [TensorBoard(), WandB()], enabled=False), busylog.current()):
        with bus:
            bus.emit(Metrics({"loss": 1.0}))
            bus.set_step(1)
            bus.subscribe(Csv())
            with bus.timer("time") as timer:
                timer.rates["rate"] = 1
            bus.rewind(0)
            bus.load_state_dict(bus.state_dict())
            assert list(bus.timed([1], "wait")) == [1]
            assert (bus.enabled, bus.latest("loss"), bus.flush()) == (False, None, Report())
    assert not run_dir.exists()
    assert threading.active_count() <= threads


def test_no_folder_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Bus(None, [recorder := Recorder()]) as bus:
        bus.emit(Metrics({"loss": 1.0}))
    assert (recorder.scalars("loss"), list(tmp_path.iterdir())) == ([(0, 1.0)], [])


def test_current_is_the_innermost_open_bus():
    with Bus(None, []) as outer:
        with Bus(None, []) as inner:
            assert busylog.current() is inner
        assert busylog.current() is outer
    assert not busylog.current().enabled


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("boom"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(2), "failed"),
    ],
)
def test_an_exception_sets_the_status_and_is_unchanged(run_dir, error, status):
    with pytest.raises(type(error)) as caught, Bus(run_dir, [recorder := Recorder()]):
        raise error
    assert caught.value is error
    assert recorder.status == busylog.read(run_dir).status == status


def test_async_use(run_dir):
    async def main():
        async with Bus(run_dir, [recorder]) as bus:
            bus.emit(Metrics({"loss": 1.0}))
            assert (await bus.aflush()).subscribers["Recorder"].delivered == 1
            bus.emit(Metrics({"loss": 2.0}, 1))
        assert (await bus.aclose()).ok

    recorder = Recorder()
    asyncio.run(main())
    assert recorder.scalars("loss") == [(0, 1.0), (1, 2.0)]


def test_a_cancelled_task_still_closes_its_bus(run_dir):
    async def main():
        with anyio.CancelScope() as scope:
            async with Bus(run_dir, [recorder]) as bus:
                bus.emit(Metrics({"loss": 1.0}))
                scope.cancel()
                await anyio.sleep_forever()

    recorder = Recorder()
    anyio.run(main)
    assert (len(recorder.events), recorder.status) == (1, "interrupted")


def test_after_close_events_are_counted_and_warned_of_once(run_dir, warned):
    bus = Bus(run_dir, [])
    assert bus.close() == bus.close() == bus.flush()
    bus.emit(Metrics({"loss": 1.0}))
    bus.emit(Metrics({"loss": 1.0}))
    assert (bus.stats().shed, len(warned())) == (2, 1)
    with pytest.raises(BusylogError, match="closed"):
        bus.subscribe(Recorder())


def test_threads_that_close_at_once_all_wait_for_one_close(run_dir):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for step in range(30):
            bus, start = Bus(run_dir, [Recorder()]), threading.Barrier(4)
            bus.emit(Metrics({"loss": 1.0}, step))
            with ThreadPoolExecutor(4) as pool:
                jobs = [
                    pool.submit(lambda bus, start: (start.wait(), bus.close()), bus, start) for _ in range(4)
                ]
            assert [job.result()[1].subscribers["Recorder"].delivered for job in jobs] == [1] * 4
    finally:
        sys.setswitchinterval(interval)


def test_closing_leaves_no_thread_and_no_open_file(run_dir):
    source = """
        import psutil
        def usage(): return threading.active_count(), psutil.Process().num_fds()
        def cycle():
            with Bus(run_dir, [TensorBoard(), Csv(), InChild()]) as bus: log(bus, [0])
        Bus(None, []).close()
        wait_until(lambda: threading.active_count() == 2)  # One stays, to watch for signals.
        before = usage()
        cycle(); cycle()
        wait_until(lambda: usage() == before)
    """
    scripts.run(source, run_dir)


def test_a_late_subscriber_starts_at_the_present(run_dir):
    with Bus(run_dir, []) as bus:
        bus.emit(Metrics({"loss": 1.0}, 0))
        bus.subscribe(recorder := Recorder())
        bus.emit(Metrics({"loss": 2.0}, 1))
    assert recorder.scalars("loss") == [(1, 2.0)]


def test_events_arrive_without_a_flush(run_dir):
    with Bus(run_dir, [recorder := Recorder()]) as bus:
        bus.emit(Text("note", "hi"))
        wait_until(lambda: recorder.events)


def test_twins_are_numbered(run_dir):
    assert list(Bus(run_dir, [Recorder(), Recorder()]).close().subscribers) == ["Recorder", "Recorder-2"]


def with_attributes(**attributes):
    return type("Odd", (Recorder,), attributes)()


@pytest.mark.parametrize(
    ("subscribers", "cause"),
    [
        (lambda: [Console], r"Console\(\)"),
        (lambda: Console(), "must be a list"),
        (lambda: ["csv"], "must derive"),
        (lambda: [Subscriber()], "needs a method write"),
        (lambda: [with_attributes(accepts=(int,))], "accepts"),
        (lambda: [with_attributes(name="")], "name"),
        (lambda: [with_attributes(name="a"), with_attributes(name="a")], "two subscribers are named"),
        (lambda: [with_attributes(process=True)], "child process"),
        (lambda: [with_attributes(flush_interval=None)], "flush_interval"),
        (lambda: [Csv(), Csv()], "same place"),
    ],
)
def test_a_bad_subscriber_raises_at_the_call_and_leaves_no_run(run_dir, subscribers, cause):
    with pytest.raises(SubscriberError, match=cause):
        Bus(run_dir, subscribers())
    assert not run_dir.exists()


def test_bad_arguments(run_dir):
    with pytest.raises(SubscriberError, match="needs a folder"):
        Bus(None, [Csv()])
    with pytest.raises(ValueError, match="if_exists"):
        Bus(run_dir, if_exists="overwrite")
    with pytest.raises(ValueError, match="max_bytes"):
        Bus(run_dir, max_bytes=256)
    with Bus(None, []) as bus, pytest.raises(ValueError, match="timeout"):
        bus.flush(-1)


def test_a_copied_model_keeps_its_bus():
    with Bus(None, []) as bus:
        assert copy.deepcopy({"bus": bus})["bus"] is pickle.loads(pickle.dumps(bus)) is bus


@pytest.mark.parametrize(("steps", "warnings"), [([None] * 20, 1), ([0] * 5 + [1] + [0] * 20, 0)])
def test_a_loop_that_never_gives_a_step_is_told_how_to(run_dir, warned, steps, warnings):
    with Bus(run_dir, []) as bus:
        for step in steps:
            bus.emit(Metrics({"loss": 1.0}, step))
    assert ["bus.set_step(step)" in warning for warning in warned()] == [True] * warnings


def test_a_run_keeps_its_id_when_it_is_resumed(tmp_path):
    ids = []
    for name in ("a", "a", "~b"):
        Bus(tmp_path / name, []).close()
        ids.append(busylog.read(tmp_path / name).id)
    assert ids[0] == ids[1] != ids[2]


def test_a_folder_whose_name_begins_with_a_tilde_is_no_ones_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Bus("~draft", []).close()
    Bus.attach("~draft").close()
    assert busylog.read("~draft").run_dir == tmp_path / "~draft"


def test_a_system_with_no_fcntl_is_told_that_windows_is_not_supported():
    source = "import sys; sys.modules['fcntl'] = None; import busylog"
    assert (
        "Windows is not supported"
        in subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    )
