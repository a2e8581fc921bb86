"""How a child process, or whoever unpickles a bus, learns of a run, and whether it may attach to it."""

import itertools
import mmap
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from busylog._base.text import printable
from busylog._base.warner import logger
from busylog.errors import BusylogError
from busylog.guests.journals import guest_file, listed
from busylog.journal import format
from busylog.journal.format import FILE_NAME
from busylog.journal.index import Index
from busylog.journal.lock import holder
from busylog.journal.reader import scan
from busylog.journal.records import Opened
from busylog.reading.run import last_opening

MAX_NAME_BYTES = 64
_last_warning = mmap.mmap(-1, 4)
"""The last warning's checksum. Forked children share this memory, so only one of them gives the warning."""


class Invitation(NamedTuple):
    """It is pickled into checkpoints, so each new field needs a default."""

    run_dir: str | None
    host: str
    """What the guests' names begin with."""
    max_bytes: int
    strict: bool = False
    rank: int = 0
    session: str = ""
    journal: str | None = None
    """The path of the journal that the inviting bus writes."""
    run_id: str | None = None


def _inherited_settings() -> dict[str, Any]:
    """The settings that multiprocessing copies to each child.

    Unlike environment variables, they pass through a fork server, and don't reach jobs that are submitted.
    """
    settings: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return settings


def standing() -> list[Invitation]:
    """The invitations that this process inherited when it started, followed by those of its open buses."""
    return [Invitation(*fields) for fields in _inherited_settings().get("busylog", ())]


def issue(invitation: Invitation) -> None:
    # As plain tuples, so that a child which never logs needn't even import busylog.
    _inherited_settings()["busylog"] = [*map(tuple, standing()), tuple(invitation)]


def withdraw(session: str) -> None:
    _inherited_settings()["busylog"] = [tuple(each) for each in standing() if each.session != session]


def folder_for(invitation: Invitation) -> Path:
    """Raises `BusylogError`, with the reason, if this process may not attach."""
    if invitation.run_dir is None:
        raise BusylogError("its bus has no folder that it could attach to. Give the bus a run_dir")
    journal = Path(invitation.run_dir, FILE_NAME)
    if invitation not in standing() and not _is_still_open(invitation):
        raise BusylogError(
            f"the bus that was pickled for {invitation.run_dir} has closed. Use busylog.current(), or "
            "Bus.attach to add to that run"
        )
    notes = (format.decode_note(frame.payload) for _, _, frame in scan(journal) if frame.kind == format.NOTE)
    run_id = next((note.run_id for note in notes if isinstance(note, Opened)), None)
    if run_id and invitation.run_id and run_id != invitation.run_id:
        raise BusylogError(f"{invitation.run_dir} now holds another run")
    return journal.parent


def _is_still_open(invitation: Invitation) -> bool:
    path = Path(invitation.journal or "")
    if guest := guest_file(path.parent.parent, path.name):  # Only one attempt ever writes a guest's journal.
        return guest.is_locked() is not False
    if not path.is_file() or holder(path) != "owner":
        return False
    last = last_opening(Index(path).outline())
    return last is None or (isinstance(last, Opened) and last.session == invitation.session)


def warn_of_refusal(why: str) -> None:
    if _last_warning[:] != (checksum := crc32(printable(why).encode()).to_bytes(4)):
        _last_warning[:] = checksum
        logger.warning("busylog: this process's events are not logged, as %s", printable(why))


def loader_worker() -> int | None:
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
    return None if info is None else int(info.id)


def own_name(invitation: Invitation) -> str:
    """This process's name as a guest. A loader's worker goes by its id, which is the same each epoch."""
    process = multiprocessing.current_process()
    is_child = multiprocessing.parent_process() is not None and process.pid == os.getpid()
    name = process.name if is_child else f"pid{os.getpid()}"
    name = name if (worker := loader_worker()) is None else f"worker{worker}"
    return printable(invitation.host + name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def free_name(run_dir: Path) -> str:
    """A name that no attached guest has, as guests of one name share their curves."""
    taken = {guest.name for guest in listed(run_dir) if guest.is_locked()}
    names = itertools.chain(["guest"], (f"guest-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise ValueError(f"a guest's name must be 1 to {MAX_NAME_BYTES} bytes of text, not {name!r:.80}")
    return str.__str__(name)
