"""The base classes of the subscribers that write files."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast
from zlib import crc32

import msgspec

from busylog._base import files
from busylog._base.text import utf8
from busylog.config.tree import plain
from busylog.errors import SubscriberError, needs_extra
from busylog.events import Event, Metrics, Rewind
from busylog.subscribers.base import History, Run, Subscriber
from busylog.subscribers.mirror import Mirror
from busylog.subscribers.subscription import stored_folder

M = TypeVar("M")

_REMOTE_FLUSH_SECONDS = 30.0
_MARK_SPACING = 256


def checked_filename(filename: object) -> str:
    name = os.fspath(filename) if isinstance(filename, os.PathLike) else filename
    if (
        not isinstance(name, str)
        or name in ("", "..")
        or Path(name).name != name
        or "\0" in name
        or name.endswith(".busylog")
    ):
        raise SubscriberError(f"{filename!r} is not a plain name for a file: give its folder as dir=")
    if utf8(name) != name:
        raise SubscriberError(f"a file's name must be text, and {name!r} has bytes that are not UTF-8")
    return name


class InFolder(Subscriber):
    """A subscriber that writes to a folder. For a URL, it writes locally and uploads the files."""

    _backend: ClassVar[str]
    _may_be_remote = reads_files = False

    def __init__(
        self, dir: str | os.PathLike[str] | None = None, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._url = dir if isinstance(dir, str) and "://" in dir else None
        self._given_folder = None if dir is None or self._url else files.located(dir)
        self._storage_options: dict[str, Any] = plain(storage_options or {})
        if self._url:
            if not self._may_be_remote:
                raise SubscriberError(f"{type(self).__name__} writes only to a local folder, not to a URL")
            try:
                import fsspec

                fsspec.get_filesystem_class(self._url.partition("://")[0])
            except (ImportError, ValueError) as error:
                raise SubscriberError(f"{error}. For S3, {needs_extra('this', 's3')}") from None
            # Use a child process: at exit, an fsspec client's threads stop before the last events go out.
            self.process, self.flush_interval = True, _REMOTE_FLUSH_SECONDS

    def open(self, run: Run) -> None:
        folder = self._given_folder or run.dir
        assert folder is not None
        self._mirror = None
        if self._url:
            folder /= f"remote/{self._backend}-{crc32(self._url.encode()):08x}"
            self._mirror = Mirror(self._url, self._storage_options)
        self._run, self._folder = run, folder
        folder.mkdir(parents=True, exist_ok=True)

    def _push(self, keeps_last: bool = False) -> None:
        if self._mirror is not None:
            self._mirror.push(self._folder, keeps_last=keeps_last)

    def declare_output(self) -> tuple[str, dict[str, Any]]:
        # The journal stores the URL, so leave out any password or token.
        url = self._url and re.sub(r"//[^/]*@", "//", self._url).partition("?")[0]
        options = {name: getattr(self, f"_{name}") for name in self.sync_options if name != "dir"}
        return self._backend, {**options, "dir": url or self._given_folder}


class View(InFolder, ABC, Generic[M]):
    """A subscriber whose files hold each point exactly once, even after a crash or a rewind.

    `flush` stores the files' sizes with the cursor. If the sizes differ when the run is reopened, the last
    attempt died between flushes, and the files are rebuilt. They are also rebuilt after a rewind.

    A mark says how far the files had got at a position in the journal. A rebuild copies the files up to the
    last mark that is still valid, and takes only the rest from the journal.
    """

    write_interval = 1.0
    _mark_type: ClassVar[Any]

    def open(self, run: Run) -> None:
        super().open(run)
        self._marks: list[tuple[int, M]] = self._stored("marks", list[tuple[int, self._mark_type]]) or []  # type: ignore[name-defined]
        """Pairs of a position in the journal and the mark that was taken there, oldest first."""
        self._is_built = self._resume()
        self._repair()

    def write(self, events: Sequence[Event]) -> None:
        if self.takes_rows and Metrics in set(map(type, events)):
            raise SubscriberError(
                f"{type(self).__name__} writes rows, and was given Metrics: set `takes_rows = True` on the "
                "subscriber that wraps it, or on the subclass that overrides `write`"
            )
        if not events or not isinstance(events[0], Rewind):
            self._repair()
            self._append(events)
            self._marks = self._marked(self._marks, events)
        elif self._run.dir is None:
            self._run.warn("can't drop rewound points, as a bus with no folder keeps no journal")
        else:
            unchanged = cast(History, self._run.history()).unchanged_before()
            self._marks = [mark for mark in self._marks if mark[0] <= unchanged]
            self._rebuild()

    def flush(self) -> None:
        self._repair()
        try:
            self._sync()
        except OSError:
            self._is_built = False  # The bytes may be gone, and a second sync would not say so.
            raise
        self._run.state["marks"] = msgspec.to_builtins(self._marks)
        self._push(keeps_last=True)

    def _stored(self, key: str, kind: Any) -> Any:
        """Returns an item of the run's state, or None if it is missing or has another form."""
        try:
            return msgspec.convert(self._run.state.get(key), kind)
        except msgspec.ValidationError:
            return None

    def _repair(self) -> None:
        """Rebuilds the files if they are unfinished, or if someone has removed or saved over one."""
        if not (self._is_built and self._is_intact()):
            self._rebuild()

    def _rebuild(self) -> None:
        self._is_built = False
        marks = self._marks
        position, mark = marks[-1] if marks else (0, None)
        try:
            with self._replacing(mark):
                for events in cast(History, self._run.history()).since(position):
                    self._append(events)
                    marks = self._marked(marks, events)
        except files.Changed:
            self._marks = []
            return self._rebuild()
        self._is_built, self._marks = True, marks

    def _marked(self, marks: list[tuple[int, M]], events: Sequence[Event]) -> list[tuple[int, M]]:
        """Adds a mark if one is due. Old marks thin out, so a rewind's work grows with its distance."""
        if (end := getattr(events, "end", None)) is None:
            return []  # Events came out of turn, so the files no longer match any position.
        if end < (marks[-1][0] if marks else 0) + _MARK_SPACING or (mark := self._mark()) is None:
            return marks
        kept: list[tuple[int, M]] = []
        for each, following in itertools.pairwise([*marks, (end, mark)]):
            if following[0] - (kept[-1][0] if kept else 0) > end - following[0]:
                kept.append(each)
        return [*kept, (end, mark)]

    @abstractmethod
    def _is_intact(self) -> bool: ...

    @abstractmethod
    def _sync(self) -> None:
        """Syncs the files to the disk, and puts their description in the run's state."""

    @abstractmethod
    def _resume(self) -> bool:
        """Loads the files' description, and returns whether the files are as the last `flush` left them."""

    @abstractmethod
    def _mark(self) -> M | None:
        """Returns how far the files have got, with a checksum. The result must never change afterwards."""

    @abstractmethod
    def _replacing(self, mark: M | None) -> AbstractContextManager[None]:
        """Starts new files, which are empty or as they were at `mark`, and swaps them in when the block ends.

        Raises `files.Changed` if the old files no longer begin as they did at `mark`.
        """

    @abstractmethod
    def _append(self, events: Sequence[Event]) -> None:
        """Adds all of the events, or none."""


class NamedView(View[M], ABC):
    """A view whose files have ordinary names, so a file from elsewhere may already be in the way."""

    def __init__(self, filename: str, dir: str | os.PathLike[str] | None) -> None:
        super().__init__(dir)
        self._filename = checked_filename(filename)

    def _claimed(self) -> list[str]:
        """Returns the names of the files that this run has claimed in the folder."""
        if self._place and not (self._owner.exists() and self._owner.read_bytes() == self._run.id.encode()):
            return []
        claimed = self._run.state.get("claimed", {}).get(self._place, [])
        return [name for name in claimed if isinstance(name, str)]

    def _claim(self, name: str) -> Path:
        """Claims a file before it is created, so that a crash can't make it look like someone else's."""
        path = self._folder / name
        if name not in self._claimed():
            if path.exists():
                backups = (
                    path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1)
                )
                backup = path.rename(next(backup for backup in backups if not backup.exists()))
                self._run.warn(f"{path} was not written by this run, so it was moved to {backup.name}")
            self._run.state["claimed"] = {self._place: [*self._claimed(), name]}
            self._run.save_state()
            if self._place:
                self._owner.write_bytes(self._run.id.encode())
        return path

    def _forget_files(self) -> None:
        """Drops the stored sizes before the files are replaced, as new files could match them by chance."""
        if self._run.state.pop("files", None) is not None:
            self._run.save_state()

    @property
    def _place(self) -> str:
        return utf8(stored_folder(self._given_folder, self._run.dir))  # It is a key, never used as a path.

    @property
    def _owner(self) -> Path:
        """The file with the id of the run that last wrote here, for a folder that several runs share."""
        return self._folder / f".{self._filename}.owner"
