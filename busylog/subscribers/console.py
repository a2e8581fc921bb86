"""Prints a run's progress as plain lines, a few a minute or a few a second."""

import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TextIO

import click

from busylog import hparams
from busylog.events import Event, HParams, Log, Metrics, Rewind, Text, Video
from busylog.subscribers.base import Subscriber
from busylog.text import printable, short_number
from busylog.warner import terminating

_MOST_FIELDS = 40
_LONGEST_TEXT = 200

Field = tuple[str, str]


class Console(Subscriber):
    """Prints the newest values on each axis at most once in `every` seconds, and at a flush.

    `file` is standard output by default. Lines go above a tqdm bar, and have no colour when piped.
    """

    accepts = (Metrics, Text, Video, HParams, Log, Rewind)

    def __init__(self, *, every: float = 2.0, file: TextIO | None = None) -> None:
        if not every >= 0:
            raise ValueError(f"every must be a number of seconds from 0 up, not {every!r}")
        self.flush_interval = every
        self._printer = Printer(every, file)

    _catches_up = False  # What a killed job never printed is old news.

    def write(self, events: Sequence[Event]) -> None:
        self._printer.write(events)

    def flush(self) -> None:
        self._printer.flush()


class Printer:
    def __init__(self, every: float, file: TextIO | None = None) -> None:
        self._every, self._file = every, file
        self._newest: dict[str, tuple[int, dict[str, float | str]]] = {}
        self._printed_at = -math.inf

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, HParams):
                settings = hparams.flattened(hparams.merged({}, event))
                self._print("hparams", [(name, _shorten(str(value))) for name, value in settings.items()])
                self._print(
                    "final", [(name, short_number(value)) for name, value in (event.metrics or {}).items()]
                )
            elif isinstance(event, Log):
                rank = f"[rank {event.rank}] " if event.rank else ""
                self._show(
                    printable(f"{rank}{logging.getLevelName(event.level)} {event.message}", keep="\n\t")
                )
            elif isinstance(event, Rewind):
                self._newest.clear()
                self._print("rewound", [("to", f"{event.axis} {event.step:,}")])
            elif isinstance(event, Metrics | Text | Video):
                values = self._newest[event.axis][1] if event.axis in self._newest else {}
                if isinstance(event, Metrics):
                    values.update(event.values)
                else:
                    values[event.name] = (
                        repr(_first_line(event.data)) if isinstance(event, Text) else "(video)"
                    )
                self._newest[event.axis] = (event.step or 0, values)
                if not self._every:
                    self.flush()
        if time.monotonic() - self._printed_at >= self._every:
            self.flush()

    def flush(self) -> None:
        for axis, (step, values) in list(self._newest.items()):
            fields = [
                (name, value if isinstance(value, str) else short_number(value))
                for name, value in values.items()
            ]
            self._print(f"{axis} {step:,}", fields)
            self._printed_at = time.monotonic()
            del self._newest[axis]

    def _print(self, heading: str, fields: list[Field]) -> None:
        if len(fields) > _MOST_FIELDS:
            fields = [*fields[:_MOST_FIELDS], ("and", f"{len(fields) - _MOST_FIELDS:,} more")]
        if fields:
            width = shutil.get_terminal_size().columns if self._is_terminal else math.inf
            self._show(
                _lay_out(printable(heading), [(printable(name), printable(v)) for name, v in fields], width)
            )

    @property
    def _is_terminal(self) -> bool:
        file = self._file or sys.stdout
        return file is not None and file.isatty()

    def _show(self, text: str) -> None:
        if (file := self._file or sys.stdout) is None:
            return
        if not self._is_terminal or os.environ.get("NO_COLOR"):
            text = click.unstyle(text)
        encoding = getattr(file, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding) + "\n"
        if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
            # Lifts the bars, and draws them again below.
            with tqdm.external_write_mode(file=file, nolock=terminating.is_set()):
                print(text, end="", file=file, flush=True)
        else:
            print(text, end="", file=file, flush=True)


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def _first_line(text: str) -> str:
    line, _, rest = text.strip().partition("\n")
    return _shorten(line) + " ..." * bool(rest)


def _lay_out(heading: str, fields: list[Field], width: float) -> str:
    """Wraps between fields."""
    text, column = click.style(heading, bold=True), len(heading)
    for name, value in fields:
        length = len(f"  {name} {value}")
        if column + length > width and column > len(heading):
            text += "\n" + " " * len(heading)
            column = len(heading)
        text += f"  {click.style(name, dim=True)} {value}"
        column += length
    return text
