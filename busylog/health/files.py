"""Where an attempt's vital signs are kept, and how they are read back.

The writer adds periods to `.pace`, and replaces `.job` with what it has heard from all ranks. While a rank
runs, it also has a file of its own, for what the writer can't hear. That begins with a line of signs, and
faulthandler's dumps follow from `DUMPS_AT` on.
"""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from busylog.health.places import place_of
from busylog.health.signs import Exit, Job, Period, Signs
from busylog.journal.format import FILE_NAME, UNREADABLE

T = TypeVar("T")
PACE, JOB, RANK, EXIT = ".pace", ".job", ".rank", ".exit"
DUMPS_AT = 1 << 17
_LONGEST_DUMPS = 1 << 20
_LONG_SECONDS = 7.0
_FAULT = re.compile(r"Fatal Python error: (.*)")
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?: .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def beside(stem: Path, ending: str) -> Path:
    return stem.with_name(stem.name + ending)


def _decoded(lines: Iterable[bytes], kind: type[T]) -> Iterator[T]:
    """A kill may have torn any of them."""
    decode = msgspec.json.Decoder(kind).decode
    for line in lines:
        with suppress(*UNREADABLE):
            yield decode(line)


def _lines(path: Path) -> list[bytes]:
    with suppress(OSError):
        return path.read_bytes().splitlines()
    return []


def writers_word(stem: Path) -> Job | None:
    return next(_decoded(_lines(beside(stem, JOB)), Job), None)


def exit_of(stem: Path) -> Exit | None:
    return next(_decoded(_lines(beside(stem, EXIT)), Exit), None)


def has_been_given_up(stem: Path) -> bool:
    """Whether the journal has gone on without the signs, as in a folder that was moved."""
    with suppress(OSError):
        return (stem.parents[1] / FILE_NAME).stat().st_mtime > beside(
            stem, JOB
        ).stat().st_mtime + _LONG_SECONDS
    return False


def periods_of(stem: Path, job: Job) -> list[Period]:
    periods = list(_decoded(_lines(beside(stem, PACE)), Period))
    is_new = job.period is not None and not (periods and job.period.start <= periods[-1].start)
    return [*periods, job.period] if job.period and is_new else periods


def own_files(stem: Path) -> list[Path]:
    return list(stem.parent.glob(f"{glob.escape(stem.name)}{RANK}*"))


def with_own_words(job: Job, paths: Iterable[Path]) -> list[Signs]:
    """Adds what these files of ranks' own have to what the writer has heard."""
    ranks = {signs.rank: signs for signs in job.ranks}
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            line = file.readline(DUMPS_AT)
            file.seek(DUMPS_AT)
            dumps = file.read(_LONGEST_DUMPS).decode(errors="replace")
            for own in _decoded([line], Signs):
                ranks[own.rank] = _with_dumps(_newer(own, ranks.get(own.rank), job), dumps)
    return [ranks[rank] for rank in sorted(ranks)]


def _newer(own: Signs, heard: Signs | None, job: Job) -> Signs:
    if heard and heard.time >= own.time:
        return heard
    # Only the rank's own clock is used, where it can be.
    own.silent_for = max(heard.silent_for - (own.time - heard.time) if heard else job.time - own.time, 0)
    return own


def _with_dumps(signs: Signs, dumps: str) -> Signs:
    fault = _FAULT.search(dumps)
    stacks = {
        "current" if fault and title == "Current thread" else int(id, 16): _FRAME.findall(frames)
        for title, id, frames in _THREAD.findall(dumps, fault.end() if fault else 0)
    }
    # A native thread, such as NCCL's, has no stack of Python's.
    if frames := stacks.get("current") or stacks.get(signs.thread):
        place = place_of(tuple((file, int(line), function) for file, line, function in frames))
        signs = msgspec.structs.replace(signs, place=place, is_frozen=not fault)
    return msgspec.structs.replace(signs, fault=fault[1]) if fault else signs
