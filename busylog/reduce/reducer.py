"""Turns updates into records, on the bus's thread."""

import time
from collections import defaultdict, deque
from collections.abc import Callable

from busylog._base.text import counted
from busylog._base.warner import Warner
from busylog.journal.records import Data, Record, row_of
from busylog.reduce.futures import Averages, Futures
from busylog.reduce.parts import Part, Result
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.steps import StepSums
from busylog.reduce.timeline import Timeline
from busylog.reduce.windows import Update, WindowEnd, WindowKeys

TRAINER = ""
"""The name of the one producer whose steps are combined over ranks."""
REDUCED, TRACKED = "reduced values", "trackers' averages"
"""The two sorts of value that are written late. Checkpoints hold these words."""
GRACE_SECONDS = 3.0
"""How long to wait for a rank that may not exist."""
_MOST_EARLY_RESULTS = 1000
AddRecord = Callable[[Record | Result], None]
"""Takes a finished record, or a watcher's `Result`, which is not turned into a row here."""


class Mail:
    """Carries a feature's bytes between the ranks, beside their values. Any thread may use it."""

    def __init__(self, world: int) -> None:
        self.outgoing: deque[bytes] = deque(maxlen=4)
        self.incoming: deque[bytes] = deque(maxlen=4 * world)
        """On the rank that combines, what the others have put in `outgoing`."""
        self.notice = b""
        """Set on the rank that combines, and then found here by the others."""


class Reducer:
    """The reducer for a process with no other ranks, where each part is already a whole value."""

    def __init__(
        self, ranks: Ranks, timeline: Timeline, log: AddRecord, warn: Warner, futures: Futures
    ) -> None:
        self.steps: dict[str, StepSums] = defaultdict(lambda: StepSums(self._log_alone, warn))
        self.steps[TRAINER] = StepSums(self._send, warn)
        self.futures, self.mail = futures, Mail(ranks.world)
        self.partial = self.shed = 0
        self._ranks, self._timeline, self._log, self._warn = ranks, timeline, log, warn
        self._keys: defaultdict[tuple[str, str, bool, bool], WindowKeys] = defaultdict(WindowKeys)
        self._awaiting: dict[str, tuple[WindowEnd, float]] = {}
        self._early: dict[str, Result] = {}
        """Trackers' averages that arrived before this rank ended the window."""

    def add(self, source: str, update: Update) -> None:
        if update.window is None:
            self.steps[source].add(update.time, update.axis, update.step, update.highest, update.sums())
        else:
            update.window.apply(update, self._warn)

    def end_window(self, end: WindowEnd) -> None:
        window, part = end.window, end.part
        series = (window.prefix, part.axis, end.has_step, window.is_local)
        part.key = key = repr((*series, *self._keys[series].next(part.step if end.has_step else -1)))
        part.sums, part.seconds = window.totals.sums.copy(), end.seconds()
        part.iterations = max(window.totals.counts.values(), default=0)
        window.apply(end, self._warn)
        self._awaiting[key] = (end, time.monotonic())
        if window.is_local:
            if not self._ranks.writes:
                self._warn("a local tracker is logged only on the writer; elsewhere, use its future")
            self._log_alone(part)
        elif result := self._early.pop(key, None):
            self._warn(
                "this rank emitted a tracker after its deadline, and gets the other ranks' averages. "
                "If ranks can skip an emit, give each emit its step"
            )
            self._answer(key, Averages(result.values, partial=result.partial))
        else:
            self._send(part)

    def add_part(self, part: Part) -> None:
        self._send(part)

    def add_line(self, record: Data) -> None:
        self._log(record)

    def early_rows(self) -> list[Data]:
        """Other ranks' rows that the next rewind must not take."""
        return []

    def tick(self, is_urgent: bool) -> None:
        pass

    async def flush(self, until: float) -> None:
        """Waits, at most until `until`, for values that are on their way to or from other ranks."""

    async def leave(self, has_failed: bool, until: float, leave_by: float) -> None:
        """Flushes, and tells other ranks of the close. They have until `leave_by` to read their averages."""

    def problems(self, after_barrier: bool) -> list[str]:
        return [f"{counted(self.partial, 'event')} had to be logged without some ranks"] * bool(self.partial)

    def close(self) -> None:
        self.futures.stop()

    def _send(self, part: Part) -> None:
        if not self._ranks.writes and part.sums:
            self.shed += 1
            self._warn(
                f"rank {self._ranks.rank}'s averages and reduced values reach no writer, as it is in no job "
                "with one. Call torch.distributed.init_process_group before building the bus"
            )
        self._log_alone(part)

    def _log_alone(self, part: Part) -> None:
        self._log_result(Result.of(part, self._timeline.now))

    def _log_result(self, result: Result) -> None:
        self.partial += result.partial
        if result.is_watched:
            self._log(result)
            return
        values = {result.prefix + name: value for name, value in result.values.items()}
        if result.iterations:
            values.setdefault(result.prefix + "iteration_seconds", result.seconds / result.iterations)
            values.setdefault(result.prefix + "window_seconds", result.seconds)
        note = None if result.key is None else ""
        if result.key in self._awaiting:
            end, _ = self._awaiting[result.key]
            note, values = end.note, values | end.extras
            self._answer(result.key, Averages(result.values, partial=result.partial))
        elif result.key is not None:
            self._early[result.key] = result
            if len(self._early) > _MOST_EARLY_RESULTS:
                del self._early[next(iter(self._early))]
        if values and not self._timeline.was_rewound(result):
            row = row_of(result.time, result.axis, result.step, values)
            row.partial, row.reduced, row.note = result.partial or result.is_short, True, note
            row.before_mark = self._timeline.first_mark_after(result)
            self._log(row)

    def _answer(self, key: str, outcome: Averages | str) -> None:
        self.futures.settle(self._awaiting.pop(key)[0].future, outcome)
