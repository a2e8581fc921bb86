"""Tells a scheduler's tasks that are one job's ranks from those that are runs of their own.

Before there is a process group, only their folders can tell. So each task leaves a mark in its folder, and
waits a moment for another's.
"""

import glob
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from busylog.journal.lock import leases_in, this_process
from busylog.reduce.ranks.identity import Ranks

WAIT_SECONDS = 5.0
_MARK = ".task-"
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME")
_waited_in: set[Path] = set()


def settled(ranks: Ranks, folder: Path) -> tuple[Ranks, Path | None]:
    """A task that is alone in its folder writes there. If a process group appears, it is a rank as well.

    A writer that comes late is also given the folder that another task has begun the job's run in.
    """
    try:
        others = _others_in(folder, ranks.rank)
    except OSError:  # It couldn't write a run there either.
        return ranks, None
    if not others:
        (keeps_folder := threading.Event()).set()
        return ranks._replace(may_be_alone=True, keeps_folder=keeps_folder), None
    if not ranks.writes or ranks.all_write:
        return ranks, None
    numbered = folder.parent.glob(f"{glob.escape(folder.name)}-[0-9]*")
    leases = [
        lease for each in (folder, *numbered) for task in others for lease in leases_in(each, f"{task}-")
    ]
    for lease in leases:
        lease.unlink(missing_ok=True)
    return ranks, leases[0].parent if leases else None


def _others_in(folder: Path, rank: int) -> list[str]:
    """The processes of some other tasks that have this folder."""
    job = crc32(os.fsencode(" ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)))
    prefix = f"{_MARK}{job:08x}-"

    def others() -> list[str]:
        marks = (path.name.removeprefix(prefix).partition("-") for path in folder.glob(f"{prefix}*"))
        return [process for task, _, process in marks if task != str(rank)]

    folder.mkdir(parents=True, exist_ok=True)
    if len(others()) < 2:  # Two marks are enough for thousands of tasks.
        (folder / f"{prefix}{rank}-{this_process()}").touch()
    for path in folder.glob(f"{_MARK}*"):
        if not path.name.startswith(prefix):
            with suppress(OSError):
                path.unlink()
    deadline = time.monotonic() + (0 if folder in _waited_in else WAIT_SECONDS)
    while not (found := others()) and time.monotonic() < deadline:
        time.sleep(0.05)
    _waited_in.add(folder)
    return found
