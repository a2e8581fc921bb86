"""What happened to one run, and what it ran."""

import shlex
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from busylog._base.text import counted, duration, printable
from busylog.cli import layout, lookup
from busylog.cli.catalog import Entry
from busylog.cli.importing import IMPORT_MARK
from busylog.cli.show.page import Page
from busylog.events import Alert
from busylog.reading import Attempt

_INDENT = 10


def _fact(heading: str, text: str) -> list[str]:
    text, room = layout.encodable(printable(text, keep="\n")), min(layout.width() - _INDENT, 10**6)
    wrapped = (textwrap.wrap(line, max(int(room), 20), break_on_hyphens=False) for line in text.split("\n"))
    first, *rest = [line for lines in wrapped for line in lines] or [""]
    return [
        layout.styled(heading.ljust(_INDENT), bold=True) + layout.status(first),
        *(" " * _INDENT + each for each in rest),
    ]


def code_of(attempt: Attempt) -> str:
    changes = {
        "saved": " + changes",
        "masked": " + changes with secrets masked",
        "too large": " + changes too large to keep",
        "none": "",
    }
    return (attempt.commit or "")[:12] + changes.get(
        attempt.changes or "", " (changes unknown)" * bool(attempt.commit)
    )


def story(page: Page, entry: Entry) -> Iterator[str]:
    attempts = entry.attempts()
    yield from _fact("run", entry.label)
    yield from _fact("status", entry.status)
    if attempts:
        yield from _ending(page, attempts[-1])
    yield from _findings(page, entry)
    if attempts:
        yield ""
        yield from _origin(page, entry, attempts)


def _ending(page: Page, last: Attempt) -> Iterator[str]:
    if last.status == "crashed":
        yield from _fact(
            "cause", "It never closed. It was killed, perhaps for lack of memory, or its machine went down."
        )
    if last.error:
        yield from _fact("cause", last.error)
    lines = (last.traceback or "").rstrip().split("\n")
    frames = [at for at, line in enumerate(lines) if line.lstrip(" |").startswith('File "')]
    if page.shows_all and last.traceback:
        yield from _fact("", last.traceback.rstrip())
    elif frames:
        yield from _fact(
            "", "\n".join(line.strip() for line in lines[frames[-1] :][:2] if line.startswith(" "))
        )


def _findings(page: Page, entry: Entry) -> Iterator[str]:
    assert entry.found
    alerts = entry.found.alerts
    if page.shows_all and entry.run and entry.found.alert_count > len(alerts):
        alerts = [event for event in entry.run.events() if isinstance(event, Alert)]
    alerts = alerts if page.shows_all or len(alerts) <= 4 else [*alerts[:2], *alerts[-2:]]
    for alert in alerts:
        text = alert.text if page.shows_all else alert.text.partition("\n")[0][:300]
        yield from _fact("alert", f"{alert.title}. {text}" if text else alert.title)
    if rest := entry.found.alert_count - len(alerts):
        yield from _fact("", f"and {rest:,} more between those: see them with --all")
    bad = [
        (series.bad_step, series.detail, *key)
        for key, series in entry.found.series.items()
        if series.bad_step is not None
    ]
    if bad:
        step, _, name, axis = min(bad, key=lambda each: (each[3] != "step", *each[:2]))
        others = f", and then {counted(len(bad) - 1, 'more metric')}" * (len(bad) > 1)
        yield from _fact("first NaN", f"{name} is not finite at {axis} {step:,}{others}")
    heading = "best"
    for name in filter(page.wants, lookup.headline_metrics([entry], 1000 if page.shows_all else 5)):
        series, side = entry.metrics[name], lookup.better(name)
        if side and (step := getattr(series, f"{side}_step")) is not None:
            axis = entry.axes_of(name)[0]
            yield from _fact(heading, f"{name} {layout.number(getattr(series, side))} at {axis} {step:,}")
            heading = ""


def _origin(page: Page, entry: Entry, attempts: list[Attempt]) -> Iterator[str]:
    last = attempts[-1]
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(last.start))
    took = duration(
        max((last.end or (time.time() if last.status == "running" else entry.changed_at)) - last.start, 0)
    )
    place = f" on {last.host}" * bool(last.host) + f", as job {last.job}" * bool(last.job)
    if len(attempts) == 1 and (entry.folder / IMPORT_MARK).exists():
        yield from _fact("imported", began)
    else:
        yield from _fact("started", f"{began}{place}, and ran for {took}")
    earlier, more = page.folded(attempts[-2::-1], 3, "attempt")
    for number, each in enumerate(earlier):
        ending = f"{each.status}: {each.error}" if each.error else each.status
        yield from _fact("" if number else "before", f"attempt {len(attempts) - 1 - number} {ending}")
    yield from more
    if parent := next((each for each in reversed(attempts) if each.parent_id), None):
        yield from _fact("from", f"step {parent.parent_step:,} of {parent.parent_dir or parent.parent_id}")
    if last.command:
        command = shlex.join([Path(last.command[0]).name, *last.command[1:]])
        yield from _fact("command", f"{command}\nin {last.folder or 'a deleted folder'}")
    if last.commit:
        diff = f", in {last.diff.relative_to(entry.folder)}" if last.diff else ""
        yield from _fact("commit", code_of(last) + diff)
    tools = {"Python": last.python, "torch": last.torch, "CUDA": last.cuda}
    used = [f"{name} {version}" for name, version in tools.items() if version]
    if used := used + [f"{last.gpus.count(name)} x {name}" for name in dict.fromkeys(last.gpus)]:
        yield from _fact("with", ", ".join(used))
