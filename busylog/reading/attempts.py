"""Each time that a bus opened the run: when, how it ended, and what it ran."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from busylog.journal.format import UNREADABLE
from busylog.journal.outline import Outline
from busylog.journal.provenance import Provenance, path_of
from busylog.journal.records import Closed, Opened, StartedFrom, Status


class Attempt(Provenance, kw_only=True):
    start: float
    end: float | None = None
    """None if it is running, or has crashed."""
    status: Status | Literal["running"] = "crashed"
    error: str | None = None
    """The exception that ended it, as in "KeyError: 'loss'", or "SIGTERM"."""
    traceback: str | None = None
    diff: Path | None = None
    """A file for `git apply`, with the changes since `commit`."""
    parent_id: str | None = None
    """Of another run, whose checkpoint it started from."""
    parent_dir: str | None = None
    parent_step: int | None = None


def attempts_in(outline: Outline, run_dir: Path, is_running: bool) -> list[Attempt]:
    found: list[Attempt] = []
    for _, note in outline.notes:
        if isinstance(note, Opened):
            found.append(_begun(note, run_dir))
        elif found and isinstance(note, StartedFrom):
            last = found[-1]
            last.parent_id, last.parent_dir, last.parent_step = note.run_id, note.run_dir, note.step
        elif found and isinstance(note, Closed):
            last = found[-1]
            last.status, last.error, last.traceback = note.status, note.error, note.traceback
            last.end = None if note.status == "crashed" else note.time  # That one is `sync`'s time.
    if found and is_running:
        found[-1].status = "running"
    return found


def _begun(note: Opened, run_dir: Path) -> Attempt:
    known = Provenance()
    with suppress(OSError, ValueError, *UNREADABLE):
        known = msgspec.json.decode(path_of(run_dir, note.session, ".json").read_bytes(), type=Provenance)
    with suppress(OSError, ValueError):
        text = path_of(run_dir, note.session, ".txt").read_text("utf-8", "backslashreplace")
        lines = [line.partition(" ")[::2] for line in text.splitlines()]
        known.gpus = [value for key, value in lines if key == "gpu"]
        known.commit, known.changes = dict(lines).get("commit"), dict(lines).get("changes")
    diff = path_of(run_dir, note.session, ".diff") if known.changes == "saved" else None
    return Attempt(**msgspec.structs.asdict(known), start=note.time, diff=diff)
