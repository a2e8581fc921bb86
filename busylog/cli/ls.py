"""`busylog ls`"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from busylog._base.text import counted, duration
from busylog.cli import options
from busylog.model.totals import KINDS
from busylog.reading.json_lines import json_safe
from busylog.tools import catalog, comparing, layout, lookup
from busylog.tools.catalog import MISSING, SCORES, Entry, Key
from busylog.tools.layout import Column
from busylog.tools.progress import Way, way_of

_WIDEST_CELL, _WIDEST_LABEL, _WIDEST_NOTE = 20, 28, 40
Group = Sequence[Entry]


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[ROOT]...")
@click.option(
    "-m",
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME[:min|max|last|final]",
    help="Show this metric as a column. NAME may be a pattern.",
)
@click.option(
    "--sort",
    metavar="KEY",
    help="Sort by a metric such as val/loss:min, best first, or by an hparam, run, status or age.",
)
@click.option("-r", "--reverse", is_flag=True, help="Reverse the order. NaN stays last.")
@options.WHERE
@options.GROUP_OVER
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with an object for each row.")
def ls(
    paths: tuple[Path, ...],
    metrics: tuple[str, ...],
    sort: str | None,
    reverse: bool,
    where: list[comparing.Test],
    group_over: tuple[str, ...],
    as_json: bool,
) -> None:
    """List the runs under a folder, with the hparams that differ and their scores."""
    named = [*metrics, sort or "", *(test.name for test in where)]
    is_detail_named = any(kind in each for each in named for kind in KINDS)
    everything = catalog.load(catalog.folders(paths or [Path()], nested=True), with_detail=is_detail_named)
    entries = comparing.where(everything, where)
    order = lookup.resolved(sort, everything) if sort else None
    keys = lookup.union(lookup.metric_keys(each, everything) for each in metrics) or lookup.usual_keys(
        entries
    )
    if order and order.kind in SCORES:
        keys = lookup.union([[order], keys])
    settings, rows = comparing.differing(entries), [[entry] for entry in entries]
    if group_over and entries:
        settings, rows = comparing.groups([entry for entry in entries if entry.run], group_over)
    if order:
        rows = comparing.ranked(rows, order, reverse)
    elif reverse:
        rows.reverse()
    if as_json:
        data = [
            _group_as_data(row, settings, keys) if group_over else _run_as_data(row[0], keys) for row in rows
        ]
        click.echo(json.dumps(json_safe(data), indent=2))
    elif rows:
        layout.echo(listing(rows, settings, keys, is_grouped=bool(group_over)))
    if not entries:
        tests = " and ".join(test.text for test in where)
        layout.note(f"None of the {counted(len(everything), 'run')} passes {tests}.")
    if order and order.kind in ("last", "final") and not lookup.better(order.name):
        first = "highest" if reverse else "lowest"
        layout.note(f"The name doesn't say which way is best, so the {first} is first.")
    for name in dict.fromkeys(key.name for key in keys):
        if entry := next((each for each in entries if len(each.axes_of(name)) > 1), None):
            axis = entry.axes_of(name)[0]
            layout.note(f"{name} is on several axes, as in {entry.label}. It goes by the first, {axis}.")
    catalog.note_problems(everything)


def listing(rows: Sequence[Group], settings: list[str], keys: list[Key], *, is_grouped: bool) -> list[str]:
    """The table's lines. A narrow terminal gives room to the first score, then hparams, then other scores."""
    lead = [Column(["runs", *map(_tally, rows)])] if is_grouped else _lead([row[0] for row in rows])
    hparams = [Column([name, *comparing.brief_values(name, [row[0] for row in rows])]) for name in settings]
    scores = [Column([str(key), *(_score(row, key) for row in rows)], is_right=True) for key in keys]
    room = layout.width() - min(lead[0].width, _WIDEST_LABEL)
    room -= sum(layout.GAP + column.width for column in lead[1:] + scores[:1])
    hidden, labels = [], [] if is_grouped else _labels([row[0] for row in rows])
    for column in labels[:1] + hparams + scores[1:] + labels[1:]:
        needed = layout.GAP + (min(column.width, _WIDEST_CELL) if column in hparams else column.width)
        if needed <= room:
            room -= needed
        else:
            hidden.append(column)
    lines = layout.table([column for column in lead + hparams + scores + labels if column not in hidden])
    if sys.stdout.isatty() and any(_has_gone_bad(row, key) for row in rows for key in keys):
        lines.append(layout.styled("!: it was NaN or infinite at some step", dim=True))
    if hidden:
        text = f"No room for {counted(len(hidden), 'column')}: {', '.join(each.cells[0] for each in hidden)}"
        lines.append(layout.styled(layout.shortened(text, layout.width()), dim=True))
    return lines


def _tally(group: Group) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in group).items())


def _lead(entries: list[Entry]) -> list[Column]:
    columns = [
        Column(["run", *(entry.label for entry in entries)]),
        Column(["status", *map(_status, entries)], is_flexible=False),
        Column(["step", *map(_step, entries)], is_right=True, is_flexible=False),
        Column(["age", *map(_age, entries)], is_right=True, is_flexible=False),
    ]
    if any(ways := list(map(way_of, entries))):
        columns.append(Column(["done", *map(_done, ways)], is_flexible=False))
    if any(parents := [entry.parent(entries) for entry in entries]):
        columns.append(Column(["from", *(parent or "-" for parent in parents)], is_flexible=False))
    if any(entry.trouble for entry in entries):
        columns.append(
            Column(
                ["why", *(each.trouble.brief if each.trouble else "-" for each in entries)], is_flexible=False
            )
        )
    return columns


def _labels(entries: list[Entry]) -> list[Column]:
    labels = {
        "tags": [",".join(each.labels.tags) for each in entries],
        "group": [each.labels.group for each in entries],
        "note": [layout.shortened(" ".join(each.labels.note.split()), _WIDEST_NOTE) for each in entries],
    }
    return [Column([name, *(each or "-" for each in cells)]) for name, cells in labels.items() if any(cells)]


def _done(way: Way | None) -> str:
    if way is None:
        return "-"
    of_epoch = "" if way.epoch is None else f" of epoch {way.epoch}"
    left = "" if way.seconds_left is None else f", {duration(way.seconds_left)} left"
    return f"{int(way.share * 100)}%{of_epoch}{left}"


def _status(entry: Entry) -> str:
    return "damaged" if entry.problem and entry.status == "finished" else entry.status


def _progress(entry: Entry) -> tuple[str | None, int | None]:
    steps = entry.found.steps() if entry.found else {}
    return ("step", steps["step"]) if "step" in steps else next(iter(steps.items()), (None, None))


def _step(entry: Entry) -> str:
    axis, step = _progress(entry)
    return f"{axis} {step:,}".removeprefix("step ") if axis else "-"


def _age(entry: Entry) -> str:
    return layout.age(entry.changed_at)


def _score(group: Group, key: Key) -> str:
    mean, deviation, count = comparing.figures(group, key)
    text = layout.number(mean) if count else "-"
    if deviation is not None:
        text += f" {'±' if layout.is_unicode() else '+-'} {deviation:.2g}"
    if 0 < count < len(group):
        text += f" ({count})"
    return f"{text}!" if _has_gone_bad(group, key) else text


def _has_gone_bad(group: Group, key: Key) -> bool:
    """Whether the metric was ever NaN or infinite in these runs, which its best value would hide."""
    return any(each.metrics[key.name].bad_step is not None for each in group if key.name in each.metrics)


def _run_as_data(entry: Entry, keys: list[Key]) -> dict[str, Any]:
    axis, step = _progress(entry)
    parent = entry.found and entry.found.parent()
    own = {"run": entry.label, "dir": entry.folder, "status": entry.status, "axis": axis, "step": step}
    return own | {
        "changed_at": entry.changed_at,
        "parent": parent and {"id": parent.run_id, "dir": parent.run_dir, "step": parent.step},
        **msgspec.structs.asdict(entry.labels),
        "progress": (way := way_of(entry)) and way._asdict(),
        "hparams": entry.hparams,
        "metrics": {str(key): value for key in keys if (value := entry.value(key)) is not MISSING},
        "verdict": entry.trouble and entry.trouble.verdict,
        "problem": entry.problem,
    }


def _group_as_data(row: Group, settings: list[str], keys: list[Key]) -> dict[str, Any]:
    metrics = {}
    for key in keys:
        mean, deviation, count = comparing.figures(row, key)
        if count:
            metrics[str(key)] = {"mean": mean, "deviation": deviation, "count": count}
    hparams = {name: row[0].hparams[name] for name in settings if name in row[0].hparams}
    return {"runs": [entry.label for entry in row], "hparams": hparams, "metrics": metrics}
