"""What W&B's service has confirmed. The SDK's `log` returns long before, and may never get a row there."""

import glob
import inspect
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from busylog.subscribers.wandb.rows import Sent
from busylog.threads import Lane


def events_on_service(sent: Sent, rows: int) -> int:
    """Rows arrive in order, so their number on the service says how far it got. Drops later landmarks."""
    sent.landmarks[:] = [landmark for landmark in sent.landmarks if landmark.row < rows]
    return max([sent.confirmed, *(landmark.events for landmark in sent.landmarks)])


class Uploads:
    """Artifacts on their way. A thread waits for each, as a wait with a timeout would cancel the upload."""

    def __init__(self, sent: Sent) -> None:
        self._sent, self._lane = sent, Lane("artifacts")
        self._waits: dict[Future[Any], float] = {}

    def add(self, wall_time: float, artifact: Any) -> None:
        self._sent.files.append(wall_time)
        self._waits[self._lane.start(artifact.wait)] = wall_time

    def note_arrivals(self, seconds: float = 0) -> None:
        for done in wait(self._waits, seconds).done:
            wall_time = self._waits.pop(done)
            if done.exception() is None:
                self._sent.files.remove(wall_time)


def upload_media_again(run: Any, folders: list[str], run_dir: Path | None) -> None:
    """A row can arrive before the file that it names."""
    for folder in map(Path, folders):
        is_ours = run_dir is not None and folder.resolve().is_relative_to(run_dir.resolve())
        for path in (folder / "media").rglob("*") if is_ours else ():
            if path.is_file():
                _save(run, path, folder)


def _save(run: Any, path: Path, folder: Path) -> None:
    if "glob" in inspect.signature(run.save).parameters:
        run.save(str(path), base_path=folder, policy="now", glob=False)
    else:  # An older SDK reads both as patterns.
        run.save(glob.escape(str(path)), base_path=glob.escape(str(folder)), policy="now")


def gave_up(run: Any) -> bool:
    """`finish` returns as usual after the service has refused the run's rows. Only the SDK's log tells."""
    log = Path(run.settings.log_internal)
    return log.exists() and b"filestream: fatal error" in log.read_bytes()
