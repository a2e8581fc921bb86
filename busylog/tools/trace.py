"""Timers and alerts as a timeline, in the Trace Event format that Perfetto opens."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from busylog.events import Alert, Metrics
from busylog.reading import RunReader
from busylog.reading.json_lines import json_safe
from busylog.tools import layout


def write_trace(runs: Mapping[str, RunReader], output: BinaryIO) -> None:
    output.write(b'{"traceEvents": [')
    separator = b"\n"
    for item in _items(runs):
        output.write(separator + json.dumps(json_safe(item)).encode())
        separator = b",\n"
    output.write(b"\n]}\n")


def _items(runs: Mapping[str, RunReader]) -> Iterator[dict[str, Any]]:
    """Each run or guest is a process, with a track for each timer. Every run begins at 0."""
    pids: dict[str, int] = {}
    tids: dict[tuple[int, str, int], int] = {}
    ends: dict[tuple[int, str, int], int] = {}
    has_timers = False

    def place(process: str, track: str, start: float, seconds: float, queues: bool = False) -> dict[str, Any]:
        pid = pids.setdefault(process, len(pids) + 1)
        start = round(max(start, 0) * 1e6)
        lane = 0
        # Perfetto drops a slice that overlaps another on its track.
        while not queues and ends.get((pid, track, lane), 0) > start:
            lane += 1
        key = (pid, track, lane)
        start = max(start, ends.get(key, 0))
        ends[key] = start + int(seconds * 1e6)
        return {
            "pid": pid,
            "tid": tids.setdefault(key, len(tids) + 1000),
            "ts": start,
            "dur": ends[key] - start,
        }

    for label, run in runs.items():
        zero = next((attempt.start for attempt in run.attempts), 0)
        for event in run.events():
            process = label if event.guest is None else f"{label} [{event.guest}]"
            if isinstance(event, Alert):
                item = {"ph": "i", "s": "p", "name": event.title, "args": {"text": event.text}}
                yield item | place(process, "alerts", event.wall_time - zero, 0)
            elif isinstance(event, Metrics) and (span := event.span):
                (name, _), *rates = event.values.items()
                item = {"ph": "X", "name": name, "args": {event.axis: event.step, **dict(rates)}}
                start = span.start - zero
                has_timers = True
                yield item | place(process, name, start, span.host_seconds)
                if span.device_seconds is not None:  # The device's start is unknown, so use the earliest.
                    yield item | place(process, f"{name} (device)", start, span.device_seconds, queues=True)
    for process, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
    for (pid, track, _), tid in tids.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}}
    if not has_timers:
        layout.note("The timeline has no timer. Time a block with bus.timer, and a loader with bus.timed.")
