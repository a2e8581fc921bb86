"""Takes the place of the writers' `EventFileWriter`, which is where all that they log ends up."""

import atexit
import glob
import os
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar

from busylog import EventError, HParams, Metrics, Text
from busylog._base.threads import BusThread
from busylog._base.warner import Warner
from busylog.integrations._runs import status_of_present_error
from busylog.integrations.boards import _training
from busylog.integrations.boards._summaries import from_record
from busylog.integrations.boards._training import Route
from busylog.subscribers.tensorboard.board import BoardRecord
from busylog.subscribers.wandb.synced import SYNCED

_ROUTINE_SECONDS = 10.0
_MOST_HELD = 10_000
_BEFORE_QUEUES = 20
_warn = Warner()


class EventWriter:
    libraries_own: ClassVar[Any]
    record_class: ClassVar[Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if _training.is_wanted() and not isinstance(threading.current_thread(), BusThread):
            return super().__new__(cls)
        return cls.libraries_own(*arguments, **options)

    def __init__(
        self, logdir: str, max_queue_size: int = 10, flush_secs: float = 120, filename_suffix: str = ""
    ) -> None:
        self._logdir, self.suffix = logdir, filename_suffix
        self.is_remote = "://" in str(logdir)
        self.folder = Path(os.path.abspath(str(logdir).replace("://", "/")))
        self._arguments = (logdir if self.is_remote else str(self.folder), max_queue_size, flush_secs)
        self.is_closed = self.is_dropped = self._is_a_trial = self._has_logged = False
        self.purge_step: int | None = None
        self._route: Route | None = None
        self._own: Any = None
        """The library's own writer, for as long as no subscriber writes this folder."""
        self._own_file: Path | None = None
        self._pid, self._flushed_at = os.getpid(), -_ROUTINE_SECONDS
        self._first_step: int | None = None
        self._held: deque[Any] = deque(maxlen=_MOST_HELD)
        """Records that it has written itself, and whose run is not known yet."""
        if not self.is_remote:
            self.folder.mkdir(parents=True, exist_ok=True)
        _training.writers.add(self)

    @property
    def is_at_work(self) -> bool:
        return not (self.is_closed or self.is_dropped) and (not self._route or self._route.training.is_open)

    def get_logdir(self) -> str:
        return self._logdir

    def take(self, event: Any, step: int, wall_time: float | None) -> bool:
        """Returns False if the library has to make a record of it after all."""
        route = self._routed(step)
        if route is None or route.board is None or step < 0:
            return False
        try:
            self._emit(route, route.counter, event, step, wall_time)
        except EventError:
            return False
        return True

    def add_event(self, record: Any) -> None:
        if record.file_version:
            return
        if record.HasField("session_log") and record.session_log.status == record.session_log.START:
            self.purge_step = max(record.step, 0)
            self._close_own()  # The next file begins with it.
            return
        events = list(from_record(record))
        if not self._has_logged and events and isinstance(events[0], HParams):  # As `add_hparams` begins one.
            self._is_a_trial = any(self.folder.parent == each.folder for each in _training.writers)
        is_a_point = any(isinstance(each, SYNCED) for each in events)
        route = self._routed(record.step if is_a_point else None)
        if record.summary.value and not events and route and route.training.is_synced:
            _warn("W&B gets sound, curves of precision and the like only in TensorBoard's files, at the end")
        if route and route.board and self._journal(route, record, events):
            return
        self._own_writer().add_event(record)
        if route:
            self._copy(route, record, events)
        elif not self._route:
            self._held.append(record)

    def _journal(self, route: Route, record: Any, events: list[Any]) -> bool:
        """TensorBoard gets the record as it is. Only a number is made anew, and text, which is masked."""
        is_single = len(record.summary.value) == 1 and bool(events) and record.step >= 0
        if is_single and (isinstance(events[0], Text) or record.summary.value[0].HasField("simple_value")):
            whole = events[0]
        else:
            whole = BoardRecord("record", record.SerializeToString())
        try:
            self._emit(route, route.counter, whole, record.step, record.wall_time)
        except EventError:  # It is too large.
            return False
        self._copy(route, record, [each for each in events if each is not whole])
        return True

    def _copy(self, route: Route, record: Any, events: list[Any]) -> None:
        training = route.training
        has_own_hparams = training.wandb_run is None and training.is_owned
        for event in events:
            if self._is_a_trial and has_own_hparams and isinstance(event, Metrics):
                event = HParams({}, metrics=event.values)
            with suppress(EventError):
                if not isinstance(event, HParams):
                    self._emit(route, route.of_copies, event, record.step, record.wall_time)
                elif has_own_hparams and (event.values or event.metrics):
                    training.bus.emit(event)

    def _emit(self, route: Route, counter: str, event: Any, step: int, wall_time: float | None) -> None:
        step, run = max(step, 0), route.training.wandb_run
        event.axis, event.step, event.wall_time, event.prefix = (
            counter,
            step,
            wall_time,
            route.prefix[:-1] or None,
        )
        is_synced = route.training.is_synced and isinstance(event, SYNCED)
        if is_synced:
            event.script_row = run._row_for(route.counter, step)
        route.training.bus.emit(event)
        route.highest_step = max(route.highest_step, step)
        if is_synced and isinstance(event, Metrics):
            run.summary._note(Metrics({route.prefix + name: 0 for name in event.values}))

    def _routed(self, step: int | None, *, can_wait: bool = True) -> Route | None:
        route = self._route
        if route and route.training.is_open and self._pid == os.getpid():
            return route
        with _training.lock:
            if self._pid != os.getpid():  # The parent's thread doesn't write here.
                self._pid, self._own, self._route = os.getpid(), None, None
                self._held.clear()
            if self._route:  # What comes after `wandb.finish` is no training of its own.
                training = _training.present()
            else:
                self._first_step = step if self._first_step is None else self._first_step
                has_begun = step not in (None, self._first_step) or len(self._held) >= _MOST_HELD - 1
                training = _training.for_writer(self, self._first_step, has_begun, can_wait=can_wait)
            self._has_logged = True
            if training is None:
                return None
            self._route = route = training.route_for(self, writes_itself=self._is_a_trial)
            self._join(route)
        return route

    def _join(self, route: Route) -> None:
        training = route.training
        if training.wandb_run is None:
            training.bus.set_status(None)
        elif training.is_synced and not self.is_remote:
            pattern = os.path.join(glob.escape(str(self.folder)), "*tfevents*")
            base = os.path.normpath(self.folder / ("../" * route.prefix.count("/")))
            training.wandb_run.save(pattern, base, "end")
        held = [self._held.popleft() for _ in range(len(self._held))]
        if route.board and training.is_owned:
            self.purge_step = None
            self._close_own()
            for record in held:
                self.add_event(record)
            if held and (path := self._own_file):  # Only what the subscriber writes can be rewound.
                path.unlink(missing_ok=True)
        else:
            for record in held:
                self._copy(route, record, list(from_record(record)))

    def join_the_run(self) -> None:
        if self._held:
            self._routed(None)

    def _own_writer(self) -> Any:
        if self._own is None:
            suffix = f".{token_hex(4)}{self.suffix}"  # tensorboardX's names have no process in them.
            self._own = self.libraries_own(*self._arguments, suffix)
            self._own_file = next(self.folder.glob(f"*{glob.escape(suffix)}"), None)
            Finalize(None, _close_all, exitpriority=_BEFORE_QUEUES)  # A forked child skips `atexit`.
            if self.purge_step is not None:
                self._own.add_event(self.record_class(step=self.purge_step, session_log={"status": "START"}))
                self.purge_step = None if self._route else self.purge_step
        return self._own

    def _close_own(self) -> None:
        own, self._own = self._own, None
        if own is not None and self._pid == os.getpid():
            own.close()

    def flush(self) -> None:
        """Frameworks flush at each log, and that must not wait. A flush that comes out of the blue does."""
        now, last, self._flushed_at = time.monotonic(), self._flushed_at, time.monotonic()
        if self._own is not None:
            self._own.flush()
        if now - last > _ROUTINE_SECONDS:
            self._wait_for_the_file()

    def _wait_for_the_file(self) -> None:
        route = self._route
        if route and route.board and route.training.is_owned and (session := route.training.bus._live):
            session.flush(only=route.board.name)

    def close(self) -> None:
        if self.is_closed:
            return
        if self._held:
            with suppress(RuntimeError):  # Some Pythons can't start a thread at exit.
                self._routed(None, can_wait=False)
        elif not self._has_logged:
            self._own_writer()  # As before, there is a file.
        self.is_closed = True
        self._close_own()
        self._wait_for_the_file()
        if (route := self._route) and route.training.is_at_rest:
            route.training.bus.set_status(status_of_present_error())

    def reopen(self) -> None:
        self.is_closed = False


def _close_all() -> None:
    """A library's own writer has a thread, which the exit would cut short."""
    for writer in list(_training.writers):
        if isinstance(writer, EventWriter) and writer._own is not None:
            writer.close()


atexit.register(_close_all)
