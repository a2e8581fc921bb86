"""What W&B's service has confirmed. The SDK's `log` returns long before, and may never get a row there."""

import glob
import inspect
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from busylog._base.threads import OwnLane
from busylog.events import Event, File
from busylog.journal.format import IN_TRANSIT
from busylog.subscribers.wandb.artifacts import wait_and_answer
from busylog.subscribers.wandb.rows import Sent

_DELETED = b"previously created and deleted"


def events_on_service(sent: Sent, rows: int) -> int:
    """Gives how many events the service has, from its count of rows, and drops the landmarks past those."""
    sent.landmarks[:] = [landmark for landmark in sent.landmarks if landmark.row < rows]
    return max([sent.confirmed, *(min(each.events, each.whole) for each in sent.landmarks)])


class Uploads:
    """Artifacts on their way. A thread waits for each, as a wait with a timeout would cancel the upload."""

    def __init__(self, sent: Sent, run_dir: Path | None) -> None:
        self._sent, self._run_dir, self._lane = sent, run_dir, OwnLane("artifacts")
        self._waits: dict[Future[Any], tuple[float, Path | None]] = {}

    def kept(self, event: Event) -> Event:
        """Links to the copy of a large file, which the bus may remove before W&B has confirmed it."""
        if not isinstance(event, File) or not (folder := self._folder_for(event.wall_time)):
            return event
        if event.data is None:
            return msgspec.structs.replace(event, data=next(folder.glob("*"), None))
        if event.data.parent.name.endswith(IN_TRANSIT):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                os.link(event.data, folder / event.data.name)
        return event

    def _folder_for(self, wall_time: float) -> Path | None:
        return self._run_dir and self._run_dir / "artifacts" / repr(wall_time)

    def add(self, wall_time: float, artifact: Any, staged: Path | None = None) -> None:
        """`staged` is a folder of copies, which can go once W&B has them."""
        self._sent.files.append(wall_time)
        waiting = (
            self._lane.start(wait_and_answer, artifact, staged) if staged else self._lane.start(artifact.wait)
        )
        self._waits[waiting] = (wall_time, staged or self._folder_for(wall_time))

    def note_arrivals(self, seconds: float = 0) -> None:
        for done in wait(self._waits, seconds).done:
            wall_time, staged = self._waits.pop(done)
            if done.exception() is None:
                self._sent.files.remove(wall_time)
                if staged:
                    shutil.rmtree(staged, ignore_errors=True)
                    staged.with_name(f"{staged.name}.json").unlink(missing_ok=True)


def upload_media_again(run: Any, folders: list[str], run_dir: Path | None) -> None:
    """A row can arrive before the file that it names."""
    for folder in map(Path, folders):
        is_ours = run_dir is not None and folder.resolve().is_relative_to(run_dir.resolve())
        for path in (folder / "media").rglob("*") if is_ours else ():
            if path.is_file():
                save(run, path, folder, "now")


@contextmanager
def quietly() -> Iterator[None]:
    """The SDK tells of each file that it is given, though the script has made no such call."""
    from wandb.errors import term

    before = {name: getattr(term, name, True) for name in ("_show_info", "_show_warnings")}
    vars(term).update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        vars(term).update(before)


@quietly()
def save(run: Any, path: Path, folder: Path, policy: str) -> None:
    if "glob" in inspect.signature(run.save).parameters:
        run.save(str(path), base_path=folder, policy=policy, glob=False)
    else:  # An older SDK reads both as patterns.
        run.save(glob.escape(str(path)), base_path=glob.escape(str(folder)), policy=policy)


def gave_up(run: Any) -> bool:
    """`finish` returns as usual after the service has refused the run's rows. Only the SDK's log tells."""
    log = Path(run.settings.log_internal)
    return log.exists() and b"filestream: fatal error" in log.read_bytes()


def was_deleted(error: Exception, folder: str, run_id: str) -> bool:
    """Whether `init` failed as the run was deleted in W&B. After some answers, only the SDK's log says so."""
    logs = sorted(Path(folder).glob(f"wandb/run-*-{glob.escape(run_id)}/logs/debug-internal.log"))
    return any(_DELETED in text for text in (str(error).encode(), *map(Path.read_bytes, logs[-1:])))
