"""`busylog show`"""

import json
import shlex
import textwrap
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from busylog.cli import catalog, layout
from busylog.cli.catalog import MISSING, Entry
from busylog.cli.importing import IMPORT_MARK
from busylog.cli.ls import listing, note_problems, usual_keys
from busylog.cli.sparkline import sparkline
from busylog.events import Alert
from busylog.json_lines import json_safe
from busylog.reading import Attempt
from busylog.text import counted, duration, printable

T = TypeVar("T")
_MOST_SIDE_BY_SIDE, _INDENT = 4, 10


@click.command()
@click.argument("runs", **catalog.RUNS)
@click.option(
    "-m", "--match", "patterns", multiple=True, metavar="PATTERN", help="Only these metrics and hparams."
)
@click.option("--all", "shows_all", is_flag=True, help="Fold nothing, and list each layer's statistics too.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each run.")
def show(runs: tuple[Path, ...], patterns: tuple[str, ...], shows_all: bool, as_json: bool) -> None:
    """Say how a run went, or how a few differ. More than four are listed, as by ls."""
    is_short = len(catalog.folders(runs, is_quiet=True)) <= _MOST_SIDE_BY_SIDE
    entries = catalog.load(runs, with_detail=is_short or as_json or bool(patterns), with_course=is_short)
    names = catalog.union([*each.metrics, *each.results] for each in entries)
    for pattern in patterns:
        if settings := catalog.hparams_called(pattern, entries):
            patterns += tuple(settings)
        else:
            catalog.matching(pattern, catalog.union([names, *(each.hparams for each in entries)]), "name")
    readable, page = [entry for entry in entries if entry.found], _Page(patterns, shows_all)
    if as_json:
        click.echo(json.dumps(json_safe([page.as_data(entry) for entry in readable]), indent=2))
    elif not is_short:
        names = [name for name in catalog.union(e.metrics for e in entries) if patterns and page.wants(name)]
        keys = [f"last {name}" for name in names] or usual_keys(entries)
        layout.echo(listing([[each] for each in entries], catalog.differing(entries), keys, is_grouped=False))
    elif len(readable) == 1:
        layout.echo([*page.story(readable[0]), *page.settings(readable[0]), *page.metrics(readable)])
    elif readable:
        layout.echo([*page.differences(readable), *page.metrics(readable)])
    note_problems(entries)
    if len(readable) < len(entries):
        raise SystemExit(1)


def _attempts(entry: Entry) -> list[Attempt]:
    return entry.run.attempts if entry.run else []


def _fact(heading: str, text: str) -> list[str]:
    text, room = layout.encodable(printable(text, keep="\n")), min(layout.width() - _INDENT, 10**6)
    wrapped = (textwrap.wrap(line, max(int(room), 20), break_on_hyphens=False) for line in text.split("\n"))
    first, *rest = [line for lines in wrapped for line in lines] or [""]
    return [
        layout.styled(heading.ljust(_INDENT), bold=True) + layout.status(first),
        *(" " * _INDENT + each for each in rest),
    ]


def _code(attempt: Attempt) -> str:
    changes = {"saved": " + changes", "too large": " + changes too large to keep", "none": ""}
    return (attempt.commit or "")[:12] + changes.get(
        attempt.changes or "", " (changes unknown)" * bool(attempt.commit)
    )


@dataclass
class _Page:
    patterns: Sequence[str]
    shows_all: bool

    def wants(self, name: str) -> bool:
        return not self.patterns or catalog.matches(name, self.patterns)

    def _folded(self, items: list[T], most: int, noun: str, hidden: int = 0) -> tuple[list[T], list[str]]:
        """The items to show, and a line for the rest."""
        shown = items if self.shows_all or self.patterns or len(items) <= most + 1 else items[:most]
        rest = len(items) - len(shown) + hidden
        text = f"and {counted(rest, f'more {noun}')}: see them with --all or -m PATTERN"
        return shown, [layout.styled(text, dim=True)] * bool(rest)

    def story(self, entry: Entry) -> Iterator[str]:
        attempts = _attempts(entry)
        yield from _fact("run", entry.label)
        yield from _fact("status", entry.status)
        if attempts:
            yield from self._ending(attempts[-1])
        yield from self._findings(entry)
        if attempts:
            yield ""
            yield from self._origin(entry, attempts)

    def _ending(self, last: Attempt) -> Iterator[str]:
        if last.status == "crashed":
            yield from _fact(
                "cause", "It never closed: it was killed, as for lack of memory, or its machine went."
            )
        if last.error:
            yield from _fact("cause", last.error)
        lines = (last.traceback or "").rstrip().split("\n")
        frames = [at for at, line in enumerate(lines) if line.lstrip(" |").startswith('File "')]
        if self.shows_all and last.traceback:
            yield from _fact("", last.traceback.rstrip())
        elif frames:
            yield from _fact(
                "", "\n".join(line.strip() for line in lines[frames[-1] :][:2] if line[0] == " ")
            )

    def _findings(self, entry: Entry) -> Iterator[str]:
        assert entry.found
        alerts = entry.found.alerts
        if self.shows_all and entry.run and entry.found.alert_count > len(alerts):
            alerts = [event for event in entry.run.events() if isinstance(event, Alert)]
        alerts = alerts if self.shows_all or len(alerts) <= 4 else [*alerts[:2], *alerts[-2:]]
        for alert in alerts:
            text = alert.text if self.shows_all else alert.text.partition("\n")[0][:300]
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
        for name in filter(self.wants, catalog.headline_metrics([entry], 1000 if self.shows_all else 5)):
            series, side = entry.metrics[name], catalog.better(name)
            if side and (step := getattr(series, f"{side}_step")) is not None:
                axis = next(axis for other, axis in entry.found.series if other == name)
                yield from _fact(heading, f"{name} {layout.number(getattr(series, side))} at {axis} {step:,}")
                heading = ""

    def _origin(self, entry: Entry, attempts: list[Attempt]) -> Iterator[str]:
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
        earlier, more = self._folded(attempts[-2::-1], 3, "attempt")
        for number, each in enumerate(earlier):
            ending = f"{each.status}: {each.error}" if each.error else each.status
            yield from _fact("" if number else "before", f"attempt {len(attempts) - 1 - number} {ending}")
        yield from more
        if parent := next((each for each in reversed(attempts) if each.parent_id), None):
            yield from _fact(
                "from", f"step {parent.parent_step:,} of {parent.parent_dir or parent.parent_id}"
            )
        if last.command:
            command = shlex.join([Path(last.command[0]).name, *last.command[1:]])
            yield from _fact("command", f"{command}\nin {last.folder or 'a deleted folder'}")
        if last.commit:
            diff = f", in {last.diff.relative_to(entry.folder)}" if last.diff else ""
            yield from _fact("commit", _code(last) + diff)
        tools = {"Python": last.python, "torch": last.torch, "CUDA": last.cuda}
        used = [f"{name} {version}" for name, version in tools.items() if version]
        if used := used + [f"{last.gpus.count(name)} x {name}" for name in dict.fromkeys(last.gpus)]:
            yield from _fact("with", ", ".join(used))

    def settings(self, entry: Entry) -> Iterator[str]:
        results = [[name, layout.number(value)] for name, value in entry.results.items() if self.wants(name)]
        settings = [
            [name, catalog.text_of(value)] for name, value in entry.hparams.items() if self.wants(name)
        ]
        for noun, rows in (("result", results), ("hparam", settings)):
            if rows:
                shown, more = self._folded(rows, 12, noun)
                yield from ["", *layout.table([[noun, "value"], *shown], flexible=(0, 1)), *more]

    def differences(self, entries: Sequence[Entry]) -> Iterator[str]:
        lasts = [next(reversed(_attempts(entry)), Attempt(start=0)) for entry in entries]

        def unlike(columns: Sequence[dict[str, str]], suffix: str = "") -> list[list[str]]:
            rows = (
                [name + suffix, *(each.get(name, "-") for each in columns)] for name in catalog.union(columns)
            )
            return [row for row in rows if len(set(row[1:])) > 1]

        facts = [
            {"cause": each.error or "-", "commit": _code(each) or "-", "python": each.python or "-"}
            | {"cuda": each.cuda or "-", "gpus": ", ".join(dict.fromkeys(each.gpus)) or "-"}
            | (
                {"diff's checksum": f"{zlib.crc32(each.diff.read_bytes()):08x}"}
                if each.diff and each.diff.is_file()
                else {}
            )
            for each in lasts
        ]
        names = [name for name in catalog.union(e.hparams for e in entries) if self.wants(name)]
        settings = [
            [name, *(catalog.text_of(e.hparams.get(name, MISSING)) for e in entries)] for name in names
        ]
        changed = [row for row in settings if self.shows_all or self.patterns or len(set(row[1:])) > 1]
        changed, more_settings = self._folded(changed, 20, "hparam")
        is_known = all(each.packages for each in lasts)
        packages, more_packages = self._folded(
            unlike([each.packages for each in lasts if is_known], " (package)"), 10, "package"
        )
        results = unlike(
            [
                {name: layout.number(value) for name, value in e.results.items() if self.wants(name)}
                for e in entries
            ],
            " (final)",
        )
        heading = [["run", *(each.label for each in entries)], ["status", *(each.status for each in entries)]]
        yield from layout.table(
            [*heading, *unlike(facts), *changed, *packages, *results], flexible=range(len(entries) + 1)
        )
        yield from (*more_settings, *more_packages)
        if alike := sum(len(set(row[1:])) == 1 for row in settings) * (
            not self.shows_all and not self.patterns
        ):
            yield layout.styled(f"The same in each: {counted(alike, 'hparam')}", dim=True)

    def metrics(self, entries: Sequence[Entry]) -> Iterator[str]:
        """Several runs go one under another for each metric, where their figures line up."""
        all_series = [entry.found.series if entry.found else {} for entry in entries]
        is_detail = {
            key: series.detail for each in all_series for key, series in each.items() if self.wants(key[0])
        }
        keys = sorted(key for key in is_detail if self.shows_all or self.patterns or not is_detail[key])
        first = catalog.headline_metrics(entries, 10)
        by_importance = sorted(keys, key=lambda key: key[0] not in first)
        shown, more = self._folded(by_importance, 24 // len(entries), "metric", len(is_detail) - len(keys))
        several, length = len(entries) > 1, 24 if layout.width() >= 120 else 12
        rows = [["metric", *["run"] * several, "at", "last", "min", "max", ""]]
        for key in sorted(shown):
            name = key[0]
            for entry, each in zip(entries, all_series, strict=True):
                if series := each.get(key):
                    figures = map(layout.number, (series.last, series.min, series.max))
                    rows.append(
                        [
                            name,
                            *[entry.label] * several,
                            f"{key[1]} {series.step:,}",
                            *figures,
                            sparkline(series, length),
                        ]
                    )
                    name = ""
        if shown:
            yield ""
            yield from layout.table(rows, right=range(1 + several, 5 + several), flexible=range(1 + several))
        yield from more

    def as_data(self, entry: Entry) -> dict[str, Any]:
        assert entry.found and entry.run
        figures = ("count", "step", "last", "min", "min_step", "max", "max_step")
        metrics = [
            {
                "name": name,
                "axis": axis,
                **{each: getattr(series, each) for each in figures},
                "first_bad_step": series.bad_step,
            }
            for (name, axis), series in entry.found.series.items()
            if self.wants(name)
        ]
        own = {
            "run": entry.label,
            "status": entry.status,
            "hparams": entry.found.hparams,
            "final": entry.results,
        }
        return own | {
            "metrics": metrics,
            "damage": entry.run.damage,
            "attempts": _attempts(entry),
            "alerts": entry.found.alerts,
        }
