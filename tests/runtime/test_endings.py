"""Exits, signals and forks, in real processes."""

import os
import signal

import pytest
from support import scripts
from support.backends import board_scalars, csv_scalars, wandb_run
from support.scripts import finished, hear, is_gone, points
from support.subscribers import child_pid, child_steps
from support.waiting import wait_until

import busylog

TEN = points(range(10))


def assert_whole(run_dir, status, expected=TEN):
    run = busylog.read(run_dir)
    assert (run.status, run.scalars("loss")) == (status, expected)
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == {"loss": expected}


@pytest.mark.parametrize(
    ("ending", "code", "status", "wandb_code"),
    [
        ("", 0, "finished", 0),
        ("1 / 0", 1, "failed", 1),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(100)", -signal.SIGINT, "interrupted", 255),
        ("os.killpg(0, signal.SIGTERM); time.sleep(100)", -signal.SIGTERM, "interrupted", 255),
    ],
)
def test_a_script_that_never_closes_loses_nothing_and_keeps_its_exit_code(
    run_dir, ending, code, status, wandb_code
):
    source = f"log(Bus(run_dir, [TensorBoard(), Csv(), WandB(), Console()]), range(10))\n{ending}"
    assert "step 9  loss 4.5" in scripts.run(source, run_dir, code=code).stdout
    assert_whole(run_dir, status)
    assert (wandb_run(run_dir).scalars("loss"), wandb_run(run_dir).exit_code) == (TEN, wandb_code)


def test_sys_exit_keeps_its_code(run_dir):
    scripts.run("with Bus(run_dir) as bus:\n log(bus, range(10))\n sys.exit(7)", run_dir, code=7)
    assert_whole(run_dir, "failed")


def test_a_bus_in_a_multiprocessing_child_drains_at_its_end(run_dir):
    source = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: log(Bus(run_dir), range(10)))
        child.start()
        child.join()
    """
    scripts.run(source, run_dir)
    assert_whole(run_dir, "finished")


def test_a_second_ctrl_c_ends_at_once(run_dir):
    source = """
        busylog.runtime.barrier.CLOSE_SECONDS = 1000
        with Bus(run_dir, [InChild(hangs_at=0)]) as bus:
            log(bus, range(10))
            wait_until((run_dir / "hung").exists)
            say("ready")
            time.sleep(1000)
    """
    with scripts.started(source, run_dir) as process:
        hear(process, "ready")
        process.send_signal(signal.SIGINT)
        wait_until(lambda: busylog.read(run_dir).status == "interrupted")
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert "10 events behind" in finished(process, -signal.SIGINT).stderr
    wait_until(lambda: is_gone(child_pid(run_dir)))


def test_a_first_ctrl_c_during_close_lets_it_finish(run_dir):
    source = """
        class Interrupted(Recorder):
            def close(self, status):
                os.kill(os.getpid(), signal.SIGINT)
                sys.stdin.readline()
                say("closed")
        Bus(run_dir, [Interrupted()]).close(None)
    """
    with scripts.started(source, run_dir) as process:
        assert "Ctrl-C again" in process.stderr.readline()
        assert finished(process, -signal.SIGINT).stdout == "closed\n"


@pytest.mark.parametrize(
    "handler", ["bus.close(); say('handled'); sys.exit(5)", "bus.flush(); bus.close(); say('handled')"]
)
def test_sigterm_inside_emit_with_a_handler_that_closes(run_dir, handler):
    source = f"""
        bus = Bus(run_dir)
        def handle(*_): {handler}
        signal.signal(signal.SIGTERM, handle)
        class Signalling(dict):
            def items(self):
                signal.raise_signal(signal.SIGTERM)
                return super().items()
        log(bus, range(10))
        bus.emit(Metrics(Signalling(other=1.0)))
        assert bus.stats().problems
    """
    assert "handled" in scripts.run(source, run_dir, code=5 * ("exit" in handler)).stdout
    assert_whole(run_dir, "finished")


def test_sigterm_while_the_main_thread_is_blocked_in_a_collective(run_dir):
    source = """
        import torch, torch.distributed as dist
        rank = int(sys.argv[2])
        dist.init_process_group("gloo", f"file://{run_dir}.store", rank=rank, world_size=2)
        if rank == 0:
            log(Bus(run_dir), range(10))
            work = dist.all_reduce(torch.ones(1), async_op=True)
            say("ready")
            work.wait()
        time.sleep(1000)
    """
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        scripts.started(source, run_dir, 1, env=env),
        scripts.started(source, run_dir, 0, env=env) as process,
    ):
        hear(process, "ready")
        wait_until(lambda: busylog.read(run_dir).scalars("loss") == TEN)
        process.terminate()
        finished(process, -signal.SIGTERM)
    assert_whole(run_dir, "interrupted")


@pytest.mark.parametrize("installed", ["before", "after", "chained"])
def test_under_a_users_handler_the_bus_flushes_and_stays_open(run_dir, installed):
    source = f"""
        def handle(*arguments):
            say("saved")
            if callable(previous): previous(*arguments)
        previous = None
        if {installed == "before"}: signal.signal(signal.SIGTERM, handle)
        subscriber = InChild()
        subscriber.flush_interval = 1000
        bus = Bus(run_dir, [TensorBoard(), Csv(), subscriber])
        old = signal.signal(signal.SIGTERM, handle)
        if {installed == "chained"}: previous = old
        bus.flush()
        log(bus, range(5))
        say("ready")
        sys.stdin.readline()
        log(bus, range(5, 10))
    """
    with scripts.started(source, run_dir) as process:
        hear(process, "ready")
        child = child_pid(run_dir)
        os.killpg(process.pid, signal.SIGTERM)
        os.kill(child, signal.SIGTERM)  # As a scheduler does.
        hear(process, "saved")
        wait_until(lambda: child_steps(run_dir) == list(range(5)))
        finished(process)
    assert_whole(run_dir, "finished")
    assert (child_pid(run_dir), child_steps(run_dir)) == (child, list(range(10)))


@pytest.mark.parametrize("put_back", ["after the signal", "by the handler"])
def test_a_script_that_handles_sigterm_for_a_moment_lives(run_dir, put_back):
    source = f"""
        from signal import signal as set_handler
        from busylog.runtime import endings
        busylog.runtime.signals._MAIN_THREAD_GRACE_SECONDS = 0
        def handle(*_):
            if {put_back == "by the handler"}: set_handler(signal.SIGTERM, old)
        with Bus(run_dir) as bus:
            for step in range(10):
                old = set_handler(signal.SIGTERM, handle)
                signal.raise_signal(signal.SIGTERM)
                set_handler(signal.SIGTERM, old)
                log(bus, [step])
            signal.signal(signal.SIGINT, lambda *_: None)
            signal.raise_signal(signal.SIGINT)
            wait_until(lambda: endings.requests_to_stop == 11)  # The signals' thread has seen them all.
    """
    scripts.run(source, run_dir)
    assert_whole(run_dir, "finished")


def test_sigterm_drains_a_stuck_script_straight_after_it_has_put_the_handler_back(run_dir):
    source = """
        import ctypes
        bus, libc, lock = Bus(run_dir), ctypes.CDLL(None), ctypes.create_string_buffer(64)
        log(bus, range(10))
        libc.pthread_mutex_lock(lock)
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: None))
        say("ready")
        libc.pthread_mutex_lock(lock)  # No signal ends this wait.
    """
    with scripts.started(source, run_dir) as process:
        hear(process, "ready")
        process.terminate()
        finished(process, -signal.SIGTERM)
    assert_whole(run_dir, "interrupted")


def test_an_event_loop_keeps_its_signals_and_closing_restores_all(run_dir):
    source = """
        import asyncio
        async def main():
            arrived = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, arrived.set)
            async with Bus(run_dir, []):
                os.kill(os.getpid(), signal.SIGUSR1)
                await arrived.wait()
            arrived.clear()
            os.kill(os.getpid(), signal.SIGUSR1)
            await arrived.wait()
        asyncio.run(main())
        assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)
        assert type(signal._signal.signal) is type(len)
    """
    scripts.run(source, run_dir)


def test_a_pool_that_ends_its_workers_leaves_the_parent_logging(run_dir):
    source = """
        import multiprocessing
        with Bus(run_dir) as bus:
            for step in range(10):
                with multiprocessing.get_context("fork").Pool(3) as pool:
                    pool.map_async(time.sleep, [100] * (step % 2))
                log(bus, [step])
                bus.flush()
    """
    scripts.run(source, run_dir)
    assert_whole(run_dir, "finished")


def test_forked_children_neither_hang_nor_disturb_the_parent(run_dir):
    source = """
        import torch
        bus = Bus(run_dir, [TensorBoard(), Csv(), InChild()], max_bytes=100_000)
        log(bus, range(5))
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                for step in range(1000): busylog.current().emit(Metrics({"child": 1}, step))
                bus.flush()
                return index
        loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
        assert len(list(loader)) == 4
        if (child := os.fork()) == 0:
            for step in range(1000): bus.emit(Metrics({"child": 1}, step))
            sys.exit()  # Runs the exit handlers.
        assert os.waitpid(child, 0)[1] == 0
        log(bus, range(5, 10))
    """
    scripts.run(source, run_dir)
    run, on_board = busylog.read(run_dir), board_scalars(run_dir)
    assert (run.status, run.scalars("loss"), on_board["loss"]) == ("finished", TEN, TEN)
    assert len(run.scalars("child")) == sum(len(on_board[tag]) for tag in on_board if "child" in tag) == 5000
    assert sorted(child_steps(run_dir)) == sorted([*range(10), *list(range(1000)) * 5])


def test_after_sigkill_all_before_a_flush_is_on_disk_and_the_lock_is_free(run_dir):
    source = """
        bus = Bus(run_dir)
        if os.fork() == 0:  # A loader's worker that outlives the job.
            sys.stdin.read()
            os._exit(0)
        log(bus, range(10))
        bus.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with scripts.started(source, run_dir) as process:
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: busylog.read(run_dir).status == "crashed")
        assert_whole(run_dir, "crashed")
        assert busylog.Bus(run_dir, []).close().ok


def test_sigterm_while_the_main_thread_holds_the_locks_of_logging_and_tqdm(run_dir):
    source = """
        import logging, tqdm
        logging.basicConfig()
        bus = Bus(run_dir, [TensorBoard(), Csv(), Console(), Failing(lambda events: ConnectionError())])
        with logging.root.handlers[0].lock, tqdm.tqdm.get_lock():
            from busylog._base.warner import terminating
            Console.write = lambda *given, write=Console.write: terminating.wait() and write(*given)
            log(bus, range(10))
            signal.raise_signal(signal.SIGTERM)
    """
    result = scripts.run(source, run_dir, code=-signal.SIGTERM)
    assert "step 9" in result.stdout and "Failing is failing" in result.stderr
    assert_whole(run_dir, "interrupted")


def test_an_async_subscriber_can_use_threads_in_the_last_drain(run_dir):
    source = """
        import asyncio
        class Posting(Subscriber):
            async def write(self, events): await asyncio.to_thread(say, len(events))
        log(Bus(run_dir, [Posting()]), range(10))
    """
    assert sum(map(int, scripts.run(source, run_dir).stdout.split())) == 10


def test_a_fork_while_a_child_starts_does_not_hang_it(run_dir):
    source = """
        import subprocess
        real, starting = subprocess._fork_exec, threading.Event()
        def slow_start(*arguments):
            starting.set()
            time.sleep(0.2)  # Only widens the window for the fork.
            return real(*arguments)
        subprocess._fork_exec = slow_start
        bus = Bus(run_dir, [InChild()], strict=True)
        starting.wait()
        if (worker := os.fork()) == 0:
            time.sleep(1000)
        try: bus.flush()
        finally: os.kill(worker, signal.SIGKILL)
    """
    scripts.run(source, run_dir)
    assert (run_dir / "status").read_text() == "finished"


def test_sigterm_just_as_close_begins_still_drains(run_dir):
    source = """
        from busylog.runtime.loop import Loop
        bus, real = Bus(run_dir), Loop.send_barrier
        def send_barrier(*given):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGTERM)
            real(*given)
        log(bus, range(10))
        Loop.send_barrier = send_barrier
        bus.close()
    """
    scripts.run(source, run_dir, code=-signal.SIGTERM)
    assert_whole(run_dir, "finished")
