"""Turns events into W&B's rows, and remembers which events went into which rows."""

import html
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from busylog._base.text import matches
from busylog.capture.kinds.alert import titled
from busylog.capture.kinds.log import Log, was_printed
from busylog.events import Alert, Audio, Event, File, Histogram, HParams, Image, Metrics, Status, Table, Text
from busylog.reading import hparams
from busylog.subscribers.labels import Labels, media_suffix, not_finite
from busylog.subscribers.wandb.growing import Added, Increments, add_cells, sdks_table
from busylog.subscribers.wandb.kind import WandBCall
from busylog.subscribers.wandb.riders import Place

RESERVED = frozenset({"_step", "_timestamp", "_runtime", "_wandb"})
_ALERT_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}
_MOST_LANDMARKS = 512
UNNUMBERED = 2**62
"""Stands for the number of a row that the service doesn't know by its number, as in an offline run."""


class Landmark(NamedTuple):
    """Ties one of W&B's rows to a place in the journal, so that a rewind or a resume knows where to go on."""

    events: int
    """How many of the run's events had been sent by then. No later event is in this row or an earlier one."""
    wall_time: float
    """The time of the last of those events. If another event is in its place, a rewind has dropped it."""
    row: int
    whole: int = UNNUMBERED
    """If some of those events were still waiting for a row, how many came before the first that was."""


class Sent(msgspec.Struct):
    """What W&B has been given. It is stored with the cursor. Its counts are of events that go in rows."""

    id: str = ""
    labels: dict[str, dict[str, str]] = {}
    config: dict[str, Any] = {}
    events: int = 0
    thinned: int = 0
    landmarks: list[Landmark] = []
    results: dict[str, Any] = {}
    results_set_at: dict[str, float] = {}
    """When the script last set each name in the summary. An earlier row must not overwrite that."""
    confirmed: int = 0
    """How many events are safe: on the service, or in the SDK's file if the run is offline."""
    folders: list[str] = []
    """The SDK's folder for each online attempt since the last one that was confirmed."""
    files: list[float] = []
    """The wall times of the events whose artifacts have not been confirmed."""
    is_scripted: bool = False
    """Whether the script numbers the rows itself, through the drop-in for `wandb`."""
    definitions: list[dict[str, Any]] = []
    """The arguments of the script's calls to `define_metric`."""
    first: int = 0
    """How many of the events belong to an earlier W&B run of this folder."""
    deleted: list[str] = []
    """The ids of the runs that this one replaces, as they were deleted in W&B."""
    pending: Place | None = None
    """The oldest event that is still waiting for a row. The next attempt reads the journal from there."""
    columns: dict[str, dict[str, str]] = {}
    """For each series of riders, by axis and name, the column that holds its steps. See `riders.py`."""
    seated: dict[str, float] = {}
    """For each series of riders, the time of its newest point that is in a row."""
    next_row: int = 0
    lent_from: int = UNNUMBERED
    """The first row that `busylog sync` added after the script's last one, for riders that were left."""
    attempt_began: float = 0.0
    has_counter_since: float = math.inf
    """Events before this time were stored by version 0.2.0. See `is_the_scripts`."""

    def add_landmark(self, landmark: Landmark) -> None:
        if len(self.landmarks) >= _MOST_LANDMARKS:
            del self.landmarks[1::2]
        self.landmarks.append(landmark)


class Rows:
    """Logs to one `wandb.Run`. It never passes `step=`, as W&B drops a row whose step goes back."""

    def __init__(
        self,
        run: Any,
        sent: Sent,
        summary: Mapping[str, str],
        warn: Callable[[str], None],
        on_artifact: Callable[..., None] | None,
    ) -> None:
        self._run, self._sent, self._summary, self._warn = run, sent, summary, warn
        self._labels, self._on_artifact = Labels(sent.labels), on_artifact
        self.was_rewound, self._increments = False, Increments()
        self.seated_before: dict[str, float] = {}
        """A copy of `Sent.seated` while pending events are read again, so that no rider is sent twice."""
        self._keys: dict[tuple[str, str], str] = {}
        is_numbered = not (run.offline or run.disabled or run.settings.mode == "shared")
        self._next_row: int = run.step if is_numbered else UNNUMBERED
        if sent.config:
            run.config.update(sent.config, allow_val_change=True)

    def log(self, events: Sequence[Any]) -> None:
        """Adjacent events at one step share a row, as a call costs the same however little it holds."""
        row: dict[str, Any] = {}
        last: Any = None
        count = 0
        for event in events:
            if not is_in_a_row(event):
                self._take_other(event)
                continue
            cells = self._cells(event)
            is_taken = any(type(row[key]) is not Added for key in row.keys() & cells)
            if row and (is_taken or (event.axis, event.step) != (last.axis, last.step)):
                self._send(row, last, count)
                row, count = {}, 0
            add_cells(row, cells)
            last = event
            count += 1
        if row:
            self._send(row, last, count)

    def _take_other(self, event: Any) -> None:
        """Handles an event that belongs to the run, and not to a row."""
        if isinstance(event, HParams):
            self._configure(event)
        elif isinstance(event, Alert):
            title = titled(event)[:64]
            self._run.alert(title, event.text[-4096:], _ALERT_LEVELS[event.level], wait_duration=0)
        elif isinstance(event, Log):
            self._write_logs(event)
        else:
            self._keep_file(event)

    def _write_logs(self, event: Log) -> None:
        if was_printed(event) and hasattr(self._run, "write_logs"):
            self._run.write_logs(event.message + "\n")
        elif was_printed(event):  # An older SDK has only the call that its own capture makes.
            self._run._console_raw_callback(event.logger, event.message + "\n")

    def tick(self) -> None:
        """Sends the rows that have been held back for long enough."""

    def flush(self) -> None:
        """Sends what is being held back, or else notes the oldest such event in `Sent.pending`."""

    def forget_pending(self) -> None:
        """Drops what is being held back."""

    def finish(self, status: Status) -> None:
        """Called before the SDK's run ends."""

    def _send(self, row: dict[str, Any], last: Any, count: int) -> None:
        self._increments.log(
            self._run, {**row, _axis_key(last.axis): last.step, "_timestamp": last.wall_time}
        )
        self._next_row += 1
        self._count_sent(count, last.wall_time)

    def _count_sent(self, count: int, wall_time: float) -> None:
        self._sent.events += count
        self.add_landmark(wall_time)

    def add_landmark(self, wall_time: float) -> None:
        self._sent.add_landmark(Landmark(self._sent.events, wall_time, self._next_row - 1))

    def _configure(self, event: HParams) -> None:
        config = hparams.merged(self._sent.config, event)
        changed = event.values if event.name is None else [event.name]
        known = dict(self._run.config)  # The SDK warns of each of a sweep's values that is set again.
        new = {
            key: config[key] for key in changed if key not in known or repr(known[key]) != repr(config[key])
        }
        self._run.config.update(new, allow_val_change=True)
        self._sent.config = config
        if event.metrics:
            self._run.summary.update(dict(event.metrics))
            self._sent.results.update(event.metrics)

    def _cells(self, event: Any) -> dict[str, Any]:
        axis, keys = event.axis, self._keys
        is_metrics = isinstance(event, Metrics)
        values = event.values if is_metrics else not_finite(event) if isinstance(event, Histogram) else {}
        cells = {
            keys.get((name, axis)) or self._key(name, axis, axis): value for name, value in values.items()
        }
        if not is_metrics:
            suffix = media_suffix(type(event).__name__.lower(), axis)
            cells[self._key(event.name, axis, suffix)] = to_wandb(event)
        return cells

    def _keep_file(self, event: File) -> None:
        import wandb

        if event.data is None:
            self._warn(f"the file {event.name!r} has changed, and the run has no copy to send")
            return
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", event.name)[:128]
        artifact = wandb.Artifact(name, event.kind, metadata={event.axis: event.step})
        artifact.add_file(str(event.data), skip_cache=True)
        self._run.log_artifact(artifact, aliases=list(dict.fromkeys(["latest", *event.aliases])))
        if self._on_artifact:
            self._on_artifact(event.wall_time, artifact)

    def _key(self, name: str, axis: str, suffix: str) -> str:
        if (name, suffix) not in self._keys:
            step_metric = _axis_key(axis)
            safe = no_pattern(name) if suffix == axis else _file_safe(name)
            key = self._labels.of(name, suffix, RESERVED | {step_metric}, wanted=safe)
            kept = next((how for pattern, how in self._summary.items() if matches(name, [pattern])), None)
            self._run.define_metric(key, step_metric=step_metric, step_sync=False, summary=kept)
            self._keys[name, suffix] = key
        return self._keys[name, suffix]


def to_wandb(event: Any, **options: Any) -> Any:
    """The SDK's object for a media event. Only a video and a sound take options."""
    import wandb

    if isinstance(event, Text):
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(event.data)}</pre>'
        return wandb.Html(page, inject=False)
    if isinstance(event, Image):
        captions: Any = event.caption or (None,)
        images = [
            wandb.Image(str(path), caption=caption or None)
            for path, caption in zip(event.data, captions, strict=True)
        ]
        return images if len(images) > 1 else images[0]
    if isinstance(event, Audio):
        return wandb.Audio(str(event.data), **options)
    if isinstance(event, Histogram):
        return wandb.Histogram(np_histogram=(event.data.counts, event.data.edges))
    if isinstance(event, Table):
        return Added.of(event) if event.append else sdks_table(event.columns, event.data)
    return wandb.Video(str(event.data), format=event.data.suffix[1:], **options)


def is_in_a_row(event: Event) -> bool:
    if isinstance(event, WandBCall):
        return event.step is not None
    return not isinstance(event, HParams | File | Alert | Log)


def in_rows(events: Sequence[Event]) -> list[Event]:
    return list(filter(is_in_a_row, events))


def _axis_key(axis: str) -> str:
    return f"{axis}_" if axis in RESERVED else no_pattern(axis)


def no_pattern(name: str) -> str:
    """`define_metric` would read a star as a pattern, so it becomes a sign that looks the same."""
    return name.replace("*", "\u2217")


def _file_safe(name: str) -> str:
    """The SDK names a media file after its key."""
    parts = no_pattern(name).replace("\0", "_").encode()[:160].decode(errors="ignore").split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def last_intact(landmarks: list[Landmark], history: Iterable[Sequence[Event]]) -> int:
    """How many of the landmarks a rewind has left standing."""
    count = intact = 0
    for events in history:
        on_axes = in_rows(events)
        for landmark in landmarks[intact:]:
            if landmark.events > count + len(on_axes):
                break
            if on_axes[landmark.events - count - 1].wall_time != landmark.wall_time:
                return intact
            intact += 1
        count += len(on_axes)
    return intact
