"""One run."""

from __future__ import annotations

import glob
import itertools
import math
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from busylog._base.files import located
from busylog._base.text import did_you_mean
from busylog._base.warner import Warner
from busylog.errors import JournalError, needs_extra
from busylog.events import Alert, Event, HParams, Status
from busylog.guests import journals as guests
from busylog.journal import format
from busylog.journal.history import Cuts, kept_in_place, kept_records, own_notes
from busylog.journal.index import Index
from busylog.journal.layouts import ECHO_AXIS
from busylog.journal.lock import holder
from busylog.journal.outline import Outline
from busylog.journal.reader import damage_message, scan
from busylog.journal.records import (
    Closed,
    Data,
    Opened,
    Record,
    Rewound,
    Row,
    StartedFrom,
    by_layout,
    partial_name,
    partials_apart,
)
from busylog.reading import hparams, tables
from busylog.reading.attempts import Attempt, attempts_in
from busylog.reading.labels import labels_of
from busylog.reading.restore import is_whole, show_script_rows, to_event
from busylog.reading.things import Things

if TYPE_CHECKING:
    import pandas

    from busylog.journal.summary import AllSeries, Series

DROP_IN_FOLDER = ".busylog"
"""Where the drop-in `SummaryWriter` keeps its journals."""


@dataclass(frozen=True)
class MetricSummary:
    """One metric in brief, on the first axis that it was logged on.

    Attributes:
        axis: That axis.
        count: How many values it has.
        last: The last value.
        last_step: The step of the last value.
        min: The lowest value, leaving out NaN.
        min_step: The first step with that value, or None if all are NaN.
        max: The highest value, leaving out NaN.
        max_step: The first step with that value, or None if all are NaN.
        first_bad_step: The first step with a NaN or an infinity, or None.
    """

    axis: str
    count: int
    last: float
    last_step: int
    min: float
    min_step: int | None
    max: float
    max_step: int | None
    first_bad_step: int | None


def read(run_dir: str | os.PathLike[str]) -> RunReader:
    """Opens a run for reading, whether it is live or has ended.

    Args:
        run_dir: The run's folder.

    Raises:
        JournalError: The folder holds no run, or one in a newer format.
    """
    return RunReader(run_dir)


def check_is_a_run(run_dir: Path) -> None:
    if not (path := run_dir / format.FILE_NAME).is_file():
        places = ("*", f"{DROP_IN_FOLDER}/*")
        inside = sorted(path for at in places for path in run_dir.glob(f"{at}/{format.FILE_NAME}"))
        inside += sorted(run_dir.parent.glob(f"{glob.escape(run_dir.name)}@*/{format.FILE_NAME}"))  # NAME@ID
        hint = f". There is one in {inside[0].parent}" if inside else ""
        why = f"it has no {format.FILE_NAME}" if run_dir.is_dir() else "there is no such folder"
        raise JournalError(f"{run_dir} is not a busylog run: {why}{hint}")
    next(scan(path), None)  # It raises for a file that is foreign or too new.


def last_opening(outline: Outline) -> Opened | Closed | None:
    return next((note for _, note in reversed(outline.notes) if isinstance(note, Opened | Closed)), None)


def last_status(outline: Outline) -> Status:
    last = last_opening(outline)
    return (last.run_status or last.status) if isinstance(last, Closed) else "crashed"


def _status(outline: Outline, is_live: bool) -> Status | Literal["running"]:
    return "running" if is_live and not isinstance(last_opening(outline), Closed) else last_status(outline)


class RunReader:
    """Reads one run. Each call sees the journal as it is then, less what was rewound.

    Only `events`, `scalars` and `to_pandas` read the whole journal. The rest use the run's index, so they are
    as quick for a long run as for a short one.

    Args:
        run_dir: The run's folder.

    Attributes:
        run_dir: The run's folder, as an absolute path.
        damage: The ranges of the journal's bytes that reading has had to skip so far. Each is also warned of.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._set_up(run_dir)
        self._index.outline()

    def _set_up(self, run_dir: str | os.PathLike[str]) -> None:
        self.run_dir = located(run_dir)
        self.damage: list[tuple[int, int]] = []
        self._path = self.run_dir / format.FILE_NAME
        self._warn = Warner()
        check_is_a_run(self.run_dir)
        self._index = Index(self._path, self._on_damage, self._warn)

    def __repr__(self) -> str:
        return f"RunReader({str(self.run_dir)!r})"

    @property
    def id(self) -> str | None:
        """The run's id, which stays the same in every attempt. None if the run was never opened."""
        return self._index.outline().run_id

    @property
    def status(self) -> Status | Literal["running"]:
        """One of "running", "finished", "failed", "interrupted" and "crashed"."""
        is_live = holder(self._path) == "owner"  # Asked first, or a run that closes meanwhile looks crashed.
        return _status(self._index.outline(), is_live)

    @property
    def hparams(self) -> dict[str, Any]:
        """All of the run's `HParams`, merged."""
        return _settings(self._hparams(*self._with_guests(self._index.outline)))[0]

    @property
    def results(self) -> dict[str, float | str]:
        """The final numbers and texts that were given in `HParams(metrics=...)`, by name."""
        return _settings(self._hparams(*self._with_guests(self._index.outline)))[1]

    @property
    def names(self) -> list[str]:
        """The names of all metrics, in the order in which they first came."""
        return list(overview(self).by_name())

    @property
    def summary(self) -> dict[str, MetricSummary]:
        """Each metric's last, lowest and highest value, by name."""
        found: dict[str, MetricSummary] = {}
        for (name, axis), s in overview(self).series.items():
            figures = (s.count, s.last, s.step, s.min, s.min_step, s.max, s.max_step, s.bad_step)
            found.setdefault(name, MetricSummary(axis, *figures))
        return found

    @property
    def attempts(self) -> list[Attempt]:
        """What each attempt ran and how it ended, oldest first."""
        is_running = self.status == "running"
        return attempts_in(self._index.outline(), self.run_dir, is_running)

    @property
    def tags(self) -> tuple[str, ...]:
        """Those from `busylog tag`, and from the drop-in's `init`."""
        return labels_of(self.run_dir, self.id).tags

    @property
    def note(self) -> str:
        """The note from the same places, or ""."""
        return labels_of(self.run_dir, self.id).note

    def table(self, name: str, *, step: int | None = None) -> pandas.DataFrame:
        """Gives a table's rows from all steps. It needs the `pandas` extra.

        The first column is `step`. Then come `rank` and `guest`, if any row is from one.

        Args:
            name: The table's full name.
            step: Keeps only this step's rows, and reads little else.

        Raises:
            JournalError: The run has no such table.
        """
        frame = pandas_for("table").DataFrame(list(tables.rows_of(self._things(), name, step)))
        if "rank" in frame:
            frame["rank"] = frame["rank"].fillna(0).astype(int)
        return frame.reindex(columns=tables.in_order(list(frame.columns) or ["step"]))

    def _things(self) -> Things:
        return Things(self.run_dir, *self._with_guests(self._index.outline), self._on_damage)

    def _repr_html_(self) -> str:
        return drawn_for_a_notebook({self.run_dir.name: self.run_dir})

    def why(self) -> dict[str, Any]:
        """Says why the job died, hung or slowed, as `busylog why --json` does.

        Returns:
            A mapping with these keys.

            - `verdict`: one or two sentences.
            - `kind`: "error", "fault", "memory", "killed", "time limit", "signal", "hang", "slow", "running",
              "finished" or "unknown".
            - `rank` and `host`: the culprit in a job of many ranks, or None.
            - `step` and `line`: where it happened, or None.
            - `extra_seconds`: for "slow", what each step has gained.
            - `evidence`: pairs of a heading and a text. `advice`: what to try.
            - `seconds`: the time spent `training`, `repeated`, `stalled`, `starting`, `down` and `unknown`.
            - `ranks`: each rank's host, step, line, memory and ending, and what it is `doing`.
        """
        from busylog.health.verdict import diagnosis

        is_running = self.status == "running"
        outline = self._index.outline()
        alerts = [event for event in map(self._event, outline.alerts) if isinstance(event, Alert)]
        return diagnosis(self.run_dir, outline, is_running, alerts)

    def events(self, *, script_rows: bool = False) -> Iterator[Event]:
        """Gives every event, in emit order. Media is left out until its file is written.

        Args:
            script_rows: Gives what came from the drop-in's `wandb.log` the counter that it is stored on as
                its
                axis, such as "wandb.log", and its `script_row`.
        """
        for records in self._batches():
            for record in records:
                if (event := self._event(record)) is not None and is_whole(event):
                    if script_rows:
                        show_script_rows(record, event)
                    yield event

    def scalars(
        self, name: str, *, axis: str | None = None, guest: str | None = None
    ) -> list[tuple[int, float]]:
        """Gives a metric's `(step, value)` pairs. Partial ones are among them, and in `name/partial`.

        Args:
            name: The metric's full name. One that the run lacks gives `[]`, with a warning.
            axis: By default the first that it was logged on.
            guest: Keeps only the points from guests of this name.
        """
        points: list[tuple[int, float]] = []
        for rows in map(partials_apart, self._rows()) if name.endswith(partial_name("")) else self._rows():
            rows, readers = rows if guest is None else [row for row in rows if row.guest == guest], {}
            for layout in dict.fromkeys([row.layout for row in rows]):
                if name in layout.names and layout.axis == (axis := axis or layout.axis):
                    readers[layout] = layout.reader_of(name)
            points += [(row.step, readers[row.layout](row.data)[0]) for row in rows if row.layout in readers]
        if not points and (names := self.names) and name not in names:
            self._warn(f"{self.run_dir} has no metric {name!r}. {did_you_mean(name, names)}", name)
        return points

    def to_pandas(self) -> pandas.DataFrame:
        """Gives a row for each scalar. It needs the `pandas` extra.

        The columns are `name`, `axis`, `step`, `value` (float64) and `wall_time`, and `guest` if the run has
        guests.
        """
        import numpy as np

        pandas = pandas_for("to_pandas")
        names: dict[str, int] = {}
        axes: dict[str, int] = {}
        columns: list[list[Any]] = [[np.empty(0, dtype)] for dtype in "iiqddi"]
        sources: dict[str | None, int] = {None: -1}
        for rows in map(partials_apart, self._rows()):
            counts = np.array([len(row.layout.names) for row in rows], np.intp)
            starts, total = counts.cumsum() - counts, counts.sum()
            name_codes, axis_codes, values = (np.empty(total, dtype) for dtype in "iid")
            for layout, places in by_layout(rows).items():
                cells = starts[places][:, None] + np.arange(len(layout.names))
                name_codes[cells] = [names.setdefault(name, len(names)) for name in layout.names]
                axis_codes[cells] = axes.setdefault(layout.axis, len(axes))
                values[cells] = layout.floats(b"".join([rows[at].data for at in places]))
            steps = np.array([row.step for row in rows], np.int64).repeat(counts)
            times = np.array([row.time for row in rows]).repeat(counts)
            guest_codes = np.array([sources.setdefault(row.guest, len(sources) - 1) for row in rows], "i")
            parts = (name_codes, axis_codes, steps, values, times, guest_codes.repeat(counts))
            for column, part in zip(columns, parts, strict=True):
                column.append(part)
        name_codes, axis_codes, steps, values, times, guest_codes = map(np.concatenate, columns)
        table = {
            "name": pandas.Categorical.from_codes(name_codes, list(names)),
            "axis": pandas.Categorical.from_codes(axis_codes, list(axes)),
            "step": steps,
            "value": values,
            "wall_time": times,
        }
        if len(sources) > 1:
            table["guest"] = pandas.Categorical.from_codes(guest_codes, list(sources)[1:])
        return pandas.DataFrame(table)

    def _with_guests(self, outline_now: Callable[[], Outline]) -> tuple[Outline, list[Record]]:
        """An outline, and the records that still lie in guests' journals."""
        return guests.untaken(self.run_dir, outline_now, lambda *span: self._warn(damage_message(*span)))

    def _hparams(self, outline: Outline, untaken: list[Record]) -> list[HParams]:
        records = Cuts(outline.all(Rewound)).kept(outline.hparams)
        records += [record for record in untaken if type(record) is Data and record.traits.is_setting]
        events = map(self._event, records)
        return [event for event in events if isinstance(event, HParams)]

    def _event(self, record: Record) -> Event | None:
        event = to_event(record, self.run_dir / format.MEDIA_FOLDER, is_for_reader=True)
        if event is None:
            self._warn(f"{self._path} holds events that can't be read; they were skipped")
        return event

    def _batches(self) -> Iterator[list[Record]]:
        outline, untaken = self._with_guests(self._index.outline)

        def on_damage(start: int, stop: int) -> None:
            if format.FILE_HEADER_SIZE <= start < outline.size and (start, stop) not in outline.damage:
                self._index.forget()
            self._on_damage(start, stop)

        return itertools.chain(kept_records(self._path, outline, on_damage=on_damage), [untaken])

    def _rows(self) -> Iterator[list[Row]]:
        return ([record for record in records if type(record) is Row] for records in self._batches())

    def _on_damage(self, start: int, stop: int) -> None:
        if (start, stop) not in self.damage:
            self.damage.append((start, stop))
            self._warn(damage_message(self._path, start, stop))


def pandas_for(what: str) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError(needs_extra(what, "pandas")) from None
    return pandas


def drawn_for_a_notebook(folders: dict[str, Path]) -> str:
    """The page is built on readers, so it is looked up by name and only now."""
    return str(pkgutil.resolve_name("busylog.tools.page:for_a_notebook")(folders))


def _settings(events: list[HParams]) -> tuple[dict[str, Any], dict[str, float | str]]:
    merged: dict[str, Any] = {}
    results: dict[str, float | str] = {}
    for event in events:
        merged = hparams.merged(merged, event)
        results.update(event.metrics or {})
    return merged, results


def settings_as_text(records: Iterable[Record]) -> dict[str, str]:
    """The hparams among the records, by path. As text, a NaN equals itself."""
    events = [to_event(record, Path()) for record in records if record.traits.is_setting]
    merged = _settings([event for event in events if isinstance(event, HParams)])[0]
    return {name: repr(value) for name, value in hparams.flattened(merged).items()}


@dataclass
class Overview:
    outline: Outline
    hparams: dict[str, Any]
    results: dict[str, float | str]
    series: AllSeries
    alerts: list[Alert]
    """Only the first few and the last few."""
    alert_count: int

    def steps(self) -> dict[str, int]:
        """Gives, for each axis, the furthest step at which a metric was last logged."""
        found: dict[str, int] = {}
        for (_, axis), series in self.series.items():
            found[axis] = max(series.step, found.get(axis, 0))
        return found

    def started_at(self) -> float:
        return next((note.time for _, note in own_notes(self.outline) if isinstance(note, Opened)), math.inf)

    def parent(self) -> StartedFrom | None:
        notes = reversed(own_notes(self.outline))
        return next((note for _, note in notes if isinstance(note, StartedFrom)), None)

    def by_name(self) -> dict[str, Series]:
        found: dict[str, Series] = {}
        for (name, _), series in self.series.items():
            found.setdefault(name, series)
        return found


def overview(run: RunReader, *, with_detail: bool = True, with_course: bool = True) -> Overview:
    """Sums a run up from its index, or from its whole journal if the index has no summary."""
    from busylog.journal.summary import add_rows

    summary = None

    def outline_now() -> Outline:
        nonlocal summary
        outline, summary = run._index.summary()
        return outline

    outline, untaken = run._with_guests(outline_now)
    found = summary.series(with_detail, with_course) if summary else {}
    for first, records in () if summary else kept_in_place(run._path, outline, on_damage=run._on_damage):
        add_rows(found, first, records, with_detail)
    add_rows(found, outline.end, untaken, with_detail)
    said_first = {name for name, axis in found if axis != ECHO_AXIS}
    found = {key: each for key, each in found.items() if key[1] != ECHO_AXIS or key[0] not in said_first}
    late = [record for record in untaken if type(record) is Data and record.traits.is_alarm]
    alerts = [event for event in map(run._event, outline.alerts + late) if isinstance(event, Alert)]
    return Overview(
        outline, *_settings(run._hparams(outline, untaken)), found, alerts, outline.alert_count + len(late)
    )


def at_a_glance(run_dir: Path, *, with_detail: bool, with_course: bool) -> tuple[RunReader, str, Overview]:
    """Gives a reader, the status and the overview from one reading of the index, for listing many runs."""
    (run := RunReader.__new__(RunReader))._set_up(run_dir)
    is_live = holder(run._path) == "owner"
    found = overview(run, with_detail=with_detail, with_course=with_course)
    return run, _status(found.outline, is_live), found


def has_guests(run: RunReader) -> bool:
    return bool(guests.listed(run.run_dir)) or run._index.outline().has_guests
