"""What `Bus.state_dict` returns. Old checkpoints must load, so each new field has a default."""

import msgspec

from busylog.journal.records import Marked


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
