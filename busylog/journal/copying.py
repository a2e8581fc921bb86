"""Writes a new run that has another's history, less what was rewound. It appears whole, or not at all."""

import errno
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from msgspec.structs import replace

from busylog._base import files
from busylog._base.warner import Warner
from busylog.journal import format, provenance
from busylog.journal.records import Data, Note, Opened, Record, Rewound, Subscribed
from busylog.journal.writer import JournalWriter

Batches = Iterable[tuple[int, Sequence[Record | None]]]
"""Records after their first position. None stands for one that is left out."""


def _event_of(file: str) -> str:
    """The files of one event differ only after the token in their names."""
    return re.sub(r"(?<=[0-9a-f]{12})(-\d+)?(\.[\w-]+)?$", "", file)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """Gives a hidden folder, which is removed unless the block moves it."""
    scratch = beside.with_name(f".{beside.name}.{token_hex(4)}.part")
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def moved(folder: Path, target: Path) -> bool:
    """Returns False if the target is in use."""
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            return False
        raise
    files.sync_folder(target.parent)
    return True


def copy_history(
    source: Path, target: Path, batches: Batches, notes: list[tuple[int, Note]], run_id: str
) -> Callable[[int], int]:
    """Returns a function that gives the copy's position for one of the source's."""
    notes = [(at, note) for at, note in notes if not isinstance(note, Rewound | Subscribed)]
    waiting, writer = deque(notes), JournalWriter(target, Warner())
    media: set[str] = set()
    tokens: set[str] = set()
    """Those that may name an artifact's folder."""
    counts: list[tuple[int, bytes]] = []

    def write(records: Sequence[Record | None]) -> None:
        if kept := [record for record in records if record is not None]:
            media.update(_event_of(each.file) for each in kept if type(each) is Data and each.file)
            calls = (bytes(each.fields) for each in kept if type(each) is Data and each.axis is None)
            tokens.update(token.decode() for each in calls for token in re.findall(rb"[0-9a-f]{16}", each))
            writer.append([format.records_frame(writer.outline.end, kept)])

    def write_note() -> None:
        note = waiting.popleft()[1]
        note = replace(note, run_id=run_id) if isinstance(note, Opened) else note
        writer.append([format.note_frame(writer.outline.end, note)])

    try:
        for first, records in batches:
            counts.append((first, bytes(record is not None for record in records)))
            done = 0
            while waiting and waiting[0][0] < first + len(records):
                write(records[done : (done := max(waiting[0][0] - first, done))])
                write_note()
            write(records[done:])
            if writer.unsynced_bytes > 16 << 20:
                writer.sync()
        while waiting:
            write_note()
        writer.sync()
    finally:
        writer.close()
    sessions = {note.session for _, note in notes if isinstance(note, Opened)}
    # Media never changes, so hard links serve where the file system has them. A live attempt's files do.
    _copy(source / format.MEDIA_FOLDER, target, lambda name: _event_of(name) in media, files.link_or_copy)
    _copy(source / format.ARTIFACTS_FOLDER, target, lambda name: name[:16] in tokens, files.link_or_copy)
    _copy(source / format.FILES_FOLDER, target, lambda name: name == format.MEDIA_FOLDER, files.link_or_copy)
    _copy(
        source / provenance.FOLDER, target, lambda name: name.partition(".")[0] in sessions, shutil.copyfile
    )
    return lambda position: sum(kept[: max(position - first, 0)].count(1) for first, kept in counts)


def add_notes(folder: Path, notes: Iterable[Note]) -> None:
    writer = JournalWriter(folder, Warner())
    try:
        writer.append([format.note_frame(writer.outline.end, note) for note in notes])
        writer.sync()
    finally:
        writer.close()


def _copy(folder: Path, target: Path, is_wanted: Callable[[str], bool], copy: Callable[..., object]) -> None:
    for path in folder.glob("[!.]*"):
        if is_wanted(path.name) and not path.is_symlink():
            (target / folder.name).mkdir(exist_ok=True)
            with suppress(FileNotFoundError):  # A live job has removed it meanwhile.
                if path.is_dir():
                    shutil.copytree(path, target / folder.name / path.name, True, copy_function=copy)
                else:
                    copy(path, target / folder.name / path.name)
