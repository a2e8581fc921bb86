"""Rows for the drop-in: what the script logs at step N with `wandb.log` goes in W&B's row N.

Once W&B has a row, it takes nothing more for that row or an earlier one. So each row is held for a few
seconds, until late values and those of child processes have come. Events that didn't come from `wandb.log`
are riders (see `riders.py`). They go in the script's rows, or in rows whose numbers the script has skipped,
as when it logs only steps 0, 10 and 20. They never take a number that the script may yet use.
"""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

from busylog._base.failures import Failure
from busylog.events import CHARTED, HParams, Metrics, Status
from busylog.journal.layouts import shown_axis, source_of
from busylog.reading import RunReader
from busylog.subscribers.base import Run
from busylog.subscribers.wandb import offline
from busylog.subscribers.wandb.calls import Calls
from busylog.subscribers.wandb.growing import add_cells
from busylog.subscribers.wandb.kind import SCRIPT_ROWS, WandBCall
from busylog.subscribers.wandb.riders import Place, Point, Riders, Room
from busylog.subscribers.wandb.rows import RESERVED, UNNUMBERED, Landmark, Rows, Sent, is_in_a_row, no_pattern

HOLD_SECONDS = 5.0
FACTS = ("name", "entity", "project", "url")
"""What only W&B knows of a run. The script is told."""
_MOST_HELD = 1000
_SCRIPT = "script"
_AFTER_EARLIER_ROWS = ("define_metric", "log_artifact", "forget")
_OF_ANOTHER_RANK = re.compile("rank[1-9]")
_PLAIN = (int, float, str, list, dict, type(None))


def is_a_point(event: Any) -> bool:
    """Whether an event holds metrics or media."""
    return isinstance(event, CHARTED) and is_in_a_row(event)


def is_the_scripts(event: Any, *, has_counter: bool) -> bool:
    """Whether an event that goes in a row came from `wandb.log`.

    Such events have an axis of their own in each attempt whose `init` call names a "counter". Version 0.2.0
    stored them among the bus's steps, so there they are all but those of guests, timers and the like.
    """
    axis = getattr(event, "axis", SCRIPT_ROWS)  # A `WandBCall` has none.
    if getattr(event, "script_row", None) is not None:
        return True
    if axis == SCRIPT_ROWS or has_counter:
        return axis == SCRIPT_ROWS
    is_the_buss = isinstance(event, Metrics) and (event.detail or event.span or event.note is not None)
    return axis == "step" and event.guest is None and not is_the_buss


def row_of(event: Any) -> int:
    """The number of the row that one of the script's events is in."""
    return int(event.step if (row := getattr(event, "script_row", None)) is None else row)


def _is_only_ours(event: Any) -> bool:
    """Whether it is a TensorBoard writer's that isn't synced, or busylog's copy of something that W&B has."""
    return bool(source_of(getattr(event, "axis", ""))) and event.script_row is None


@dataclass
class _Row:
    """A row of the script's that is being held. It may be sent from the monotonic time `due`."""

    first: Place
    last: Place
    cells: dict[str, Any] = field(default_factory=dict)
    due: float = 0.0
    is_committed: bool = False


class ScriptedRows(Rows):
    def __init__(
        self, wandb_run: Any, sent: Sent, run: Run, on_artifact: Callable[..., None] | None, started_at: float
    ) -> None:
        super().__init__(wandb_run, sent, {}, run.warn, on_artifact)
        self._emit = run.emit
        self._started_at = started_at
        """Events from before this time are an earlier attempt's, and are being read from the journal."""
        self._calls = Calls(wandb_run, sent, run, on_artifact)
        self._is_numbered = self._next_row != UNNUMBERED
        self._first_row = 0
        """How many rows W&B had when this attempt began."""
        if self._is_numbered:
            self._first_row = sent.next_row = self._next_row
        elif wandb_run.offline:  # `wandb sync` would give a row that is sent twice a new number.
            self._first_row = offline.rows_kept(wandb_run)
        self._open_row = self._first_row
        """The lowest row that W&B still takes."""
        self._done_before: set[tuple[type, float]] = set()
        """Events that came before an error in their batch. The batch comes again, and they are skipped."""
        self._is_shared = False
        """Whether child processes log too. Their rows may come after later ones."""
        self._axes: dict[str, str] = {}
        """The axis of each column of riders' steps."""
        self.forget_pending()

    def forget_pending(self) -> None:
        self._held: dict[int, _Row] = {}
        self._riders = Riders()
        self._owners_row = 0
        """The newest row of the script's main process. As in the SDK, it can't go back to an earlier one."""
        self._unsent: tuple[int, dict[str, Any]] | None = None
        """The number and cells of a row that the SDK has yet to accept."""

    # Taking events.

    def log(self, events: Sequence[Any]) -> None:
        done: list[tuple[type, float]] = []
        try:
            for event in events:
                if (key := (type(event), event.wall_time)) in self._done_before:
                    self._done_before.remove(key)
                elif is_in_a_row(event):
                    self._place(event, Place(self._sent.events, event.wall_time))
                else:
                    self._take_other(event)
                done.append(key)
                self._sent.events += is_in_a_row(event)
            self._release(time.monotonic())
        except Exception:
            self._done_before.update(done)
            raise

    def _take_other(self, event: Any) -> None:
        if isinstance(event, HParams):
            self._sent.results_set_at |= dict.fromkeys(event.metrics or (), event.wall_time)
        if not isinstance(event, WandBCall):
            super()._take_other(event)
        elif event.method == "init":
            self._begin_attempt(event)
        elif event.method == "shared":
            self._is_shared = True
        else:
            if event.method in _AFTER_EARLIER_ROWS and not self._is_shared:
                self._release(math.inf)  # The SDK must get these after the rows that came before them.
            elif event.method == "summary":
                self._sent.results_set_at |= dict.fromkeys(event.arguments, event.wall_time)
            self._calls.make(event)

    def _begin_attempt(self, init: WandBCall) -> None:
        """If the script `asks`, it is waiting to hear at which step W&B's copy of the run goes on."""
        sent = self._sent
        self._owners_row = 0
        sent.attempt_began = init.wall_time
        if init.arguments.get("counter") == SCRIPT_ROWS:
            since = init.wall_time if sent.events > sent.first else 0.0
            sent.has_counter_since = min(sent.has_counter_since, since)
        if not self._is_numbered or init.wall_time < self._started_at:
            return
        self._emit(WandBCall("started", {name: getattr(self._run, name) for name in FACTS}))
        if init.arguments.get("asks"):
            step = min(self._open_row, sent.lent_from)
            self._emit(WandBCall("found", {"step": step, "config": dict(self._run.config)}))

    def _place(self, event: Any, place: Place) -> None:
        """Holds an event for its row, makes it a rider, or drops it as too late."""
        if _is_only_ours(event):
            return
        step = row_of(event)
        is_live = event.wall_time >= self._started_at
        has_counter = event.wall_time >= self._sent.has_counter_since
        counts_for_itself = _OF_ANOTHER_RANK.match(event.guest or "")
        if isinstance(event, WandBCall) and event.method == "commit":
            if step in self._held:
                self._held[step].is_committed = True
        elif counts_for_itself or not is_the_scripts(event, has_counter=has_counter):
            self._ride(event, place)
        elif step >= self._open_row and (event.guest or step >= self._owners_row):
            self._hold(event, place)
        elif is_live and (event.guest or step >= self._sent.lent_from):
            self._ride(event, place)  # A child was late for its row, or a sync has used the number.
        elif is_live or step >= self._first_row:  # Else W&B has it already.
            advice = (
                "That is expected after a resume from an older checkpoint"
                if step < self._first_row or self.was_rewound
                else "To chart a second counter, log it and name it in define_metric(step_metric=...)"
            )
            self._warn(f"W&B ignores steps below its highest one, but the journal has them. {advice}")

    def _hold(self, event: Any, place: Place) -> None:
        cells = {self._scripts_key(name): value for name, value in self._calls.cells_of(event).items()}
        row = self._held.setdefault(row_of(event), _Row(place, place))
        add_cells(row.cells, cells)
        row.last, row.due = place, time.monotonic() + HOLD_SECONDS
        if event.guest is None:
            self._owners_row = row_of(event)

    def _ride(self, event: Any, place: Place) -> None:
        axis = shown_axis(getattr(event, "axis", "step"))
        columns = self._sent.columns.setdefault(axis, {})
        is_timer = isinstance(event, Metrics) and event.span is not None
        for name, value in self._calls.cells_of(event).items():
            if name not in columns:  # Each process is at a step of its own, so each needs a column for it.
                columns[name] = self._labels.of(f"busylog/{axis}", f"of_{event.guest or 'owner'}")
            self._axes[columns[name]] = axis
            if place.wall_time <= self.seated_before.get(f"{axis} {name}", -math.inf):
                continue
            self._riders.add(columns[name], name, Point(place, place, event.step, value), is_timer=is_timer)

    # Names. The script's stay as they are, and a rider's gets a suffix if it is taken.

    def _scripts_key(self, name: str) -> str:
        if (name, _SCRIPT) not in self._keys:
            if name not in self._sent.labels.get(_SCRIPT, ()) and self._labels.free(name):  # From a rider.
                self._keys = {each: key for each, key in self._keys.items() if key != name}
                self._run.define_metric(no_pattern(name), overwrite=True)
            self._keys[name, _SCRIPT] = self._labels.of(name, _SCRIPT, RESERVED - {"_timestamp"})
        return self._keys[name, _SCRIPT]

    def _riders_key(self, name: str, column: str) -> str:
        if (name, column) not in self._keys:
            key = self._labels.of(name, self._axes[column], RESERVED, wanted=no_pattern(name))
            self._run.define_metric(key, step_metric=column, step_sync=False)
            self._keys[name, column] = key
        return self._keys[name, column]

    # Sending rows.

    def tick(self) -> None:
        self._release(time.monotonic())

    def _release(self, now: float, *, is_final: bool = False) -> None:
        """Sends the rows that are complete and due by `now`. Riders fill the skipped rows between them."""
        self._send_unsent()
        numbers = sorted(self._held)
        ready = 0
        for number in numbers:
            row = self._held[number]
            is_complete = row.is_committed or number != numbers[-1]
            if not (is_final or (is_complete and row.due <= now) or len(numbers) - ready > _MOST_HELD):
                break
            ready += 1
        if not ready:
            return
        rows = [self._held[number] for number in numbers]
        last_number, last_ends = numbers[ready - 1], max(row.last.number for row in rows[:ready])
        # For each row, the number of the oldest event that it or a later row holds.
        begins = [*accumulate((row.first.number for row in reversed(rows)), min, initial=math.inf)][::-1]
        for at, number in enumerate(numbers[:ready]):
            for skipped in range(max(self._open_row, self._sent.next_row), number):
                room = Room(last_number - skipped + 1, rows[at].last.number, last_ends, now == math.inf)
                if not self._send_row(skipped, None, room, begins[at]):
                    break
            room = Room(last_number - number + 1, begins[at + 1], last_ends, now == math.inf)
            self._sent.lent_from = UNNUMBERED
            self._send_row(number, self._held.pop(number), room, begins[at + 1])

    def _send_row(self, number: int, row: _Row | None, room: Room, held_from: float) -> bool:
        """Returns False if the row would be empty. `held_from` is the oldest event that is still held."""
        cells: dict[str, Any] = {}
        places = [row.last] if row else []
        for column, name, point in self._riders.take(room):
            cells |= {self._riders_key(name, column): point.value, column: point.step}
            places.append(point.last)
            self._sent.seated[f"{self._axes[column]} {name}"] = point.last.wall_time
        if not places:
            return False
        self._unsent = number, {"_timestamp": places[0].wall_time, **cells, **(row.cells if row else {})}
        self._open_row = number + 1
        self._sent.next_row = max(self._sent.next_row, self._open_row)
        self._note_row(number, max(places), held_from)
        self._send_unsent()
        # The SDK has copied the row to the summary, perhaps over values that the script set since.
        set_at = self._sent.results_set_at
        if row and (later := [name for name in row.cells if set_at.get(name, 0) > row.last.wall_time]):
            self._run.summary.update({name: self._sent.results[name] for name in later})
        return True

    def _send_unsent(self) -> None:
        if self._unsent is None:
            return
        number, cells = self._unsent
        try:
            self._increments.log(self._run, cells, step=number, commit=True)
        except Exception as error:
            plain = {key: value for key, value in cells.items() if isinstance(value, _PLAIN)}
            if (failure := Failure.of(error)).is_outage or len(plain) == len(cells):
                raise
            self._warn(f"the SDK refused the media {sorted(cells.keys() - plain.keys())} ({failure.message})")
            self._run.log(plain, step=number, commit=True)
        self._unsent = None

    def _note_row(self, number: int, newest: Place, held_from: float) -> None:
        events, wall_time = newest.number + 1, newest.wall_time
        if self._sent.landmarks and (before := self._sent.landmarks[-1]).events > events:
            events, wall_time = before.events, before.wall_time
        waiting = self._riders.oldest()
        whole = int(min(events, held_from, waiting.number if waiting else events))
        self._sent.add_landmark(
            Landmark(events, wall_time, number if self._is_numbered else UNNUMBERED, whole)
        )

    def add_landmark(self, wall_time: float) -> None:
        row = self._open_row - 1 if self._is_numbered else UNNUMBERED
        self._sent.add_landmark(Landmark(self._sent.events, wall_time, row))

    def flush(self) -> None:
        places = [self._riders.oldest(), *(row.first for row in self._held.values())]
        self._sent.pending = min(filter(None, places), default=None)

    def finish(self, status: Status) -> None:
        self._release(math.inf, is_final=True)
        if status == "finished" and self._sent.attempt_began < self._started_at and self._riders:
            self._use_later_rows()
        if self._riders:
            self._log_the_rest_as_a_table()
        self.flush()
        self._calls.save_files()

    def _use_later_rows(self) -> None:
        """Gives riders new rows. Only a sync of a finished run may, as its script needs no more numbers."""
        self._sent.lent_from = min(self._sent.lent_from, self._sent.next_row)
        while self._riders:
            self._send_row(self._sent.next_row, None, Room(UNNUMBERED, math.inf, 0, False), math.inf)

    def _log_the_rest_as_a_table(self) -> None:
        """Puts the riders that found no row in the summary. They stay pending for the next attempt."""
        import wandb

        points = [(self._riders_key(name, column), point) for column, name, point in self._riders.waiting()]
        rows = [[key, point.step, point.value] for key, point in points if isinstance(point.value, _PLAIN)]
        table = wandb.Table(["name", "step", "value"], rows, allow_mixed_types=True)
        last: dict[str, Any] = {}
        for key, point in points:
            add_cells(last, {key: point.value})
        self._run.summary.update(self._increments.as_the_sdks(last))
        self._run.summary["busylog/after the last row"] = table


def is_a_scripts_run(run: RunReader) -> bool:
    """The drop-in begins with a call. A guest's events may come even before that."""
    own = (event for event in run.events() if event.guest is None)
    return any(isinstance(event, WandBCall) for event in islice(own, 10))
