"""Gives the child each signal once, whether it was sent to this process or to the whole job.

The child stays in our process group, so Ctrl-C and a scheduler reach it by themselves, and passing those on
would make one Ctrl-C two. A signal doesn't say who else got it, so a third process in the group is asked.
"""

import os
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from busylog._base.processes import JOB_SIGNALS

_REAL_TIME = range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1)
_OTHERS = (signal.SIGQUIT, signal.SIGALRM, signal.SIGXCPU, signal.SIGABRT, signal.SIGURG, signal.SIGPROF)
_PASSED_ON = (*JOB_SIGNALS, *_OTHERS, *_REAL_TIME)
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SENDER_SECONDS = 0.05
"""A scheduler signals a job's processes one by one."""
_WITNESS = """
import os, signal
while os.read(0, 1):
    os.write(1, bytes([signal.sigwait([each]) for each in signal.sigpending()] + [0]))
"""


class Forwarder:
    def __init__(self) -> None:
        self.was_stopped = False
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        # One that is ignored, as under nohup, must stay so for the child.
        self._numbers = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]

    def __enter__(self) -> Self:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)  # The witness keeps them blocked.
        for number in (*self._numbers, signal.SIGCHLD, signal.SIGWINCH):
            signal.signal(number, lambda number, frame: self._received.put(number))
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        self._witness = subprocess.Popen([sys.executable, "-I", "-S", "-c", _WITNESS], bufsize=0, **pipes)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def pass_on(
        self, child: "subprocess.Popen[bytes]", seconds: float, on_resize: Callable[[], None]
    ) -> None:
        """Returns after the next signal, such as that of the child's end, or after `seconds`."""
        with suppress(queue.Empty):
            numbers = {self._received.get(timeout=seconds)}
            if numbers.intersection(self._numbers):
                time.sleep(_SENDER_SECONDS)
            numbers |= {self._received.get() for _ in range(self._received.qsize())}
            self.was_stopped |= not numbers.isdisjoint(_STOPPING)
            if signal.SIGWINCH in numbers:
                on_resize()
                child.send_signal(signal.SIGWINCH)  # It may have asked for the size too early.
            if wanted := numbers.intersection(self._numbers):
                has_had = self._sent_to_all()
                for number in wanted - has_had if _is_in_our_group(child.pid) else wanted:
                    child.send_signal(number)

    def _sent_to_all(self) -> set[int]:
        assert self._witness.stdin and self._witness.stdout
        with suppress(OSError):
            self._witness.stdin.write(b"?")
            return set(self._witness.stdout.read(100))
        return set()

    def stand_down(self) -> None:
        """The child has ended. From here on, Ctrl-C gives up on the tidying."""
        self.was_stopped |= any(self._received.get() in _STOPPING for _ in range(self._received.qsize()))
        if signal.SIGINT in self._numbers:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._witness:
            self._witness.kill()
        return isinstance(error, KeyboardInterrupt)


def _is_in_our_group(pid: int) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(pid) == os.getpgrp()
    return False
