"""Timers and alerts as a timeline, in the Trace Event format that Perfetto opens."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from busylog.cli import layout
from busylog.events import Alert, Metrics
from busylog.reading import RunReader
from busylog.reading.json_lines import json_safe


def write_trace(runs: Mapping[str, RunReader], output: BinaryIO) -> None:
    output.write(b'{"traceEvents": [')
    timeline, separator = _Timeline(), b"\n"
    for label, run in runs.items():
        for item in timeline.items_of(label, run):
            output.write(separator + json.dumps(json_safe(item)).encode())
            separator = b",\n"
    output.write(b"\n]}\n")
    if not timeline.has_timers:
        layout.note("The timeline has no timer. Time a block with bus.timer, and a loader with bus.timed.")


class _Timeline:
    """Each run or guest is a process, with a track for each timer. Every run begins at 0."""

    def __init__(self) -> None:
        self.has_timers = False
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[int, str, int], int] = {}
        self._ends: dict[int, float] = {}

    def items_of(self, label: str, run: RunReader) -> Iterator[dict[str, Any]]:
        zero = next((attempt.start for attempt in run.attempts), 0)
        for event in run.events():
            process = label if event.guest is None else f"{label} [{event.guest}]"
            if isinstance(event, Alert):
                details = {"ph": "i", "s": "p", "name": event.title, "args": {"text": event.text}}
                yield from self._placed(process, "alerts", event.wall_time - zero, 0, details)
            elif isinstance(event, Metrics) and (span := event.span):
                (name, _), *rates = event.values.items()
                details = {"ph": "X", "name": name, "args": {event.axis: event.step, **dict(rates)}}
                self.has_timers = True
                yield from self._placed(process, name, span.start - zero, span.host_seconds, details)
                if span.device_seconds is not None:  # The device's start is unknown, so use the earliest.
                    track = f"{name} (device)"
                    yield from self._placed(
                        process, track, span.start - zero, span.device_seconds, details, queues=True
                    )

    def _placed(
        self,
        process: str,
        track: str,
        start: float,
        seconds: float,
        details: dict[str, Any],
        queues: bool = False,
    ) -> Iterator[dict[str, Any]]:
        if process not in self._processes:
            self._processes[process] = pid = len(self._processes) + 1
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
        pid, lane, start = self._processes[process], 0, round(max(start, 0) * 1e6)
        # Perfetto drops a slice that overlaps another on its track.
        while not queues and self._ends.get(self._tracks.get((pid, track, lane), 0), 0) > start:
            lane += 1
        if (pid, track, lane) not in self._tracks:
            self._tracks[pid, track, lane] = tid = len(self._tracks) + 1000
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}
        start = max(start, self._ends.get(tid := self._tracks[pid, track, lane], 0))
        self._ends[tid] = start + (length := int(seconds * 1e6))
        yield details | {"pid": pid, "tid": tid, "ts": start, "dur": length}
