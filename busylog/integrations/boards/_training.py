"""Decides which run a writer logs to, and under which names.

A writer joins the open W&B run. With none, the writers that are open together make a run, which lasts until
another training's writer begins.
"""

import os
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet
from zlib import crc32

import busylog
from busylog import Bus, RunLockedError
from busylog._base import intercepting
from busylog._base.warner import logger
from busylog.integrations import _jobs
from busylog.journal.layouts import ECHO_AXIS, own_counter
from busylog.subscribers.tensorboard.board import SOURCE, Board

_MOST_BOARDS = 8
"""Each has a thread that reads all of the run's rows. Further writers write their own files."""
_RANK_0_SECONDS = 30.0
_FILE_SECONDS = 2.0


class Writer(Protocol):
    folder: Path
    is_remote: bool
    purge_step: int | None
    suffix: str

    @property
    def is_at_work(self) -> bool: ...

    def join_the_run(self) -> None: ...


class Route:
    """How one folder's events are logged."""

    def __init__(self, training: "Training", prefix: str) -> None:
        self.training, self.prefix = training, prefix
        self.counter = self.of_copies = own_counter(SOURCE, training.axis)
        self.board: Board | None = None
        """The subscriber that writes the folder. Without one the writer does, and the run gets copies."""
        self.highest_step = 0


class Training:
    def __init__(self, bus: Bus, wandb_run: Any = None, prefix: str = "") -> None:
        self.bus, self.wandb_run, self._prefix, self._pid = bus, wandb_run, prefix, os.getpid()
        self.routes: dict[Path, Route] = {}
        self.members: WeakSet[Writer] = WeakSet()
        self.axis = ECHO_AXIS if wandb_run and not wandb_run._syncs_boards else "step"

    @property
    def is_open(self) -> bool:
        return self.bus._producer().state in ("open", "invited")

    @property
    def is_synced(self) -> bool:
        return self.wandb_run is not None and self.wandb_run._syncs_boards and not self._prefix

    @property
    def is_owned(self) -> bool:
        return self._pid == os.getpid() and bool((session := self.bus._live) and session.run_dir)

    @property
    def is_at_rest(self) -> bool:
        return self.wandb_run is None and self.is_owned and not any(each.is_at_work for each in self.members)

    def route_for(self, writer: Writer, *, writes_itself: bool) -> Route:
        self.members.add(writer)
        if (route := self.routes.get(writer.folder)) is None:
            route = self.routes[writer.folder] = Route(self, self._prefix_for(writer.folder))
            boards = sum(bool(each.board) for each in self.routes.values())
            if self.is_owned and boards < _MOST_BOARDS and not (writes_itself or writer.is_remote):
                self._subscribe(route, writer)
        if writer.purge_step is not None and self.is_owned:
            self.bus.rewind(writer.purge_step, route.counter)
        return route

    def _prefix_for(self, folder: Path) -> str:
        """As W&B does it: the path from where the folders part."""
        given = self.wandb_run and self.wandb_run._boards_root
        root = given if given and folder.is_relative_to(given) else _root_of([folder, *self.routes])
        inside = folder.relative_to(root).as_posix()
        prefix = "" if inside == "." else f"{inside}/"
        if not self.is_owned and not (self._prefix or prefix):
            prefix = f"{folder.name}/"
        while self._prefix + prefix in {each.prefix for each in self.routes.values()}:
            prefix = f"{folder.name}/{prefix}"
        return self._prefix + prefix

    def _subscribe(self, route: Route, writer: Writer) -> None:
        key = f"{crc32(os.fsencode(route.prefix)):08x}"
        route.counter = own_counter(f"{SOURCE} {key}", self.axis)
        options: dict[str, Any] = {"purge_step": writer.purge_step, "suffix": writer.suffix}
        route.board = Board(writer.folder, counter=route.counter, prefix=route.prefix, **options)
        route.board.name = f"SummaryWriter-{key}" if route.prefix else "SummaryWriter"
        self.bus.subscribe(route.board)
        if self.is_synced and (session := self.bus._live):  # W&B can only be sent a file that is there.
            session.undo_at_close[route] = partial(self._wait_for, route.board)

    def _wait_for(self, board: Board) -> None:
        if self.is_owned and (session := self.bus._live):
            session.flush(_FILE_SECONDS, only=board.name)


lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
writers: WeakSet[Writer] = WeakSet()
_present: Training | None = None
_waiting_since: float | None = None


def _root_of(folders: list[Path]) -> Path:
    return Path(os.path.commonpath([*folders, *(each.folder for each in writers if each.is_at_work)]))


def present() -> Training | None:
    return _present if _present and _present.is_open else None


def is_wanted() -> bool:
    """`sync_tensorboard` patches the writers too, but only for as long as its run is open."""
    run = training.wandb_run if (training := present()) else None
    return bool(intercepting.terms() or (run and run._syncs_boards))


def make_way() -> None:
    """A W&B run is about to begin. What writers have logged on their own was another training."""
    with lock:
        if (training := present()) and training.wandb_run is None and training.is_owned:
            training.bus.close()


def begin_with(wandb_run: Any) -> None:
    global _present
    if wandb_run.bus.enabled:
        _present = Training(wandb_run.bus, wandb_run, wandb_run._prefix)
        for writer in list(writers):
            writer.join_the_run()


def for_writer(writer: Writer, step: int | None, has_begun: bool, *, can_wait: bool) -> Training | None:
    """None means not yet. `step` is that of the writer's first point. It `has_begun` at a second step."""
    global _present
    if (training := present()) and training.is_at_rest:
        route = training.routes.get(writer.folder)
        if route is None or (step is not None and step < route.highest_step):
            training.bus.close()
    if training := present():
        return training
    if not (terms := intercepting.terms()):
        return None
    if (parents := busylog.current()).enabled and parents._live is None:
        _present = Training(parents)
    elif rank := _jobs.rank():
        _present = _on_another_rank(writer, terms.home, rank, can_wait)
    elif has_begun or not can_wait or "wandb" not in sys.modules:  # Else `wandb.init` may be about to come.
        _present = _on_its_own(writer, terms.home, "")
    return present()


def _on_another_rank(writer: Writer, home: Path, rank: int, can_wait: bool) -> Training | None:
    global _waiting_since
    from busylog.health.live.onlookers import writers_folder

    _waiting_since = _waiting_since or time.monotonic()
    if (folder := writers_folder(is_last_chance=not can_wait)) is not None:
        return Training(Bus.attach(folder, name=f"rank{rank}"), prefix=f"rank{rank}/")
    if can_wait and time.monotonic() - _waiting_since < _RANK_0_SECONDS:
        return None
    return _on_its_own(writer, home, f"rank{rank}")


def _on_its_own(writer: Writer, home: Path, part: str) -> Training | None:
    """The folder follows from the writer's, so that a job that starts again finds its run."""
    root, runs = _root_of([writer.folder]), home / "runs"
    if root in (home, runs) or home.is_relative_to(root):
        folder = runs / "tensorboard"
    elif root.is_relative_to(home):
        folder = root if root.is_relative_to(runs) else runs / root.relative_to(home)
    else:
        folder = runs / f"{root.name}-{crc32(os.fsencode(root)):08x}"
    try:
        try:
            bus = _jobs.open_bus(folder / part, [])
        except RunLockedError:
            return Training(Bus.attach(folder / part), prefix=f"pid{os.getpid()}/")
    except (busylog.BusylogError, OSError) as error:
        logger.warning("busylog: only TensorBoard gets what goes to %s: %s", writer.folder, error)
        return Training(Bus(None, [], ranks="local", provenance=False))
    bus.capture_output()
    return Training(bus)
