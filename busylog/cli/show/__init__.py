"""`busylog show`"""

import json
from pathlib import Path
from typing import Any

import click
import msgspec

from busylog.cli import options
from busylog.cli.ls import listing
from busylog.cli.show import tables, things
from busylog.cli.show.story import Page, story
from busylog.reading import Attempt
from busylog.reading.json_lines import json_safe
from busylog.tools import catalog, comparing, layout, lookup
from busylog.tools.catalog import Entry, Key

_MOST_SIDE_BY_SIDE = 4


@click.command()
@click.argument("runs", **options.RUNS)
@click.option(
    "-m",
    "--match",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Show only what matches. A text or a table is printed, and media's paths.",
)
@click.option(
    "--step", type=click.IntRange(0), help="The step of the text, table or media. By default the last."
)
@click.option(
    "--all", "shows_all", is_flag=True, help="Show every list in full, with each layer's statistics."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each run.")
def show(
    runs: tuple[Path, ...], patterns: tuple[str, ...], step: int | None, shows_all: bool, as_json: bool
) -> None:
    """Say how a run went, or how a few differ. More than four are listed, as by ls."""
    folders = catalog.folders(runs)
    is_short = len(folders) <= _MOST_SIDE_BY_SIDE
    entries = catalog.load(folders, with_detail=is_short or as_json or bool(patterns), with_course=is_short)
    readable = [entry for entry in entries if entry.found]
    numbers = lookup.union([*each.metrics, *each.results, *each.hparams] for each in entries)
    others = (
        lookup.union([each.name for each in entry.things.named()] for entry in readable) if patterns else []
    )
    for pattern in patterns:
        if pattern not in others and (settings := lookup.hparams_called(pattern, entries)):
            patterns += tuple(settings)
        else:
            lookup.matching(
                pattern, [*numbers, *others], "metric, hparam or other name" if others else "metric or hparam"
            )
    page = Page(patterns, shows_all)
    if as_json:
        click.echo(json.dumps(json_safe([_as_data(page, entry) for entry in readable]), indent=2))
    elif step is not None or (patterns and not any(map(page.wants, numbers))):
        layout.echo(things.contents(page, readable, step))
    elif not is_short:
        names = [name for name in lookup.union(e.metrics for e in entries) if patterns and page.wants(name)]
        keys = [Key(name, "last") for name in names] or lookup.usual_keys(entries)
        rows = [[each] for each in entries]
        layout.echo(listing(rows, comparing.differing(entries), keys, is_grouped=False))
    elif len(readable) == 1:
        (entry,) = readable
        layout.echo([*story(page, entry), *tables.settings(page, entry), *_logged(page, readable)])
    elif readable:
        layout.echo([*tables.differences(page, readable), *_logged(page, readable)])
    catalog.note_problems(entries)
    if len(readable) < len(entries):
        raise SystemExit(1)


def _logged(page: Page, entries: list[Entry]) -> list[str]:
    is_named = any(each.name in page.patterns for entry in entries for each in things.wanted(page, entry))
    others = ["", *things.contents(page, entries, None)] if is_named else things.listing(page, entries)
    return [*tables.metrics(page, entries), *others]


def _as_data(page: Page, entry: Entry) -> dict[str, Any]:
    assert entry.found and entry.run
    figures = ("count", "step", "last", "min", "min_step", "max", "max_step")
    metrics = []
    for (name, axis), series in entry.found.series.items():
        if page.wants(name):
            found = {each: getattr(series, each) for each in figures}
            metrics.append({"name": name, "axis": axis, **found, "first_bad_step": series.bad_step})
    return {
        "run": entry.label,
        "status": entry.status,
        "verdict": entry.run.why()["verdict"],
        "hparams": entry.found.hparams,
        "final": entry.results,
        "metrics": metrics,
        "damage": entry.run.damage,
        "others": [each._asdict() for each in things.wanted(page, entry)],
        **msgspec.structs.asdict(entry.labels),
        "attempts": [_attempt_as_data(page, each) for each in entry.run.attempts],
        "alerts": entry.found.alerts,
    }


def _attempt_as_data(page: Page, attempt: Attempt) -> dict[str, Any]:
    data: dict[str, Any] = json_safe(attempt)
    return {name: value for name, value in data.items() if page.shows_all or name != "packages"}
