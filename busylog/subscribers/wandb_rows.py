"""Turns events into W&B's rows, and remembers which events went into which rows."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from busylog import hparams
from busylog.events import Event, HParams, Metrics, Text, Video
from busylog.subscribers.labels import Labels, media_suffix

_RESERVED = frozenset({"_step", "_timestamp", "_runtime", "_wandb"})
_MOST_LANDMARKS = 512


class Landmark(NamedTuple):
    """W&B's rows up to `row` hold the run's first `events` events, the last of which has this time."""

    events: int
    wall_time: float
    row: int


class Sent(msgspec.Struct):
    """What W&B has been given. It is stored with the cursor."""

    id: str = ""
    labels: dict[str, dict[str, str]] = {}
    config: dict[str, Any] = {}
    events: int = 0
    landmarks: list[Landmark] = []


class Rows:
    """Logs to one `wandb.Run`. It never passes `step=`, as W&B drops a row whose step goes back."""

    def __init__(self, run: Any, sent: Sent) -> None:
        self._run, self._sent = run, sent
        self._labels = Labels(sent.labels)
        self._keys: dict[tuple[str, str], str] = {}
        self._next_row: int = 0 if run.offline or run.disabled or run.settings.mode == "shared" else run.step
        if sent.config:
            run.config.update(sent.config, allow_val_change=True)

    def log(self, events: Sequence[Any]) -> None:
        """Adjacent events at one step share a row, as a call costs the same however little it holds."""
        row: dict[str, Any] = {}
        last: Any = None
        count = 0
        for event in events:
            if isinstance(event, HParams):
                self._configure(event)
                continue
            cells = self._cells(event)
            if row and (
                (event.axis, event.step) != (last.axis, last.step) or not row.keys().isdisjoint(cells)
            ):
                self._send(row, last, count)
                row, count = {}, 0
            row.update(cells)
            last, count = event, count + 1
        if row:
            self._send(row, last, count)

    def _send(self, row: dict[str, Any], last: Any, count: int) -> None:
        self._run.log({**row, _axis_key(last.axis): last.step, "_timestamp": last.wall_time})
        sent = self._sent
        sent.events += count
        if len(sent.landmarks) >= _MOST_LANDMARKS:
            del sent.landmarks[1::2]
        sent.landmarks.append(Landmark(sent.events, last.wall_time, self._next_row))
        self._next_row += 1

    def _configure(self, event: HParams) -> None:
        config = hparams.merged(self._sent.config, event)
        changed = event.values if event.name is None else [event.name]
        self._run.config.update({key: config[key] for key in changed}, allow_val_change=True)
        self._sent.config = config
        if event.metrics:
            self._run.summary.update(dict(event.metrics))

    def _cells(self, event: Metrics | Text | Video) -> dict[str, Any]:
        axis = event.axis
        if isinstance(event, Metrics):
            keys = self._keys
            return {
                keys.get((name, axis)) or self._key(name, axis, axis): v for name, v in event.values.items()
            }
        import wandb

        if isinstance(event, Text):
            page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(event.data)}</pre>'
            return {self._key(event.name, axis, media_suffix("text", axis)): wandb.Html(page, inject=False)}
        video = wandb.Video(str(event.data), format=event.data.suffix[1:])
        return {self._key(event.name, axis, media_suffix("video", axis)): video}

    def _key(self, name: str, axis: str, suffix: str) -> str:
        if (name, suffix) not in self._keys:
            step_metric = _axis_key(axis)
            # A star would be read as a pattern, and a file is named after its media's key.
            safe = name.replace("*", "\u2217") if suffix == axis else _file_safe(name)
            key = self._labels.of(name, suffix, _RESERVED | {step_metric}, wanted=safe)
            self._run.define_metric(key, step_metric=step_metric, step_sync=False)
            self._keys[name, suffix] = key
        return self._keys[name, suffix]


def _axis_key(axis: str) -> str:
    return f"{axis}_" if axis in _RESERVED else axis.replace("*", "\u2217")


def _file_safe(name: str) -> str:
    parts = name.replace("*", "\u2217").replace("\0", "_").encode()[:160].decode(errors="ignore").split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def last_intact(landmarks: list[Landmark], history: Iterable[Sequence[Event]]) -> int:
    """How many of the landmarks a rewind has left standing."""
    count = intact = 0
    for events in history:
        on_axes = [event for event in events if not isinstance(event, HParams)]
        for landmark in landmarks[intact:]:
            if landmark.events > count + len(on_axes):
                break
            if on_axes[landmark.events - count - 1].wall_time != landmark.wall_time:
                return intact
            intact += 1
        count += len(on_axes)
    return intact
