"""Keeps the run that a new experiment replaces, in a folder of its own."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from msgspec.structs import replace

from busylog.journal import copying, cursors
from busylog.journal.courses import Courses
from busylog.journal.format import FILE_NAME
from busylog.journal.history import kept_in_place, own_notes
from busylog.journal.index import Index
from busylog.journal.outline import Outline
from busylog.journal.records import (
    Note,
    Opened,
    Record,
    Row,
    has_results,
)
from busylog.reading import labels
from busylog.reading.run import DROP_IN_FOLDER
from busylog.subscribers.rebuilding import is_local


def keep_earlier(run_dir: Path, session: str) -> Path:
    """Copies the run, as it was before this session, to `earlier-1` or the next such folder."""
    outline = Index(run_dir / FILE_NAME).outline()
    notes, run_id = own_notes(outline), outline.run_id or token_hex(6)
    count = next(
        at for at, (_, note) in enumerate(notes) if isinstance(note, Opened) and note.session == session
    )
    start, opened = notes[count]
    batches: copying.Batches = kept_in_place(run_dir / FILE_NAME, outline, 0, start)
    batches, notes = _without_false_starts(batches, notes[: count + 1], outline.courses)
    left_by_guests = (
        (first, [each if each and each.guest and each.time < opened.time else None for each in records])
        for first, records in kept_in_place(run_dir / FILE_NAME, outline, start)
    )
    batches = itertools.chain(batches, left_by_guests)
    for unfinished in run_dir.glob(".earlier.*.part"):
        shutil.rmtree(unfinished, ignore_errors=True)
    with copying.scratch_folder(run_dir / "earlier") as folder:
        moved = copying.copy_history(run_dir, folder, batches, notes, run_id)
        subscribed = local_subscribers(outline)
        for note in outline.subscribers().values():
            cursor = cursors.load(cursors.path_of(run_dir, note.name))
            if note.backend and not is_local(note) and cursor and cursor.split_id == outline.split_id:
                # `busylog sync` can then finish what a service still lacks of the earlier run.
                position = moved(cursor.position)
                cursors.store(
                    cursors.path_of(folder, note.name), cursors.Cursor(position, cursor.closed, cursor.state)
                )
                subscribed.append(replace(note, first=moved(note.first)))
        copying.add_notes(folder, subscribed)
        with suppress(FileNotFoundError):
            shutil.copyfile(run_dir / labels.FILE_NAME, folder / labels.FILE_NAME)
        return _put_in_place(folder, run_dir, run_id)


def _without_false_starts(
    batches: copying.Batches, notes: list[tuple[int, Note]], courses: Courses
) -> tuple[copying.Batches, list[tuple[int, Note]]]:
    """Leaves out the hparams and repeated steps of reruns that were killed at once. The last note is ours."""
    openings = [(index, at, note) for index, (at, note) in enumerate(notes) if isinstance(note, Opened)]
    positions, indices = [], {len(notes) - 1}
    for (index, at, note), (next_index, next_at, _) in itertools.pairwise(openings):
        if note.session in courses.false_starts:
            positions.append(range(at, next_at))
            indices.update(range(index, next_index))

    def kept(position: int, record: Record | None) -> Record | None:
        if record is None or record.guest is not None or not any(position in each for each in positions):
            return record
        is_setting = record.traits.is_setting and not has_results(record)
        return None if is_setting or (isinstance(record, Row) and courses.repeats(record)) else record

    if positions:
        batches = ((first, list(itertools.starmap(kept, enumerate(each, first)))) for first, each in batches)
    return batches, [each for index, each in enumerate(notes) if index not in indices]


def _put_in_place(copy: Path, run_dir: Path, run_id: str) -> Path:
    """Several writers may share a home, and so race for a number."""
    home = run_dir.parent.parent if run_dir.parent.name == DROP_IN_FOLDER else run_dir
    for journal in home.glob(f"earlier-*/{FILE_NAME}"):
        if Index(journal).outline().run_id == run_id:  # Its job was killed before it had replaced the run.
            shutil.rmtree(journal.parent)
    number = 1
    while not copying.moved(copy, home / f"earlier-{number}"):
        number += 1
    return home / f"earlier-{number}"


def local_subscribers(outline: Outline) -> list[Note]:
    """The copy gets their files in its own folder, wherever the run has had them."""
    found: dict[object, Note] = {}
    for note in filter(is_local, outline.subscribers().values()):
        options = {name: value for name, value in note.options.items() if name != "dir"}
        key = (note.backend, options.get("filename"), options.get("counter"))
        found.setdefault(key, replace(note, first=0, options=options))
    return list(found.values())
