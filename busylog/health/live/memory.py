"""How near the process is to being killed for lack of memory, and what torch's allocator holds."""

import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from busylog.health.findings import size
from busylog.health.signs import Memory

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    """What a version of cgroups calls things. Cached files are not `used`, as the kernel drops those."""

    mount: str
    limit: str
    used: re.Pattern[str]
    events: str


_FIRST = _Version(
    "memory",
    "memory.limit_in_bytes",
    re.compile(r"^total_(?:rss|shmem) (\d+)", re.MULTILINE),
    "memory.oom_control",
)
_SECOND = _Version("", "memory.max", re.compile(r"^(?:anon|shmem) (\d+)", re.MULTILINE), "memory.events")
_KILLS = re.compile(r"^oom_kill (\d+)", re.MULTILINE)


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _tightest_cgroup() -> tuple[int, Path, _Version] | None:
    """A scheduler sets its limit some levels above the process's own cgroup."""
    limits = []
    for controllers, place in re.findall(r"^\d+:([^:]*):/(.*)", _text(MEMBERSHIP), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            version = _FIRST if controllers else _SECOND
            for folder in (Path(place), *Path(place).parents):
                if (limit := _text(CGROUPS / version.mount / folder / version.limit).strip()).isdecimal():
                    limits.append((int(limit), CGROUPS / version.mount / folder, version))
    return min(limits, key=lambda each: each[0], default=None)


class MemoryGauge:
    def __init__(self, process: psutil.Process) -> None:
        self._process, self._cgroup = process, _tightest_cgroup()
        self._kills: int | None = None
        self._killed_at = 0.0

    def read(self) -> Memory:
        machine, own = psutil.virtual_memory(), self._process.memory_info().rss
        used, limit = machine.total - machine.available, machine.total
        if self._cgroup is None:
            return Memory(used, limit, own, True)
        own_limit, folder, version = self._cgroup
        kills = sum(map(int, _KILLS.findall(_text(folder / version.events))))
        if self._kills is not None and kills > self._kills:
            self._killed_at = time.time()
        self._kills = kills
        if own_limit < limit:
            own_used = sum(map(int, version.used.findall(_text(folder / "memory.stat"))))
            if own_used * limit >= used * own_limit:
                return Memory(own_used, own_limit, own, False, self._killed_at)
        return Memory(used, limit, own, True, self._killed_at)


def allocator_figures() -> str:
    """It starts no CUDA, and waits for no device."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return ""
    lines = []
    with suppress(RuntimeError):
        for index in range(cuda.device_count()):
            figures = Counter(cuda.memory_stats(index))
            if reserved := figures["reserved_bytes.all.peak"]:
                allocated = size(figures["allocated_bytes.all.peak"])
                fragments = size(figures["inactive_split_bytes.all.current"])
                lines.append(
                    f"cuda:{index} had at most {allocated} allocated and {size(reserved)} reserved, with "
                    f"{fragments} in fragments and {figures['num_alloc_retries']:,} retries"
                )
    return "\n".join(lines)
