"""Makes runs out of a folder's history: a fork, or the earlier run that a new experiment replaces."""

import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from secrets import token_hex

from msgspec.structs import replace

from busylog._base.files import located
from busylog._base.text import did_you_mean, utf8
from busylog.capture.checks import checked_name, checked_step
from busylog.errors import JournalError, RunExistsError
from busylog.guests import journals as guests
from busylog.journal import copying, cursors
from busylog.journal.courses import Courses
from busylog.journal.format import FILE_NAME
from busylog.journal.history import kept_in_place, own_notes
from busylog.journal.index import Index
from busylog.journal.layouts import SCRIPT_ROWS, shown_axis
from busylog.journal.outline import Outline
from busylog.journal.records import (
    Closed,
    Data,
    Note,
    Opened,
    Record,
    Row,
    StartedFrom,
    Subscribed,
    has_results,
)
from busylog.reading.run import DROP_IN_FOLDER, check_is_a_run, last_opening
from busylog.subscribers.rebuilding import is_local

_BESIDE_THE_JOURNAL = ("config*.yaml", "*_marks.jsonl")


def keep_earlier(run_dir: Path, session: str) -> Path:
    """Copies the run, as it was before this session, to `earlier-1` or the next such folder."""
    outline = Index(run_dir / FILE_NAME).outline()
    notes, run_id = own_notes(outline), outline.run_id or token_hex(6)
    count = next(
        at for at, (_, note) in enumerate(notes) if isinstance(note, Opened) and note.session == session
    )
    batches: copying.Batches = kept_in_place(run_dir / FILE_NAME, outline, 0, notes[count][0])
    batches, notes = _without_false_starts(batches, notes[: count + 1], outline.courses)
    target = _place_for_earlier(run_dir, run_id)
    with copying.new_folder(target) as folder:
        moved = copying.copy_history(run_dir, folder, batches, notes, run_id)
        subscribed = _local_subscribers(outline)
        for note in _latest_subscribers(outline):
            cursor = cursors.load(cursors.path_of(run_dir, note.name))
            if note.backend and not is_local(note) and cursor and cursor.split_id == outline.split_id:
                # `busylog sync` can then finish what a service still lacks of the earlier run.
                position = moved(cursor.position)
                cursors.store(
                    cursors.path_of(folder, note.name), cursors.Cursor(position, cursor.closed, cursor.state)
                )
                subscribed.append(replace(note, first=moved(note.first)))
        copying.add_notes(folder, subscribed)
        if target.exists():
            shutil.rmtree(target)
    return target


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
        is_setting = isinstance(record, Data) and record.kind == "HParams" and not has_results(record)
        return None if is_setting or (isinstance(record, Row) and courses.repeats(record)) else record

    if positions:
        batches = ((first, list(itertools.starmap(kept, enumerate(each, first)))) for first, each in batches)
    return batches, [each for index, each in enumerate(notes) if index not in indices]


def _place_for_earlier(run_dir: Path, run_id: str) -> Path:
    """A copy that has this id is from a job that was killed before it had replaced the run, and is redone."""
    home = run_dir.parent.parent if run_dir.parent.name == DROP_IN_FOLDER else run_dir
    for unfinished in run_dir.glob(".earlier-*.part"):
        shutil.rmtree(unfinished, ignore_errors=True)
    places = (home / f"earlier-{number}" for number in itertools.count(1))
    last = None
    while (place := next(places)).exists():
        last = place
    is_redone = last and (last / FILE_NAME).is_file() and Index(last / FILE_NAME).outline().run_id == run_id
    return last if last and is_redone else place


def copy_as_fork(
    source: str | os.PathLike[str], target: str | os.PathLike[str], step: int | None, axis: str
) -> Path:
    parent, fork = located(source), located(target)
    check_is_a_run(parent)
    if fork.exists() and (not fork.is_dir() or any(fork.iterdir())):
        raise RunExistsError(f"{fork} is in use: a fork needs a new or empty folder")
    outline, untaken = guests.untaken(parent, Index(parent / FILE_NAME).outline, lambda *span: None)
    if (parent_id := outline.run_id) is None:
        raise JournalError(f"{parent} has no history yet")
    batches: copying.Batches = itertools.chain(
        kept_in_place(parent / FILE_NAME, outline), [(outline.end, untaken)]
    )
    last = _last_step(outline, checked_name(axis, "an axis"), must_exist=step is not None)
    closed = (
        ending if isinstance(ending := last_opening(outline), Closed) else Closed(time.time(), "interrupted")
    )
    if step is not None:
        last = min(checked_step(step), last)
        batches = _up_to(batches, checked_step(step), axis, SCRIPT_ROWS in outline.courses.by_counter)
        closed = replace(closed, run_status="interrupted")
    origin = StartedFrom(time.time(), parent_id, utf8(str(parent)), last, True)
    with copying.new_folder(fork) as folder:
        copying.copy_history(parent, folder, batches, own_notes(outline), token_hex(6))
        copying.add_notes(folder, [origin, closed, *_local_subscribers(outline)])
        for path in itertools.chain.from_iterable(map(parent.glob, _BESIDE_THE_JOURNAL)):
            if not path.is_symlink():
                shutil.copyfile(path, folder / path.name)
    return fork


def _last_step(outline: Outline, axis: str, *, must_exist: bool) -> int:
    found = {
        (shown_axis(counter), step)
        for stretch in outline.stretches
        for counter, step in stretch.steps.items()
    }
    if must_exist and axis not in (axes := sorted({each for each, _ in found})):
        raise JournalError(f"the run has no axis {axis!r}. {did_you_mean(axis, axes)}")
    by_counter = outline.courses.by_counter
    courses = by_counter.get(SCRIPT_ROWS if axis == "step" else axis) or by_counter.get(axis, {})
    ends = [course.last for course in courses.values()] or [step for each, step in found if each == axis]
    return max(ends, default=0)


def _up_to(batches: copying.Batches, last: int, axis: str, has_script_rows: bool) -> copying.Batches:
    """What lies on no axis, or on another, is kept until the run first goes past `last`."""
    leading = SCRIPT_ROWS if has_script_rows and axis == "step" else axis
    is_past = False

    def kept(records: Iterable[Record | None]) -> Iterator[Record | None]:
        nonlocal is_past
        for record in records:
            if record is None:
                yield None
                continue
            is_early = shown_axis(record.counter or "") == axis and (record.step or 0) <= last
            if record.counter == leading:
                is_past |= not is_early and record.guest is None
                yield record if is_early else None
            else:
                is_kept = (is_early or not is_past) and not has_results(record)
                yield record if is_kept else None

    return ((first, list(kept(records))) for first, records in batches)


def _latest_subscribers(outline: Outline) -> list[Subscribed]:
    return list({note.name: note for _, note in outline.all(Subscribed)}.values())


def _local_subscribers(outline: Outline) -> list[Note]:
    """The copy gets their files in its own folder, wherever the run has had them."""
    found: dict[object, Note] = {}
    for note in filter(is_local, _latest_subscribers(outline)):
        options = {name: value for name, value in note.options.items() if name != "dir"}
        found.setdefault((note.backend, options.get("filename")), replace(note, first=0, options=options))
    return list(found.values())
