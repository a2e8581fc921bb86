"""`busylog.fork`"""

import itertools
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from secrets import token_hex

from msgspec.structs import replace

from busylog._base.files import located
from busylog._base.text import did_you_mean, utf8
from busylog.capture.checks import checked_name, checked_step
from busylog.capture.kinds.alert import subject_of
from busylog.errors import JournalError, RunExistsError
from busylog.guests import journals as guests
from busylog.journal import copying
from busylog.journal.format import FILE_NAME
from busylog.journal.history import kept_in_place, own_notes
from busylog.journal.index import Index
from busylog.journal.layouts import ECHO_AXIS, shown_axis, source_of
from busylog.journal.outline import Outline
from busylog.journal.records import (
    Closed,
    Data,
    Record,
    StartedFrom,
    has_results,
)
from busylog.reading.run import check_is_a_run, last_opening
from busylog.runtime.copies import local_subscribers
from busylog.runtime.replay import update_files

_BESIDE_THE_JOURNAL = ("config*.yaml", "*_marks.jsonl")


def fork(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    step: int | None = None,
    axis: str = "step",
) -> Path:
    """Makes a run that has another's history, media included. It needs nothing of that run afterwards.

    A `Bus` on the fork continues it, and takes the parent's checkpoints as its own.

    Args:
        source: The parent's folder. Its job may be running.
        target: A new or empty folder.
        step: The last step to keep. Other axes are kept as far as they had got by then, and the parent's
            results are left out. By default everything is kept.
        axis: The counter that `step` is on. In a run that goes by a `step_metric`, that is the default.

    Returns:
        The fork's folder, as an absolute path.

    Raises:
        JournalError: `source` holds no run, or has no such axis.
        RunExistsError: `target` is in use.
    """
    parent, fork = located(source), located(target)
    check_is_a_run(parent)
    in_use = RunExistsError(f"{fork} is in use: a fork needs a new or empty folder")
    if fork.exists() and (not fork.is_dir() or any(fork.iterdir())):
        raise in_use
    outline, untaken = guests.untaken(parent, Index(parent / FILE_NAME).outline, lambda *span: None)
    if (parent_id := outline.run_id) is None:
        raise JournalError(f"{parent} has no history yet")
    batches: copying.Batches = itertools.chain(
        kept_in_place(parent / FILE_NAME, outline), [(outline.end, untaken)]
    )
    axis = _in_use(outline, checked_name(axis, "an axis"))
    last = _last_step(outline, axis, must_exist=step is not None)
    closed = (
        ending if isinstance(ending := last_opening(outline), Closed) else Closed(time.time(), "interrupted")
    )
    if step is not None:
        last = min(checked_step(step), last)
        batches = _up_to(batches, checked_step(step), axis, _leading(outline, axis))
        closed = replace(closed, run_status="interrupted")
    origin = StartedFrom(time.time(), parent_id, utf8(str(parent)), last, True)
    with copying.scratch_folder(fork) as folder:
        copying.copy_history(parent, folder, batches, own_notes(outline), token_hex(6))
        copying.add_notes(folder, [origin, closed, *local_subscribers(outline)])
        for path in itertools.chain.from_iterable(map(parent.glob, _BESIDE_THE_JOURNAL)):
            if not path.is_symlink():
                shutil.copyfile(path, folder / path.name)
        if not copying.moved(folder, fork):
            raise in_use
    update_files(fork)
    return fork


def _points_by_counter(outline: Outline) -> Counter[str]:
    curves = outline.courses.by_counter.items()
    return +Counter({counter: sum(each.count for each in by_name.values()) for counter, by_name in curves})


def _in_use(outline: Outline, axis: str) -> str:
    """ "step" stands for the run's main axis if it has no curve of its own."""
    axes = [
        shown_axis(counter) for counter, _ in _points_by_counter(outline).most_common() if source_of(counter)
    ]
    has_own = any(shown_axis(counter) == axis for counter in _points_by_counter(outline))
    return axis if axis != "step" or has_own else next((each for each in axes if each != ECHO_AXIS), axis)


def _leading(outline: Outline, axis: str) -> str:
    """The counter that the axis's steps mostly come from. A script's own comes before the bus's."""
    counters = (counter for counter, _ in _points_by_counter(outline).most_common() if counter != axis)
    return next((counter for counter in counters if shown_axis(counter) == axis), axis)


def _last_step(outline: Outline, axis: str, *, must_exist: bool) -> int:
    found = {
        (shown_axis(counter), step)
        for stretch in outline.stretches
        for counter, step in stretch.steps.items()
    }
    if must_exist and axis not in (axes := sorted({each for each, _ in found})):
        raise JournalError(f"the run has no axis {axis!r}. {did_you_mean(axis, axes)}")
    courses = outline.courses.by_counter.get(_leading(outline, axis), {})
    ends = [course.last for course in courses.values()] or [step for each, step in found if each == axis]
    return max(ends, default=0)


def _is_about(alert: Data, axis: str, last: int) -> bool:
    """Whether it tells of the steps that are kept. One with no step tells of the parent's job."""
    subject = subject_of(alert)
    return subject is not None and (subject[0] != axis or subject[1] <= last)


def _up_to(batches: copying.Batches, last: int, axis: str, leading: str) -> copying.Batches:
    """What lies on no axis, or on another, is kept until the run first goes past `last`."""
    is_past = False

    def kept(records: Iterable[Record | None]) -> Iterator[Record | None]:
        nonlocal is_past
        for record in records:
            if record is None:
                yield None
                continue
            if isinstance(record, Data) and record.traits.is_alarm and not _is_about(record, axis, last):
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
