"""Vital signs of a job whose script builds no bus. Rank 0's run hears a silent session on each other rank."""

import os
import time
from pathlib import Path

from busylog.health.live.vitals import Vitals
from busylog.reduce.ranks.identity import Ranks, find
from busylog.reduce.reducer import GRACE_SECONDS
from busylog.runtime import endings
from busylog.runtime.roles import OWNER
from busylog.runtime.session import DEFAULT_MAX_BYTES, Session

_MEETING_PLACE = "busylog run"
_session: Session | None = None


def loose_ranks() -> Ranks:
    """A scheduler's tasks may be jobs of their own, so they count only once they have a process group."""
    found = find(None, 0, 30)
    if found.world == 1 or found.is_task or found.may_be_alone:
        return Ranks()
    return found._replace(folder=_MEETING_PLACE, line=_MEETING_PLACE, is_loose=True)


def begin_on_this_rank() -> None:
    global _session
    if (ranks := loose_ranks()).rank and (_session is None or _session.state != "open"):
        _session = Session(None, ranks, DEFAULT_MAX_BYTES, OWNER)
        _session.record_provenance()
        endings.add(_session, None)
        _session.loop.add_feature(Vitals(_session))


def writers_folder(*, is_last_chance: bool) -> Path | None:
    """The folder of rank 0's run, once this rank has heard of it and if this machine sees it."""
    if _session is None:
        return None
    mail, until = _session.loop.dispatcher.reducer.mail, time.monotonic() + GRACE_SECONDS
    while is_last_chance and not mail.notice and time.monotonic() < until:
        time.sleep(0.05)
    attempts = Path(os.fsdecode(mail.notice)).parent
    return attempts.parent if mail.notice and attempts.is_dir() else None
