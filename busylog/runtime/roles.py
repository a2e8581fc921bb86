"""The ways in which a session can stand to a run's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from busylog.journal.writer import JournalWriter


class Role(NamedTuple):
    logs: bool = True
    """If not, it is a replay: it only delivers, and leaves the run's status alone."""
    is_brief: bool = False
    """An owner waits for such a session to end, where it would refuse to share with any other."""
    own_journal: Callable[[Path, str], JournalWriter] | None = None
    """Opens a journal beside the run's, given the folder and the session. The run's is then left alone."""

    @property
    def is_owner(self) -> bool:
        return self.logs and self.own_journal is None


OWNER, REPLAY, BRIEF_REPLAY = Role(), Role(logs=False), Role(logs=False, is_brief=True)
