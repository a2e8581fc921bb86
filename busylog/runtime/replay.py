"""Opens a run only to deliver what it holds, as `busylog sync` and tidying do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from busylog._base.processes import call_apart
from busylog.journal.records import Subscribed
from busylog.reading.run import last_status
from busylog.reduce.ranks.identity import Ranks
from busylog.runtime import endings
from busylog.runtime.roles import BRIEF_REPLAY, Role
from busylog.runtime.session import DEFAULT_MAX_BYTES, Session
from busylog.subscribers import rebuilding


@contextmanager
def replaying(
    run_dir: Path,
    role: Role,
    timeout: float | None = None,
    wait: Callable[[Session], object] = Session.finish_closing,
) -> Iterator[tuple[Session, dict[str, Subscribed]]]:
    """Gives the session and the subscribers that the run has had. `wait` waits for the close."""
    session = Session(run_dir, Ranks(), DEFAULT_MAX_BYTES, role)
    endings.add(session, None, on_signals=False)
    outline = session.loop.journal.outline
    try:
        yield session, outline.subscribers()
    finally:
        session.begin_closing(last_status(outline), timeout)
        try:
            wait(session)
        finally:
            session.stop()
            endings.remove(session)


def update_files(
    run_dir: Path, on_open: Callable[[], object] = lambda: None, timeout: float | None = None
) -> list[Subscribed]:
    """Brings the run's own files up to date. Returns the subscribers that write elsewhere."""
    with replaying(run_dir, BRIEF_REPLAY, timeout) as (session, known):
        on_open()
        local = {name: note for name, note in known.items() if rebuilding.is_local(note)}
        session.subscribe(*rebuilding.unfinished(run_dir, local)[0])
    return [note for name, note in known.items() if name not in local]


def update_files_apart(run_dir: Path) -> None:
    """In a process of its own, as a long run's files take seconds of the GIL."""
    call_apart(update_files, [run_dir], lambda: None)
