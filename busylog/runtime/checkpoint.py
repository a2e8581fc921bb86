"""What `Bus.state_dict` returns. Old checkpoints must load, so each new field has a default."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from busylog.journal import legacy
from busylog.journal.format import FILE_NAME, GUESTS_FOLDER
from busylog.journal.history import kept_in_place, position_of
from busylog.journal.index import Index
from busylog.journal.outline import Outline
from busylog.journal.records import Marked, Opened


class Checkpoint(msgspec.Struct):
    run_id: str
    session: str
    number: int
    time: float
    steps: dict[str, int]
    session_start: int | None = None
    """The journal's end when the attempt began."""
    last_steps: dict[str, dict[str, int]] = {}
    """For reduced values and for trackers' averages, the last step given on each axis."""
    run_dir: str | None = None

    @property
    def mark(self) -> Marked:
        return Marked(self.time, self.session, self.number)

    def position_in(self, outline: Outline) -> int | None:
        if self.session_start is None:
            return position_of(self.mark, legacy.session_start(outline.all(Opened), self.time), outline)
        return position_of(self.mark, self.session_start, outline)


def next_steps(run_dir: Path, checkpoint: Checkpoint) -> dict[str, int]:
    """The first step that the trainer logged after a checkpoint, on each axis, if the run has had guests.

    A trainer that logs every tenth step saves at steps that the bus never hears of. A guest's score for that
    checkpoint lies anywhere up to the next logged step.
    """
    found: dict[str, int] = {}
    with suppress(OSError):
        if (run_dir / GUESTS_FOLDER).exists():
            outline = Index(path := run_dir / FILE_NAME).outline()
            start = checkpoint.position_in(outline)
            for _, records in islice(
                kept_in_place(path, outline, outline.end if start is None else start), 4
            ):
                for record in filter(None, records):
                    counter, step = record.counter or "", record.step or 0
                    if record.guest is None and step > checkpoint.steps.get(counter, step):
                        found.setdefault(counter, step)
    return found
