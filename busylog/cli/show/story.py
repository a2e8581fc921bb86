"""What happened to one run, and what it ran."""

import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from busylog._base.text import counted, duration, matches
from busylog.events import Alert
from busylog.reading import Attempt
from busylog.tools import layout, lookup
from busylog.tools.catalog import Entry
from busylog.tools.importer import IMPORT_MARK
from busylog.tools.printing import alert_line

T = TypeVar("T")
Facts = Iterator[tuple[str, str]]
"""Each is a heading and a text."""
_CHANGES = {
    "saved": " + changes",
    "masked": " + changes with secrets masked",
    "too large": " + changes too large to keep",
    "none": "",
}


@dataclass
class Page:
    """How much of each list is shown."""

    patterns: Sequence[str]
    shows_all: bool

    def wants(self, name: str) -> bool:
        return not self.patterns or matches(name, self.patterns)

    def folded(self, items: list[T], most: int, noun: str, hidden: int = 0) -> tuple[list[T], list[str]]:
        """The items to show, and a line for the rest."""
        shown = items if self.shows_all or self.patterns or len(items) <= most + 1 else items[:most]
        rest = len(items) - len(shown) + hidden
        text = f"and {counted(rest, f'more {noun}')}: see them with --all or -m PATTERN"
        return shown, [text] if rest else []


def code_of(attempt: Attempt) -> str:
    if not attempt.commit:
        return ""
    return attempt.commit[:12] + _CHANGES.get(attempt.changes or "", " (changes unknown)")


def story(page: Page, entry: Entry) -> list[str]:
    assert entry.run
    ending, origin = [], []
    if attempts := entry.run.attempts:
        ending = [*_ending(page, entry.run.why())]
        origin = [("", ""), *_origin(page, entry, attempts)]
    return layout.facts(
        [
            ("run", entry.label),
            ("status", entry.status),
            *_labels(entry),
            *ending,
            *_findings(page, entry),
            *origin,
        ]
    )


def _labels(entry: Entry) -> Facts:
    labels = entry.labels
    given = (("group", labels.group), ("tags", ", ".join(labels.tags)), ("note", labels.note))
    return (each for each in given if each[1])


def _ending(page: Page, why: dict[str, Any]) -> Facts:
    if why["kind"] in ("finished", "running"):
        return
    yield "why", why["verdict"]
    if page.shows_all and (traceback := dict(why["evidence"]).get("traceback")):
        yield "", traceback


def _findings(page: Page, entry: Entry) -> Facts:
    assert entry.found and entry.run
    alerts = entry.found.alerts
    if page.shows_all and entry.found.alert_count > len(alerts):
        alerts = [event for event in entry.run.events() if isinstance(event, Alert)]
    alerts = alerts if page.shows_all or len(alerts) <= 4 else [*alerts[:2], *alerts[-2:]]
    attempts = entry.run.attempts if alerts else []
    for alert in alerts:
        text = alert.text if page.shows_all else alert.text.partition("\n")[0][:300]
        yield "alert", alert_line(alert, attempts, text)
    if rest := entry.found.alert_count - len(alerts):
        yield "", f"and {rest:,} more between those: see them with --all"
    bad = {key: series for key, series in entry.found.series.items() if series.bad_step is not None}
    if bad:
        name, axis = min(bad, key=lambda key: (key[1] != "step", bad[key].bad_step, bad[key].detail))
        others = f", and then {counted(len(bad) - 1, 'more metric')}" if len(bad) > 1 else ""
        yield "first NaN", f"{name} is not finite at {axis} {bad[name, axis].bad_step:,}{others}"
    heading = "best"
    for name in filter(page.wants, lookup.headline_metrics([entry], 1000 if page.shows_all else 5)):
        series, side = entry.metrics[name], lookup.better(name)
        if side and (step := getattr(series, f"{side}_step")) is not None:
            yield (
                heading,
                f"{name} {layout.number(getattr(series, side))} at {entry.axes_of(name)[0]} {step:,}",
            )
            heading = ""


def _origin(page: Page, entry: Entry, attempts: list[Attempt]) -> Facts:
    last = attempts[-1]
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(last.start))
    end = last.end or (time.time() if last.status == "running" else entry.changed_at)
    host = f" on {last.host}" if last.host else ""
    job = f", as job {last.job}" if last.job else ""
    if len(attempts) == 1 and (entry.folder / IMPORT_MARK).exists():
        yield "imported", began
    else:
        yield "started", f"{began}{host}{job}, and ran for {duration(max(end - last.start, 0))}"
    earlier, more = page.folded(attempts[-2::-1], 3, "attempt")
    for number, each in enumerate(earlier):
        ending = f"{each.status}: {each.error}" if each.error else each.status
        yield "" if number else "before", f"attempt {len(attempts) - 1 - number} {ending}"
    yield from (("", line) for line in more)
    if parent := next((each for each in reversed(attempts) if each.parent_id), None):
        yield "from", f"step {parent.parent_step:,} of {parent.parent_dir or parent.parent_id}"
    if last.command:
        command = shlex.join([Path(last.command[0]).name, *last.command[1:]])
        yield "command", f"{command}\nin {last.folder or 'a deleted folder'}"
    if last.commit:
        diff = f", in {last.diff.relative_to(entry.folder)}" if last.diff else ""
        yield "commit", code_of(last) + diff
    tools = {"Python": last.python, "torch": last.torch, "CUDA": last.cuda}
    used = [f"{name} {version}" for name, version in tools.items() if version]
    used += [f"{count} x {name}" for name, count in Counter(last.gpus).items()]
    if used:
        yield "with", ", ".join(used)
