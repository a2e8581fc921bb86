"""The base of the subscribers whose files are views of the journal."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from busylog.errors import SubscriberError
from busylog.events import Event, Rewind
from busylog.subscribers.base import Run, Subscriber


class View(Subscriber, ABC):
    """Its files hold each point once.

    `flush` notes their sizes beside the cursor. If they differ when the run is reopened, the last job died
    between flushes, and they are rebuilt from the journal. So they are after a rewind.
    """

    _backend: ClassVar[str]
    _run: Run
    _folder: Path

    def __init__(self, dir: str | os.PathLike[str] | None = None) -> None:
        self._given_folder = None if dir is None else Path(dir).expanduser().absolute()

    def open(self, run: Run) -> None:
        self._run = run
        folder = self._given_folder or run.dir
        assert folder is not None
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        if not self._resume():
            self._rebuild(run.history())

    def write(self, events: Sequence[Event]) -> None:
        if not events or not isinstance(events[0], Rewind):
            self._repair()
            self._append(events)
        elif self._run.dir is None:
            self._run.warn("can't drop rewound points, as a bus with no folder keeps no journal")
        else:
            self._rebuild(self._run.history())

    def flush(self) -> None:
        self._repair()
        self._sync()

    def _repair(self) -> None:
        """Someone may have removed a file, or saved over it from a spreadsheet."""
        if not self._is_intact():
            self._rebuild(self._run.history())

    @abstractmethod
    def _is_intact(self) -> bool: ...

    @abstractmethod
    def _sync(self) -> None:
        """Puts the files on disk, and their description in the run's state."""

    @abstractmethod
    def _resume(self) -> bool:
        """Takes up the files if they are just as the last `flush` left them."""

    @abstractmethod
    def _rebuild(self, history: Iterable[Sequence[Event]]) -> None:
        """Replaces the files, so that a reader finds the old or the new."""

    @abstractmethod
    def _append(self, events: Sequence[Event]) -> None:
        """Adds all of the events, or none."""

    def _check_folder(self, run_dir: Path | None) -> None:
        if run_dir is None and self._given_folder is None:
            kind = type(self).__name__
            raise SubscriberError(f"{kind} needs a folder: give the bus a run_dir, or pass {kind}(dir=...)")
        self._intended_folder = self._given_folder or run_dir

    def _output(self) -> object:
        return self._backend, self._intended_folder

    def _stored_options(self, run_dir: Path | None) -> tuple[str, dict[str, Any]]:
        folder = self._given_folder
        if folder is None or run_dir is None or folder == run_dir:
            return self._backend, {}
        # Relative where it can be, so that the run folder can move.
        return self._backend, {
            "dir": str(folder.relative_to(run_dir) if folder.is_relative_to(run_dir) else folder)
        }
