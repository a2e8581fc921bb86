"""Opens and ends the run that a framework's hooks log to. No framework says which hook is its last."""

import glob
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from weakref import ref

from busylog import (
    Bus,
    DeliveryError,
    EventError,
    JournalError,
    ModelWatcher,
    RunLockedError,
    Status,
    Subscriber,
    read,
)

_open: "dict[Bus, ref[FrameworkRun]]" = {}


class FrameworkRun:
    """Holds a bus that opens at first use, and opens again on the same folder if used after `close`."""

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        subscribers: Iterable[Subscriber] | None,
        options: dict[str, Any],
        kind: type[Bus] = Bus,
    ) -> None:
        self.base = _disabled(run_dir, options).run_dir  # Building a disabled bus checks the arguments.
        self._subscribers = None if subscribers is None else list(subscribers)
        self._unused_subscribers: bytes | None = None
        self._options, self._kind = dict(options), kind
        self._if_exists = self._first_if_exists = self._options.pop("if_exists", "resume")
        self._folder = None if self._if_exists == "new" else self.base
        self._bus: Bus | None = None
        self.status: Status | None = None
        self._thread, self._pid = 0, os.getpid()
        self._is_a_copy = self._is_handed_over = False
        self.is_training = self.has_ended = False
        self.watcher: ModelWatcher | None = None

    @property
    def is_open(self) -> bool:
        return self._bus in _open

    @property
    def writes(self) -> bool:
        """Whether this rank is the writer. Asking opens the run."""
        return self.bus.enabled and self.bus._ranks.writes

    @property
    def folder(self) -> Path | None:
        """The run's folder, found without opening it. With `writer="all"`, it holds the ranks' folders."""
        if self._folder is None and self.base is not None:
            self._folder = next(each for each in _numbered(self.base) if not self._holds_a_run(each))
        return self._folder

    def use(self, folder: Path | None) -> None:
        """Continues the run in `folder` from now on, and closes the bus if it is open elsewhere."""
        if folder != self._folder:
            self.close()
        self.learn_folder(folder)

    def learn_folder(self, folder: Path | None) -> None:
        """Notes the folder that the writer has taken, without closing the bus."""
        self._folder, self._if_exists = folder, "resume"

    def hand_over(self) -> None:
        """Lets go of the run, so that a child process can open it."""
        self._is_handed_over |= self.is_open
        self.close()
        if self._if_exists != "error" or not (self.folder and self._holds_a_run(self.folder)):
            self.use(self.folder)

    def start_over(self) -> None:
        """Makes the next opening like the first."""
        self._if_exists, self.status, self.has_ended = self._first_if_exists, None, False
        self._folder = None if self._if_exists == "new" else self.base

    def numbered_folders(self) -> list[Path]:
        """Returns those of the folders `name`, `name-2` and so on that hold runs, in that order."""
        if self.base is None:
            return []
        others = self.base.parent.glob(f"{glob.escape(self.base.name)}-[0-9]*")
        numbered = [each for each in others if each.name.removeprefix(f"{self.base.name}-").isdecimal()]
        numbered.sort(key=lambda each: (len(each.name), each.name))
        return list(filter(self._holds_a_run, [self.base, *numbered]))

    def find(self, run_id: object, *, among_earlier: bool = False) -> bool:
        """Moves to the folder that has this run, which a checkpoint from an older version may name."""
        earlier = self.base.glob("earlier-*") if self.base and among_earlier else ()
        for folder in (*self.numbered_folders(), *earlier):
            with suppress(JournalError):
                if read(self.own_part(folder, 0)).id == run_id:
                    self.use(folder)
                    return True
        return False

    def own_part(self, folder: Path, rank: int) -> Path:
        return folder / f"rank{rank}" if self._options.get("writer") == "all" else folder

    def _holds_a_run(self, folder: Path) -> bool:
        rank = _disabled(None, self._options).rank
        return any(self.own_part(folder, rank).glob("journal.*"))

    @property
    def bus(self) -> Bus:
        return self.open()

    def open(self, **overrides: Any) -> Bus:
        self._thread = threading.get_ident()
        if self._bus is not None and self.is_open:
            return self._bus
        has_parts = self._options.get("writer") == "all"
        folder = self.folder if has_parts else self._folder or self.base
        if self._if_exists == "resume" and folder:
            _close_runs_in(folder)
        if self._bus is None and self._unused_subscribers is None:
            with suppress(Exception):  # An open subscriber can't be pickled, and some never can.
                self._unused_subscribers = pickle.dumps(self._subscribers)
        options = self._options | overrides | {"if_exists": self._if_exists}
        is_a_mere_child = self._is_handed_over and os.getpid() != self._pid and not is_a_rank()
        try:
            if is_a_mere_child and folder:
                bus = self._kind.attach(folder)
            elif self._bus is None:
                bus = self._kind(folder, self._subscribers, **options)
            else:  # References to the old bus go on working, and so do its trackers.
                (bus := self._bus)._reopen(folder, self._subscribers, **options)
        except RunLockedError:
            if not self._is_a_copy or folder is None:
                raise
            bus = self._kind.attach(folder)
        self._bus, _open[bus] = bus, ref(self)
        bus.set_status(self.status)
        if self.writes:  # Only the writer's bus knows which new folder was taken.
            self._folder, self._if_exists = folder if has_parts else bus.run_dir, "resume"
        return bus

    def set_status(self, status: Status | None) -> None:
        self.status = status
        if self._bus is not None:
            self._bus.set_status(status)

    def begin(self) -> None:
        """Starts a training. It counts as failed until `end`, as an exception may be caught out of sight."""
        self.set_status("failed")
        self.is_training, self.has_ended = True, False

    def note_fresh_start(self) -> None:
        """After a hand-over, the folder's run may be just what this script logged before its training."""
        if (session := self.bus._live) and not self._is_handed_over:
            session.loop.order(session.loop.continuity.note_fresh_start)

    def watch(self, model: Any, optimizers: Any, options: dict[str, Any] | None) -> None:
        """Watches the model until the training ends. If `options` is None, nothing is watched."""
        self._stop_watching()
        if options is not None:
            self.watcher = self.bus.watch(model, optimizers, **options)

    def _stop_watching(self) -> None:
        if self.watcher:
            self.watcher.remove()
        self.watcher = None

    def end(self, status: Status | None) -> None:
        """Ends a training. The bus stays open for an evaluation, until another training or the exit."""
        self._stop_watching()
        self.set_status(status)
        self.is_training, self.has_ended = False, True

    def close(self) -> None:
        if self._bus is not None and _open.pop(self._bus, None) is not None:
            self._bus.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_bus": None, "_is_a_copy": True}
        unused = self._unused_subscribers
        return state | {"_subscribers": pickle.loads(unused)} if unused else state


def is_a_rank() -> bool:
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())


def _disabled(run_dir: str | os.PathLike[str] | None, options: dict[str, Any]) -> Bus:
    options = {**options, "enabled": False}
    return Bus(run_dir, **options)


def watch_options(given: bool | Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns the options for `Bus.watch`, or None. It checks them now, before a model is loaded."""
    if given is None or isinstance(given, bool):
        return {} if given else None
    if not isinstance(given, Mapping):
        raise EventError(
            f"watch must be True, or Bus.watch's options as in {{'every': 50}}, not {given!r:.60}"
        )
    model: Any = None
    _disabled(None, {}).watch(model, None, **given)
    return dict(given)


def _numbered(folder: Path) -> Iterator[Path]:
    yield folder
    yield from (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))


def _close_runs_in(folder: Path) -> None:
    for bus, held in list(_open.items()):
        is_there = folder == (run._folder if (run := held()) else bus.run_dir)
        if is_there and _open.pop(bus, None) is not None:
            bus.close()


def close_ended_runs() -> None:
    """Closes the runs that have ended, so that a loop of trials gathers no threads. They reopen if used."""
    for bus, held in list(_open.items()):
        is_over = (run := held()) is None or (run.has_ended and run._thread == threading.get_ident())
        if is_over and _open.pop(bus, None) is not None:
            # The user has been warned of this error, and it must not stop the next training.
            with suppress(DeliveryError):
                bus.close()


def flush_journal(bus: Bus) -> None:
    """Flushes only the journal. A strict bus's error waits for its next `flush`, to spare a checkpoint."""
    with suppress(DeliveryError):
        bus.flush(subscribers=False)


def status_of_present_error() -> Status | None:
    """Returns the status for the exception that is being handled, or None if nothing has gone wrong."""
    if (error := sys.exception()) is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
