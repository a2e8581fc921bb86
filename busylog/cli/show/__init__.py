"""`busylog show`"""

import json
from pathlib import Path
from typing import Any

import click

from busylog.cli import options
from busylog.cli.ls import listing
from busylog.cli.show import tables
from busylog.cli.show.story import Page, story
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
    help="Show only the metrics and hparams that match.",
)
@click.option(
    "--all", "shows_all", is_flag=True, help="Show every list in full, with each layer's statistics."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each run.")
def show(runs: tuple[Path, ...], patterns: tuple[str, ...], shows_all: bool, as_json: bool) -> None:
    """Say how a run went, or how a few differ. More than four are listed, as by ls."""
    folders = catalog.folders(runs)
    is_short = len(folders) <= _MOST_SIDE_BY_SIDE
    entries = catalog.load(folders, with_detail=is_short or as_json or bool(patterns), with_course=is_short)
    names = lookup.union([*each.metrics, *each.results, *each.hparams] for each in entries)
    for pattern in patterns:
        if settings := lookup.hparams_called(pattern, entries):
            patterns += tuple(settings)
        else:
            lookup.matching(pattern, names, "metric or hparam")
    readable = [entry for entry in entries if entry.found]
    page = Page(patterns, shows_all)
    if as_json:
        click.echo(json.dumps(json_safe([_as_data(page, entry) for entry in readable]), indent=2))
    elif not is_short:
        names = [name for name in lookup.union(e.metrics for e in entries) if patterns and page.wants(name)]
        keys = [Key(name, "last") for name in names] or lookup.usual_keys(entries)
        rows = [[each] for each in entries]
        layout.echo(listing(rows, comparing.differing(entries), keys, is_grouped=False))
    elif len(readable) == 1:
        (entry,) = readable
        layout.echo([*story(page, entry), *tables.settings(page, entry), *tables.metrics(page, readable)])
    elif readable:
        layout.echo([*tables.differences(page, readable), *tables.metrics(page, readable)])
    catalog.note_problems(entries)
    if len(readable) < len(entries):
        raise SystemExit(1)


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
        "attempts": entry.run.attempts,
        "alerts": entry.found.alerts,
    }
