"""`busylog show`"""

import json
from pathlib import Path
from typing import Any

import click

from busylog.cli import catalog, comparing, layout, lookup
from busylog.cli.catalog import Entry
from busylog.cli.ls import listing, usual_keys
from busylog.cli.show import tables
from busylog.cli.show.page import Page
from busylog.cli.show.story import story
from busylog.reading.json_lines import json_safe

_MOST_SIDE_BY_SIDE = 4


@click.command()
@click.argument("runs", **catalog.RUNS)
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
    is_short = len(catalog.folders(runs, is_quiet=True)) <= _MOST_SIDE_BY_SIDE
    entries = catalog.load(runs, with_detail=is_short or as_json or bool(patterns), with_course=is_short)
    names = lookup.union([*each.metrics, *each.results] for each in entries)
    for pattern in patterns:
        if settings := lookup.hparams_called(pattern, entries):
            patterns += tuple(settings)
        else:
            lookup.matching(
                pattern, lookup.union([names, *(each.hparams for each in entries)]), "metric or hparam"
            )
    readable, page = [entry for entry in entries if entry.found], Page(patterns, shows_all)
    if as_json:
        click.echo(json.dumps(json_safe([_as_data(page, entry) for entry in readable]), indent=2))
    elif not is_short:
        names = [name for name in lookup.union(e.metrics for e in entries) if patterns and page.wants(name)]
        keys = [f"last {name}" for name in names] or usual_keys(entries)
        layout.echo(
            listing([[each] for each in entries], comparing.differing(entries), keys, is_grouped=False)
        )
    elif len(readable) == 1:
        layout.echo(
            [*story(page, readable[0]), *tables.settings(page, readable[0]), *tables.metrics(page, readable)]
        )
    elif readable:
        layout.echo([*tables.differences(page, readable), *tables.metrics(page, readable)])
    catalog.note_problems(entries)
    if len(readable) < len(entries):
        raise SystemExit(1)


def _as_data(page: Page, entry: Entry) -> dict[str, Any]:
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
        if page.wants(name)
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
        "attempts": entry.attempts(),
        "alerts": entry.found.alerts,
    }
