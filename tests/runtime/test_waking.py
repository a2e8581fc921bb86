"""A thread that has nothing to do doesn't wake."""

import re
import threading
from pathlib import Path

from support.scripts import log
from support.waiting import wait_until

import busylog
from busylog import Bus, Metrics


def sleeps(threads):
    texts = (Path(f"/proc/self/task/{thread.native_id}/status").read_text() for thread in threads)
    return [re.search(r"^voluntary_ctxt_switches:\s+(\d+)", text, re.MULTILINE)[1] for text in texts]


def test_features_that_are_not_in_use_sleep_and_a_first_guest_is_still_found(run_dir):
    before = set(threading.enumerate())
    with Bus(run_dir) as bus:
        new = set(threading.enumerate()) - before
        unused = [each for each in new if each.name.split()[1] in ("guests", "index", "media", "futures")]
        steps = iter(range(1000))

        def none_woke_in_three_ticks():
            so_far = sleeps(unused)
            for _ in range(3):
                log(bus, [step := next(steps)])
                wait_until(lambda step=step: len(busylog.read(run_dir).scalars("loss")) > step)
            return sleeps(unused) == so_far

        assert len(unused) == 4
        assert any(none_woke_in_three_ticks() for _ in range(20))  # At first they may still be starting.
        with Bus.attach(run_dir) as guest:
            guest.emit(Metrics({"score": 1.0}, 0))
            wait_until(lambda: bus.latest("score") == 1)
