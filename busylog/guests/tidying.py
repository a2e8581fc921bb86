"""Whoever leaves a run last takes in what its guests have left, and brings its local files up to date."""

import time
from contextlib import suppress
from pathlib import Path

from busylog._base.warner import logger
from busylog.errors import BusylogError, RunLockedError
from busylog.guests import journals as guests
from busylog.guests.journals import GuestFile, GuestReader
from busylog.journal import lock
from busylog.journal.format import FILE_NAME
from busylog.journal.index import Index
from busylog.runtime.barrier import CLOSE_SECONDS
from busylog.runtime.replay import update_files
from busylog.subscribers import rebuilding as replay


def tidy_up(run_dir: Path, deadline: float) -> None:
    """Call this after releasing the journal's lock, so that of two that leave together, one tidies.

    Nothing is lost if it fails: `read` shows guests' events, and the next owner takes them.
    """
    deadline = min(deadline, time.monotonic() + CLOSE_SECONDS)
    with suppress(OSError, BusylogError, RuntimeError):  # Some Pythons can't start a thread at exit.
        while time.monotonic() < deadline and (files := guests.listed(run_dir)):
            if (holder := lock.holder(run_dir / FILE_NAME)) == "owner":
                return
            if holder == "tidier":
                time.sleep(0.05)
            elif any(file.is_locked() for file in files) or not _have_anything(run_dir, files):
                return
            else:
                with suppress(RunLockedError):
                    return _stand_in_for_the_owner(run_dir, deadline)


def _have_anything(run_dir: Path, files: list[GuestFile]) -> bool:
    cursors = Index(run_dir / FILE_NAME).outline().guests
    readers = (GuestReader(file, cursors.get(file.id, (0, 0)), lambda *span: None) for file in files)
    return any(any(reader.batches()) or reader.has_closed for reader in readers)


def _stand_in_for_the_owner(run_dir: Path, deadline: float) -> None:
    with lock.tidying(run_dir) as mark:
        # An owner that came and went meanwhile has removed the mark.
        others = update_files(run_dir, mark.touch, max(deadline - time.monotonic(), 0))
    for note in (note for note in others if note.backend in ("wandb", "mlflow")):
        command = replay.sync_command(run_dir, note.backend)
        logger.warning(
            "busylog: %s lacks what guests added while the run had no owner. Run: %s", note.name, command
        )
