"""A thread that has nothing to do doesn't wake."""

import re
import threading
from pathlib import Path

from support import scripts
from support.scripts import log
from support.waiting import wait_until

import busylog
from busylog import Bus, Metrics
from busylog._base.threads import Pool


def sleeps(threads):
    texts = (Path(f"/proc/self/task/{thread.native_id}/status").read_text() for thread in threads)
    return [re.search(r"^voluntary_ctxt_switches:\s+(\d+)", text, re.MULTILINE)[1] for text in texts]


def test_features_that_are_not_in_use_sleep_and_a_first_guest_is_still_found(run_dir):
    before = set(threading.enumerate())
    with Bus(run_dir) as bus:
        bus.flush()
        wait_until(
            lambda: sum(each.name == "busylog helper" for each in set(threading.enumerate()) - before) == 1
        )
        new = set(threading.enumerate()) - before
        unused = [each for each in new if each.name == "busylog helper"]
        steps = iter(range(1000))

        def none_woke_in_three_ticks():
            so_far = sleeps(unused)
            for _ in range(3):
                log(bus, [step := next(steps)])
                wait_until(lambda step=step: len(busylog.read(run_dir).scalars("loss")) > step)
            return sleeps(unused) == so_far

        assert len(unused) == 1
        assert any(none_woke_in_three_ticks() for _ in range(20))  # At first they may still be starting.
        with Bus.attach(run_dir) as guest:
            guest.emit(Metrics({"score": 1.0}, 0))
            wait_until(lambda: bus.latest("score") == 1)


def test_a_default_bus_has_nine_threads_and_a_function_adds_one(run_dir):
    source = """
        bus = Bus(run_dir)
        for count in (9, 10):
            log(bus, [count])
            bus.flush()
            wait_until(lambda: threading.active_count() == 1 + count)
            bus.subscribe(lambda event: None)
        bus.close()
        wait_until(lambda: threading.active_count() == 2)  # The one for signals serves every bus.
    """
    scripts.run(source, run_dir)


def test_a_slow_helper_holds_up_no_other():
    released, pool = threading.Event(), Pool("test", 2)
    stuck = [pool.submit(released.wait) for _ in range(3)]
    assert pool.submit(int, "7").result(60) == 7
    released.set()
    assert [each.result(60) for each in stuck] == [True] * 3
    pool.shutdown()
