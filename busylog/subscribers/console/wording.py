"""What the console and the text log say: the wording of log lines, progress and averages."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from busylog._base.text import duration, matches, printable, short_number
from busylog.errors import SubscriberError
from busylog.events import Alert, Log, Metrics, Progress

DEFAULT_FORMAT = "%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s"
_LEARNING_RATE = re.compile(r"(^|[/_.\-])(lrs?|learning_rate)($|[/_.\-\d])", re.IGNORECASE)
_MOST_FIELDS, _LONGEST_TEXT = 40, 200

Field = tuple[str, str]
"""A name, which may be empty, and a value."""


class Line(NamedTuple):
    heading: str
    fields: list[Field]

    def plain(self) -> str:
        return "  ".join([self.heading, *(f"{name} {value}".lstrip() for name, value in self.fields)])


def _formatted(event: Log, form: str) -> str:
    place = (event.logger, int(event.level), event.file, event.line)
    record = logging.LogRecord(*place, event.message, None, None, event.function)
    record.created, record.msecs, record.rank = event.wall_time, event.wall_time % 1 * 1000, event.rank
    return logging.Formatter(form).format(record)


def check_format(form: str) -> None:
    _formatted(Log("", level=logging.INFO, wall_time=0.0), form)


def from_guest(guest: str | None) -> str:
    return "" if guest is None else f"[{guest}] "


def log_text(event: Log | Alert, own_rank: int) -> str | None:
    if isinstance(event, Alert):
        level = logging.getLevelNamesMapping()[event.level.upper()]
        message = f"Alert: {event.title}. {event.text}".rstrip()
        event = Log(message, level=level, wall_time=event.wall_time, rank=event.rank, guest=event.guest)
    if not (int(event.level) >= logging.INFO if event.shown is None else event.shown):
        return None
    # A line that didn't come through `logging` has no place in the source.
    usual = DEFAULT_FORMAT if event.file else DEFAULT_FORMAT.replace("%(filename)s:%(lineno)d ", "")
    try:
        text = _formatted(event, event.format or usual)
    except (ValueError, TypeError):
        text = _formatted(event, usual)
    rank = f"[rank {event.rank}] " if event.rank != own_rank and "%(rank)" not in event.format else ""
    return printable(from_guest(event.guest) + rank + text.replace("\r\n", "\n"), keep="\n\t")


@dataclass
class _Phase:
    first: Progress
    last: Progress
    shown: Progress | None = None

    @property
    def heading(self) -> str:
        last = self.last
        return printable(from_guest(last.guest) + f"{last.phase} {last.suffix.strip()}".strip()) + (
            "" if last.epoch is None else f"  epoch {last.epoch}"
        )

    @property
    def rate(self) -> float | None:
        seconds, steps = self.last.wall_time - self.first.wall_time, self.last.step - self.first.step
        return steps / seconds if seconds > 0 and steps > 0 else None


class Wording:
    """Words the lines for values, averages and progress, and escapes them so they are safe to print."""

    def __init__(self, every: float, names: Mapping[str, str | None] | None, hide: Iterable[str]) -> None:
        if not every >= 0:
            raise SubscriberError(f"every must be a number of seconds from 0 up, not {every!r}")
        self.every, self.names = every, dict(names or {})
        self.hide = [hide] if isinstance(hide, str) else list(hide)
        self._phases: dict[tuple[str, str], _Phase] = {}

    def fields(self, values: Mapping[str, Any], prefix: str = "") -> list[Field]:
        found = []
        for name, value in values.items():
            short = name.removeprefix(prefix)
            label = self.names.get(name, self.names.get(short, short))
            if label is None or matches(name, self.hide) or matches(short, self.hide):
                continue
            if isinstance(value, str):
                text = value if len(value) <= _LONGEST_TEXT else value[: _LONGEST_TEXT - 3] + "..."
            elif _LEARNING_RATE.search(name):
                text = f"{value:.2e}"
            else:
                text = short_number(value)
            found.append((printable(label), printable(text)))
        surplus = len(found) - _MOST_FIELDS
        return found if surplus <= 0 else [*found[:_MOST_FIELDS], ("and", f"{surplus:,} more")]

    def averages(self, event: Metrics) -> Line:
        """Returns the line for a tracker's averages."""
        values = dict(event.values)
        windows = [name for name in values if name.endswith("window_seconds")]
        prefix = windows[-1].removesuffix("window_seconds") if windows else ""
        timing = [
            (label, duration(values.pop(prefix + name)))
            for label, name in (("time/iter", "iteration_seconds"), ("duration", "window_seconds"))
            if prefix + name in values
        ]
        if prefix + "gpu_memory_gib" in values:
            timing.append(("memory", f"{values.pop(prefix + 'gpu_memory_gib'):.1f} GiB"))
        notes = [
            ("", printable(text)) for text in ("(some ranks missing)" * event.partial, event.note) if text
        ]
        heading = printable(from_guest(event.guest) + f"{prefix[:-1]}  {event.axis} {event.step:,}".lstrip())
        return Line(heading, [*self.fields(values, prefix), *timing, *notes])

    def progress(self, event: Progress, *, with_steps: bool) -> Iterator[Line]:
        """Yields the lines that are due for phases that have ended and, if `with_steps`, for this step."""
        key = (from_guest(event.guest) + event.phase, event.suffix)
        for other, phase in list(self._phases.items()):
            last = phase.last
            is_over = (
                (event.epoch != last.epoch or event.step < last.step)
                if other == key
                else (phase.first.step, last.step + 1, last.guest) == (0, last.total, event.guest)
            )
            if is_over:  # The phase has started again, or it counted from 0 and so stopped at `total - 1`.
                yield from self._end(other, with_steps)
        phase = self._phases.pop(key) if key in self._phases else _Phase(event, event)
        self._phases[key], phase.last = phase, event
        if event.done or (event.total is not None and event.step >= event.total):
            yield from self._end(key, with_steps)
        elif with_steps and (
            phase.shown is None or not 0 <= event.wall_time - phase.shown.wall_time < self.every
        ):
            phase.shown = event
            yield self._step_line(phase)

    def end_all(self, *, with_steps: bool) -> Iterator[Line]:
        for key in list(self._phases):
            yield from self._end(key, with_steps)

    def newest(self) -> tuple[Line, float | None] | None:
        """Returns the step line of the phase that moved last, and the fraction of that phase that is done."""
        for phase in reversed(self._phases.values()):
            return self._step_line(phase), phase.last.step / phase.last.total if phase.last.total else None
        return None

    def _end(self, key: tuple[str, str], with_steps: bool) -> Iterator[Line]:
        phase = self._phases.pop(key)
        last = phase.last
        if with_steps and phase.shown is not last:
            yield self._step_line(phase)
        is_whole = last.done or (last.total is not None and last.step + 1 >= last.total)
        took = duration(max(last.wall_time - phase.first.wall_time, 0))
        outcome = ("done in", took) if is_whole else (f"ended at step {last.step:,} after", took)
        yield Line(phase.heading, [outcome, *_rate(phase.rate), *self.fields(last.values or {})])

    def _step_line(self, phase: _Phase) -> Line:
        last, rate = phase.last, phase.rate
        fields = [("", f"[{last.step}]")]
        if last.total:
            fields = [
                ("", f"[{last.step:>{len(str(last.total))}}/{last.total}]"),
                ("", f"{last.step / last.total:.0%}"),
            ]
        fields += _rate(rate)
        if rate and last.total and last.step < last.total:
            fields.append(("left", duration((last.total - last.step) / rate)))
        return Line(phase.heading, [*fields, *self.fields(last.values or {})])


def _rate(rate: float | None) -> list[Field]:
    return [] if rate is None else [("", f"{rate:,.1f} it/s" if rate >= 1 else f"{1 / rate:,.1f} s/it")]


def stamped(wall_time: float, line: Line) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(wall_time))} {line.plain()}"
