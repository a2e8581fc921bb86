"""Looks at one thread of this process: where it is, whether it gets on, and whether it is busy if not."""

import gc
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from operator import call
from types import FrameType
from typing import Any

import psutil

from busylog.devices.torch_internals import collectives_begun
from busylog.health.places import COLLECTING, Place, place_of
from busylog.health.signs import Signs
from busylog.journal.layouts import ECHO_AXIS, shown_axis, source_of

LONGEST_GAP_SECONDS = 1.0
"""A longer gap between looks counts as this much, as the whole job may have been suspended."""
_LATE_SECONDS = 0.008  # A thread that runs Python hands over the GIL within 5 ms.
_WORK_SECONDS = 2.0
_BUSY_CORES, _BUSY_BYTES_A_SECOND = 0.1, 1 << 20


def _current_frames() -> dict[int, FrameType]:
    """Before Python 3.11.9, a collection inside this call can deadlock.

    The calls are chained in C, so that no other thread can run while the collector is off.
    """
    was_enabled: list[bool] = []
    calls: Any = chain(
        map(was_enabled.append, map(call, [gc.isenabled])),
        map(call, [gc.disable, sys._current_frames]),
        map(call, compress([gc.enable], was_enabled)),
    )
    frames: dict[int, FrameType] = list(calls)[2]
    return frames


def _stack_of(thread: int) -> tuple[tuple[str, int, str], ...]:
    frames = _current_frames()
    frame = frames.get(thread) or frames.get(threading.main_thread().ident or 0)
    frames.clear()  # It has this very frame, and a cycle would keep the script's tensors alive.
    stack = []
    while frame is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(stack)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


@dataclass
class _Work:
    time: float
    cpu: float
    transferred: int
    childrens_cpu: float | None = None


class Sampler:
    def __init__(self, signs: Signs, steps: Mapping[str, int], process: psutil.Process) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """By label, since whoever reports them last cleared this."""
        self._signs, self._steps, self._process = signs, steps, process
        self._seen = {"step": 0}
        self._changes: Counter[str] = Counter()
        self._collections = _full_collections()
        self._quiet_at: deque[Place] = deque(maxlen=20)
        self._work: _Work | None = None

    def look(self, seconds: float, late: float) -> None:
        """`seconds` have passed since the last look, and this one had to wait for `late` of them."""
        signs = self._signs
        signs.place = place = place_of(_stack_of(signs.thread), is_alone=not signs.collectives)
        # A callback of the collector's would cost every collection, and torch.compile would trace it.
        collections, before = _full_collections(), self._collections
        self._collections = collections
        self.seconds[COLLECTING if late > _LATE_SECONDS and collections > before else place.label] += seconds
        if self.has_moved():
            return
        signs.quiet_for += min(seconds, LONGEST_GAP_SECONDS)
        self._quiet_at.append(place)
        is_due = self._work is None or time.monotonic() - self._work.time >= _WORK_SECONDS
        if is_due and signs.quiet_for >= 1 and place.excuse != "idle":
            self._judge_work()

    def has_moved(self) -> bool:
        signs, steps, collectives = self._signs, dict(self._steps), collectives_begun()
        moved = [axis for axis, step in steps.items() if step != self._seen.get(axis, 0)]
        if not moved and collectives in (signs.collectives, 0):  # It is 0 once the group is destroyed.
            return False
        if moved:
            self._changes.update(moved)
            named = [each for each in self._changes if source_of(each)]  # The script's own steps.
            named = [each for each in named if shown_axis(each) != ECHO_AXIS] or named
            counter = max(named or self._changes, key=self._changes.__getitem__)
            signs.axis, signs.step = shown_axis(counter), steps[counter]
        self._seen, signs.collectives = steps, collectives or signs.collectives
        signs.quiet_for, signs.is_busy, self._work = 0.0, False, None
        self._quiet_at.clear()
        return True

    def _judge_work(self) -> None:
        before, self._work = (
            self._work,
            _Work(time.monotonic(), _cpu_of([self._process]), self._transferred()),
        )
        if before is None:
            return
        now, signs = self._work, self._signs
        seconds = now.time - before.time
        is_wandering = Counter(self._quiet_at).most_common(1)[0][1] < 0.7 * len(self._quiet_at)
        is_computing = now.cpu - before.cpu > _BUSY_CORES * seconds
        if (
            is_wandering
            or is_computing
            or now.transferred - before.transferred > _BUSY_BYTES_A_SECOND * seconds
        ):
            signs.is_busy = True
            return
        with suppress(psutil.Error, OSError):  # This reads of every process on the machine, so it comes last.
            now.childrens_cpu = _cpu_of(self._process.children(recursive=True))
        # Until there are two readings, it has the benefit of the doubt.
        signs.is_busy = before.childrens_cpu is None or (
            (now.childrens_cpu or 0) - before.childrens_cpu > _BUSY_CORES * seconds
        )

    def _transferred(self) -> int:
        with suppress(psutil.Error, OSError, AttributeError):  # macOS counts no bytes.
            counters = self._process.io_counters()
            return int(counters.read_chars + counters.write_chars)
        return 0


def _cpu_of(processes: list[psutil.Process]) -> float:
    """With that of their children that have ended."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error, OSError):
            seconds += sum(process.cpu_times()[:4])
    return seconds
