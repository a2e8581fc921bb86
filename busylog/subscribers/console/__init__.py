"""Prints a run's progress: throttled lines, and in a terminal a live bar."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from busylog._base.text import counted, printable
from busylog.events import (
    Alert,
    Audio,
    Event,
    File,
    HParams,
    Image,
    Log,
    Metrics,
    Progress,
    Rewind,
    Status,
    Table,
    Text,
    Video,
)
from busylog.journal.records import Row
from busylog.reading import hparams
from busylog.reading.restore import as_metrics
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.console.screen import Screen
from busylog.subscribers.console.text_log import TextLog
from busylog.subscribers.console.wording import Line, Wording, from_guest, log_text
from busylog.subscribers.selection import without_detail


def _worth_showing(events: Sequence[Any]) -> list[Any]:
    """Keeps only each layout's first row, which sets the order of names, and its last, which is printed."""
    # Any other event has a key of its own, and so stays.
    keys = [
        (event.layout, event.guest) if type(event) is Row and event.note is None else at
        for at, event in enumerate(events)
    ]
    places = range(len(events))
    lasts, firsts = dict(zip(keys, places, strict=True)), dict(zip(keys[::-1], places[::-1], strict=True))
    return [events[at] for at in sorted({*firsts.values(), *lasts.values()})]


class Console(Subscriber):
    """Prints the newest metrics, progress, trackers' averages, log lines and alerts.

    It prints up to 40 values on each axis. A terminal gets a live bar for `Progress`, unless it has a tqdm
    bar. A pipe, or the variable `NO_COLOR`, gets no styling. If the bus has a folder, progress, averages, log
    lines and alerts are also kept in `log.txt` by a `TextLog`. Its name in a config is `console`.

    Args:
        every: The least time, in seconds, between two printings of the newest values, or of a phase's
            progress line. A flush also prints the newest values. The default is 2, and 0 prints every event.
        names: The labels to show in place of names, as in `{"train/loss": "loss"}`, in every kind of line.
            A label of None hides the value. By default no name is changed.
        hide: Patterns for the names to leave out, as in `["time/*"]`. By default nothing is hidden.
        file: The text stream to print to. The default is standard output.
    """

    reads_files = False
    accepts: tuple[type[Event], ...] = (
        Alert,
        Metrics,
        Text,
        Video,
        Image,
        Audio,
        Table,
        File,
        HParams,
        Log,
        Progress,
        Rewind,
    )
    takes_rows = True
    catches_up = False  # What an earlier attempt never printed is no longer worth printing.

    def __init__(
        self,
        *,
        every: float = 2.0,
        names: Mapping[str, str | None] | None = None,
        hide: Iterable[str] = (),
        file: TextIO | None = None,
    ) -> None:
        self.flush_interval, self.write_interval = every, min(every, 2.0)
        self._wording, self._screen = Wording(every, names, hide), Screen(file)
        self._newest: dict[tuple[str | None, str], tuple[int, dict[str, float | str]]] = {}
        """For each guest and axis, the newest step and the values that have yet to be printed."""
        self._printed_at = -math.inf
        self._rank = 0

    def declare_companion(self) -> Subscriber:
        return TextLog(every=self._wording.every, names=self._wording.names, hide=self._wording.hide)

    def open(self, run: Run) -> None:
        self._rank, self._warn = run.rank, run.warn

    def write(self, events: Sequence[Any]) -> None:
        wording, screen = self._wording, self._screen
        for event in as_metrics(without_detail(self, _worth_showing(events) if wording.every else events)):
            if isinstance(event, Metrics) and event.note is not None:
                screen.show_line(wording.averages(event))
            elif isinstance(event, Progress):
                for line in wording.progress(event, with_steps=not screen.is_live):
                    screen.show_line(line)
            elif isinstance(event, Log | Alert):
                if (text := log_text(event, self._rank)) is not None:
                    screen.show(text)
            elif isinstance(event, HParams):
                settings = hparams.flattened(hparams.merged({}, event))
                self._print(
                    from_guest(event.guest) + "hparams",
                    {name: str(value) for name, value in settings.items()},
                )
                self._print("final", event.metrics or {})
            elif isinstance(event, Rewind):
                self._newest.clear()
                if not event.is_inferred:  # The bus has said more about that one.
                    self._print("rewound", {"to": f"{event.axis} {event.step:,}"})
            elif isinstance(event, self.accepts) and hasattr(event, "axis"):
                self._note(event)
        if time.monotonic() - self._printed_at >= wording.every:
            self._print_newest()
        screen.draw_bar(wording.newest())

    def flush(self) -> None:
        self._print_newest()
        self._screen.draw_bar(self._wording.newest())

    def close(self, status: Status) -> None:
        for line in self._wording.end_all(with_steps=not self._screen.is_live):
            self._screen.show_line(line)
        self._screen.draw_bar(None)
        if skipped := self._screen.outlet.skipped:
            self._warn(f"{counted(skipped, 'line')} skipped, as the output was not being read")

    def _note(self, event: Any) -> None:
        values = self._newest[key][1] if (key := (event.guest, event.axis)) in self._newest else {}
        if isinstance(event, Metrics):
            values.update(event.values)
        elif isinstance(event, Text):
            line, _, rest = event.data.strip().partition("\n")
            values[event.name] = repr(line + " ..." * bool(rest))
        else:
            values[event.name] = f"({type(event).__name__.lower()})"
        self._newest[key] = (event.step, values)
        if not self._wording.every:
            self._print_newest()

    def _print_newest(self) -> None:
        for (guest, axis), (step, values) in list(self._newest.items()):
            self._print(f"{from_guest(guest)}{axis} {step:,}", values)
            self._printed_at = time.monotonic()
            del self._newest[guest, axis]

    def _print(self, heading: str, values: Mapping[str, Any]) -> None:
        if fields := self._wording.fields(values):
            self._screen.show_line(Line(printable(heading), fields))
