"""Calls a subscriber's own code, on its thread or in its child process, and keeps its cursor."""

import errno
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from inspect import isawaitable, iscoroutinefunction
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from busylog._base.failures import Failure
from busylog._base.threads import OwnLoop
from busylog.events import Event, Metrics, Rewind, Status
from busylog.journal import cursors, format
from busylog.journal.format import Frame
from busylog.journal.history import Cuts, kept_in_place
from busylog.journal.index import Index
from busylog.journal.lock import Claim
from busylog.journal.outline import Outline
from busylog.journal.records import Record, Rewound, Row
from busylog.reading.restore import as_metrics, is_whole, records_in, show_script_rows, to_event
from busylog.report import Report
from busylog.subscribers.base import Batch, History, Run, Subscriber
from busylog.subscribers.curves import Curves
from busylog.subscribers.selection import selector


class Setting(NamedTuple):
    """What a host knows of the run."""

    run_dir: Path | None
    media: Path
    run_id: str
    rank: int
    group: str | None
    cuts: Cuts | None
    """What later rewinds dropped, and so need not be sent."""
    claim: Claim | None
    is_replay: bool
    name: str = ""
    first: int = 0
    needs_folder: bool = True
    """If so, it gets no call once the folder's path leads elsewhere, as to another job's run."""
    starts_anew: bool = False
    split_id: str | None = None
    """The id of the folder's present run, if that has replaced another."""

    @property
    def is_displaced(self) -> bool:
        return self.claim is not None and not self.claim.holds()


DISPLACED = Failure("displaced", "the run's folder was moved, deleted or taken over", is_outage=True)


class Services(NamedTuple):
    """What a host may ask of the bus."""

    emit: Callable[[Event], None]
    stats: Callable[[], Report]
    warn: Callable[..., None]


class Outcome(NamedTuple):
    """The result of one call. After `write`, `position` is the end of what it tried."""

    position: int
    events: int = 0
    missing: int = 0
    failure: Failure | None = None
    url: str | None = None


def _takes_rows(subscriber: Subscriber) -> bool:
    """False if a subclass overrides `write` without setting `takes_rows` again, as it expects `Metrics`."""
    owners = map(vars, (subscriber, *type(subscriber).__mro__))
    return bool(next(own for own in owners if "write" in own or "takes_rows" in own).get("takes_rows"))


class Host:
    """No method raises: a failure is part of the outcome."""

    def __init__(self, subscriber: Subscriber, services: Services) -> None:
        self._subscriber, self._services = subscriber, services
        methods = (subscriber.open, subscriber.write, subscriber.tick, subscriber.flush, subscriber.close)
        self._loop = OwnLoop(type(subscriber).__name__) if any(map(iscoroutinefunction, methods)) else None
        self._select = (lambda events: events) if subscriber.only is None else selector(subscriber.only)
        self._takes_rows, self._takes_metrics = (
            _takes_rows(subscriber),
            issubclass(Metrics, subscriber.accepts),
        )
        self.position = self._history_end = self._furthest = 0
        self._is_rewinding = self._is_abandoned = False
        self._cursor_path: Path | None = None
        self._flushes: deque[tuple[float, int]] = deque()

    def open(self, setting: Setting, position: int) -> Outcome:
        """Starts from the stored cursor or, where no cursors are kept, from `position`."""
        self._setting, cursor = setting, cursors.Cursor(position)
        if setting.is_displaced:
            return Outcome(position, failure=DISPLACED)
        if setting.run_dir and self._subscriber.catches_up:
            self._cursor_path = cursors.path_of(setting.run_dir, setting.name)
            cursor = cursors.load(self._cursor_path) or cursors.Cursor(setting.first)
        self._is_new_run = setting.starts_anew and cursor.split_id != setting.split_id
        if self._is_new_run:
            cursor = cursors.Cursor(setting.first)
        self.position = self._history_end = self._stored = self._opened_at = cursor.position
        self._starts_empty = cursor.position == setting.first and not cursor.state
        self._closed_at, self._set_aside = cursor.position if cursor.closed else None, cursor.set_aside
        self._run = Run(
            dir=setting.run_dir,
            id=(setting.starts_anew and setting.split_id) or setting.run_id,
            name=setting.name,
            rank=setting.rank,
            group=setting.group,
            state=cursor.state,
            emit=self._services.emit,
            stats=self._services.stats,
            warn=lambda message: self._services.warn(f"{setting.name}: {message}"),
            history=lambda: History(self._history, self._unchanged_before),
            save_state=self._store,
        )
        self._curves = None
        if self._subscriber.separates_curves:
            self._curves = Curves(cursor.state, self._subscriber.takes_script_rows)
        return self._call(self._subscriber.open, self._run)

    def write(self, frames: Sequence[Frame], start: int, stop: int, limit: int) -> Outcome:
        """Writes up to `limit` of the events from `start` to `stop`."""
        events, end, missing = self._batch(frames, start, stop, limit)
        self._is_rewinding = bool(events) and isinstance(events[0], Rewind)
        self._history_end = end if self._is_rewinding else max(start, self.position)
        is_in_turn = start == self.position and end >= self._furthest
        count = len(batch := self._as_wanted(events, end if is_in_turn else None))
        outcome = self._call(self._subscriber.write, batch) if batch else self.poll()
        if outcome.failure is None:
            self._furthest = max(end, self._furthest)
            self.position = end if start == self.position else self.position
        return outcome._replace(position=end, events=count, missing=missing)

    def flush(self, position: int, set_aside: list[int] | None = None) -> Outcome:
        """The outcome's position is the stored cursor, which trails `position` by any `cursor_delay`."""
        self.position = self._history_end = position
        self._is_rewinding, self._set_aside = False, self._set_aside if set_aside is None else set_aside
        if (outcome := self._call(self._subscriber.flush)).failure is None:
            now = time.monotonic()
            self._flushes.append((now, position))
            while self._flushes and now - self._flushes[0][0] >= self._subscriber.cursor_delay:
                self._stored = self._flushes.popleft()[1]
            self._store_if_possible()
        return outcome._replace(position=self._stored)

    def close(self, status: Status, flushed: int) -> Outcome:
        """Stores the cursor only if all was flushed. Otherwise `run.state` would be ahead of it."""
        if (
            outcome := self._call(self._subscriber.close, status)
        ).failure is None and flushed == self.position:
            self._stored = self._closed_at = flushed
            self._store_if_possible()
        return outcome._replace(position=self._stored)

    def note_split(self, split_id: str | None) -> Outcome:
        self._setting = self._setting._replace(split_id=split_id)
        return self.poll()

    def tick(self) -> Outcome:
        return self._call(self._subscriber.tick)

    def poll(self) -> Outcome:
        return Outcome(self.position, url=self._run.url)

    def abandon(self) -> None:
        """From any thread. No cursor is stored after this, as the folder may soon have another owner."""
        self._is_abandoned = True
        if self._loop is not None:
            self._loop.stop()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Outcome:
        def call() -> None:
            if isawaitable(result := method(*arguments)):
                self._wait_for(result)

        setting = self._setting
        failure = DISPLACED if setting.needs_folder and setting.is_displaced else Failure.of_call(call)
        if failure and setting.needs_folder and setting.is_displaced:  # The folder went during the call.
            failure = DISPLACED
        return Outcome(self.position, failure=failure, url=self._run.url)

    def _wait_for(self, awaitable: Awaitable[object]) -> None:
        async def wait() -> None:
            await awaitable

        with suppress(RuntimeError):  # Python can't always start a thread at exit.
            self._loop = self._loop or OwnLoop(self._setting.name)
        if self._loop is None:
            anyio.run(wait)
        else:
            self._loop.wait_for(awaitable)

    def _batch(
        self, frames: Sequence[Frame], start: int, stop: int, limit: int
    ) -> tuple[list[Any], int, int]:
        """Returns the events, the position after them, and how many were missing or unreadable.

        A rewind is always alone, and a batch of one always begins at `start`, so a failure has a position.
        """
        events: list[Any] = []
        cuts = self._setting.cuts
        cuts = cuts if cuts and start < cuts.end else None
        end, missing = start, 0
        for frame in frames:
            first = max(frame.first, start)
            records = (records_in(frame) or [])[first - frame.first : max(stop - frame.first, 0)]
            if (
                cuts is None
                and first == end
                and len(events) + len(records) < limit
                and set(map(type, records)) == {Row}
            ):
                events += records if self._takes_metrics else ()  # The usual frame, in one go.
                end += len(records)
                continue
            for position, record in enumerate(records, first):
                is_rewind = isinstance(record, Rewound)
                if (event := self._restored(record)) is None:
                    continue
                wanted = self._accepts(event) and not (
                    cuts and self._is_spared(record, position, start, cuts)
                )
                if wanted and not is_whole(event):
                    continue
                missing += position - end
                if wanted and ((is_rewind and events) or (limit == 1 and position > start)):
                    return events, position, missing
                end = position + 1
                if wanted:
                    events.append(event)
                    if is_rewind or len(events) == limit:
                        return events, end, missing
        return events, stop, missing + stop - end

    def _is_spared(self, record: Record | Rewound, position: int, start: int, cuts: Cuts) -> bool:
        """Whether rewinds that were known before the subscriber opened make the record needless."""
        if position >= cuts.end:
            return False
        if isinstance(record, Rewound):
            return self._starts_empty or start < self._opened_at  # The second is a resending.
        is_the_parents = self._is_new_run and not cuts.beginning
        return (record.traits.is_alarm and is_the_parents) or not cuts.limits_at(position).keep(record)

    def _restored(self, record: Record | Rewound) -> Row | Event | None:
        if type(record) is Row:
            return record
        event = to_event(record, self._setting.media, is_for_reader=not self._subscriber.reads_files)
        if self._subscriber.takes_script_rows:
            show_script_rows(record, event)
        return event

    def _accepts(self, event: object) -> bool:
        return self._takes_metrics if type(event) is Row else isinstance(event, self._subscriber.accepts)

    def _as_wanted(self, events: list[Any], end: int | None, as_rows: bool = True) -> Batch:
        """Applies the subscriber's `only`, and turns rows into `Metrics` unless it takes rows."""
        events = self._select(events)
        if self._curves:
            events = self._curves.apart(events)
        batch = Batch(events if self._takes_rows and as_rows else as_metrics(events))
        if self._subscriber.takes_script_rows:
            for given, made in zip(events, batch, strict=True):
                if type(given) is Row:
                    show_script_rows(given, made)
        batch.end = end
        return batch

    def _outline(self) -> Outline:
        setting = self._setting
        if setting.run_dir is None:
            return Outline()
        if setting.is_displaced:
            raise OSError(errno.ESTALE, DISPLACED.message)
        outline = Index(setting.run_dir / format.FILE_NAME).outline()
        if self._is_rewinding and outline.end < self._history_end:
            raise OSError(errno.ENOSPC, "the journal could not be written as far as the rewind")
        return outline

    def _unchanged_before(self) -> int:
        return self._outline().unchanged_before.get(self._history_end - 1, 0)

    def _history(self, start: int, as_rows: bool) -> Iterator[Batch]:
        if (run_dir := self._setting.run_dir) is None:
            return
        span = max(start, self._setting.first), self._history_end
        for first, records in kept_in_place(run_dir / format.FILE_NAME, self._outline(), *span):
            events = map(self._restored, filter(None, records))
            yield self._as_wanted(
                [each for each in events if self._accepts(each) and is_whole(each)],
                first + len(records),
                as_rows,
            )

    def _store(self) -> None:
        if self._cursor_path and not self._is_abandoned and not self._setting.is_displaced:
            closed = self._stored == self._closed_at
            set_aside = [position for position in self._set_aside if position < self._stored]
            cursors.store(
                self._cursor_path,
                cursors.Cursor(self._stored, closed, self._run.state, set_aside, self._setting.split_id),
            )

    def _store_if_possible(self) -> None:
        try:
            with suppress(OSError):  # An old cursor only means that events come again after a crash.
                self._store()
        except (TypeError, ValueError, OverflowError) as error:
            self._run.warn(f"run.state must be plain data, so the cursor was not stored ({error})")
