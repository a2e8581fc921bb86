"""Whoever leaves a run last takes in what its guests have left, and brings its local files up to date."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from busylog._base.processes import call_apart
from busylog._base.warner import logger
from busylog.errors import BusylogError, RunLockedError
from busylog.guests import journals as guests
from busylog.guests.journals import GuestFile, GuestReader
from busylog.journal import lock
from busylog.journal.format import FILE_NAME
from busylog.journal.index import Index
from busylog.journal.records import Subscribed
from busylog.reading.run import last_status
from busylog.reduce.ranks.identity import Ranks
from busylog.runtime import endings
from busylog.runtime.barrier import CLOSE_SECONDS
from busylog.runtime.session import DEFAULT_MAX_BYTES, Session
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


def update_files(
    run_dir: Path, timeout: float | None = None, on_open: Callable[[], None] = lambda: None
) -> list[Subscribed]:
    """Takes in what guests have left, and updates the run's own files. Returns all the run's subscribers."""
    session = Session(run_dir, Ranks(), DEFAULT_MAX_BYTES, role="tidying")
    endings.add(session, None, on_signals=False)
    outline = session.loop.journal.outline
    try:
        on_open()
        known = {note.name: note for _, note in outline.all(Subscribed)}
        if console := replay.console_without_a_log(run_dir, known):
            session.prepare_companion(console)
        local = {key: note for key, note in known.items() if replay.is_local(note)}
        session.subscribe(*replay.unfinished(run_dir, local)[0])
    finally:
        session.begin_closing(last_status(outline), timeout)
        session.finish_closing()
    return list(known.values())


def update_files_apart(run_dir: Path) -> None:
    """In a process of its own, as a long run's files take seconds of the GIL."""
    call_apart(_update_files, [run_dir], lambda: None)


def _update_files(run_dir: Path, on_progress: object) -> None:
    update_files(run_dir)


def _stand_in_for_the_owner(run_dir: Path, deadline: float) -> None:
    with lock.tidying(run_dir) as mark:
        # An owner that came and went meanwhile has removed the mark.
        subscribers = update_files(run_dir, max(deadline - time.monotonic(), 0), mark.touch)
    for note in (note for note in subscribers if note.backend in ("wandb", "mlflow")):
        command = replay.sync_command(run_dir, note.backend)
        logger.warning(
            "busylog: %s lacks what guests added while the run had no owner. Run: %s", note.name, command
        )
