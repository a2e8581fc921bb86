"""Each time that a bus opened the run: when, how it ended, and what it ran."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from busylog.journal import legacy
from busylog.journal.format import UNREADABLE
from busylog.journal.history import own_notes
from busylog.journal.outline import Outline
from busylog.journal.provenance import Provenance, path_of
from busylog.journal.records import Closed, Opened, StartedFrom, Status


class Attempt(Provenance, kw_only=True):
    """One opening of a run by a `Bus`. With `provenance=False`, only the times and the status are known.

    Attributes:
        start: When it began, in seconds since the epoch.
        end: When it ended, or None if it is running or has crashed.
        status: "running", "finished", "failed", "interrupted" or "crashed".
        error: The exception that ended it, as in "KeyError: 'loss'", or "SIGTERM". Of a job with many ranks,
            only the writer's is known.
        traceback: That exception's traceback.
        command: The command line, as a list.
        folder: The working folder.
        host: The machine's name.
        job: The job's id in SLURM, PBS, LSF or AWS Batch.
        python: Python's version.
        torch: torch's version.
        cuda: CUDA's version.
        packages: The version of each installed package, by name.
        gpus: The names that `nvidia-smi` lists, whichever of them the job used.
        commit: The commit of the repository that holds the script, or else the working folder.
        changes: Whether the code differed from `commit`: "none", "saved", "masked" if they were saved without
            their secrets, or "too large" for over 1 MiB.
        diff: The file of those changes, for `git apply`. Files that git doesn't track are not in it.
        parent_id: The id of another run, if this one was forked from it or started from its checkpoint.
        parent_dir: That run's folder.
        parent_step: The step of that fork or checkpoint.
    """

    start: float
    end: float | None = None
    status: Status | Literal["running"] = "crashed"
    error: str | None = None
    traceback: str | None = None
    diff: Path | None = None
    parent_id: str | None = None
    parent_dir: str | None = None
    parent_step: int | None = None


def attempts_in(outline: Outline, run_dir: Path, is_running: bool) -> list[Attempt]:
    found: list[Attempt] = []
    for _, note in own_notes(outline):
        if isinstance(note, Opened):
            found.append(_begun(note, run_dir))
        elif found and isinstance(note, StartedFrom):
            last = found[-1]
            last.parent_id, last.parent_dir, last.parent_step = note.run_id, note.run_dir, note.step
        elif found and isinstance(note, Closed):
            last = found[-1]
            last.status, last.error, last.traceback = note.status, note.error, note.traceback
            last.end = None if note.status == "crashed" else note.time  # A crash is noted later, by `sync`.
    if found and is_running:
        found[-1].status = "running"
    return found


def _begun(note: Opened, run_dir: Path) -> Attempt:
    known = Provenance()
    with suppress(OSError, ValueError, *UNREADABLE):
        known = msgspec.json.decode(path_of(run_dir, note.session, ".json").read_bytes(), type=Provenance)
    with suppress(OSError, ValueError):
        legacy.add_facts(known, path_of(run_dir, note.session, ".txt"))
    diff = path_of(run_dir, note.session, ".diff") if known.changes in ("saved", "masked") else None
    return Attempt(**msgspec.structs.asdict(known), start=note.time, diff=diff)
