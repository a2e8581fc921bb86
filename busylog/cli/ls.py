"""`busylog ls`"""

import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from busylog._base.text import counted, printable
from busylog.cli import catalog, comparing, layout, lookup
from busylog.cli.catalog import MISSING, Entry
from busylog.model.totals import KINDS
from busylog.reading.json_lines import json_safe
from busylog.reading.runs import natural_order

_WIDEST_CELL, _WIDEST_LABEL = 20, 28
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
@comparing.WHERE
@comparing.GROUP_OVER
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with an object for each row.")
def ls(
    paths: tuple[Path, ...],
    metrics: tuple[str, ...],
    sort: str | None,
    reverse: bool,
    where: tuple[str, ...],
    group_over: tuple[str, ...],
    as_json: bool,
) -> None:
    """List the runs under a folder, with the hparams that differ and their scores."""
    is_detail_named = any(kind in each for each in (*metrics, sort or "", *where) for kind in KINDS)
    everything = catalog.load(paths or [Path()], nested=True, with_detail=is_detail_named)
    entries, order = comparing.where(everything, where), sort and lookup.resolved(sort, everything)
    keys = lookup.union(lookup.metric_keys(each, everything) for each in metrics) or usual_keys(entries)
    if order and not order.startswith(("own ", "hparam ")):
        keys = lookup.union([[order], keys])
    settings, rows = comparing.differing(entries), [[entry] for entry in entries]
    if group_over and entries:
        settings, rows = comparing.groups([entry for entry in entries if entry.run], group_over)
    rows = _sorted(rows, order, reverse) if order else rows[:: -1 if reverse else 1]
    if as_json:
        data = [
            _group_as_data(row, settings, keys) if group_over else _run_as_data(row, keys) for row in rows
        ]
        click.echo(json.dumps(json_safe(data), indent=2))
    elif rows:
        layout.echo(listing(rows, settings, keys, is_grouped=bool(group_over)))
    if not entries:
        layout.note(f"None of the {counted(len(everything), 'run')} passes {' and '.join(where)}.")
    if order and order.startswith(("last ", "final ")) and not lookup.better(order):
        layout.note(
            f"The name doesn't say which way is best, so the {'high' if reverse else 'low'}est is first."
        )
    _note_other_axes(entries, keys)
    catalog.note_problems(everything)


def _note_other_axes(entries: Sequence[Entry], keys: list[str]) -> None:
    for name in dict.fromkeys(key.partition(" ")[2] for key in keys):
        for entry in entries:
            if len(axes := entry.axes_of(name)) > 1:
                layout.note(
                    f"{name} is on several axes, as in {entry.label}. It goes by the first, {axes[0]}."
                )
                break


def usual_keys(entries: Sequence[Entry]) -> list[str]:
    curves = [f"{lookup.better(name) or 'last'} {name}" for name in lookup.headline_metrics(entries, 3)]
    scores = (
        [name for name, value in each.results.items() if not isinstance(value, str)] for each in entries
    )
    results = lookup.union([*scores, *(each.results for each in entries)])
    return curves + [f"final {name}" for name in results[:3]]


def _heading(key: str) -> str:
    kind, _, name = key.partition(" ")
    return f"{name}:{kind}"


def _figures(group: Group, key: str) -> tuple[Any, float | None, int]:
    """The mean, sample standard deviation and count of a key's values, over the runs that have one."""
    values = [value for entry in group if (value := entry.value(key)) is not MISSING]
    if len(values) < 2:
        return values[0] if values else MISSING, None, len(values)
    if any(isinstance(value, str) for value in values):  # A result may be text, which has no mean.
        return ", ".join(dict.fromkeys(map(layout.number, values))), None, len(values)
    if not all(map(math.isfinite, values)):
        return sum(values), None, len(values)
    deviation = 2 * statistics.stdev([each / 2 for each in values])  # Halved, or huge values could overflow.
    return float(statistics.mean(values)), deviation, len(values)


def _sorted(rows: list[list[Entry]], key: str, reverse: bool) -> list[list[Entry]]:
    kind, _, name = key.partition(" ")
    is_a_score = kind not in ("own", "hparam")
    values = [(_figures(row, key)[0] if is_a_score else row[0].value(key), row) for row in rows]
    last = [row for value, row in values if value != value] + [
        row for value, row in values if value is MISSING
    ]

    def rank(value: Any) -> tuple[bool, Any]:
        return (False, value) if isinstance(value, int | float) else (True, natural_order(str(value)))

    descends = is_a_score and (kind if kind in ("min", "max") else lookup.better(name)) == "max"
    known = [(value, row) for value, row in values if value == value and value is not MISSING]
    return [
        row for _, row in sorted(known, key=lambda each: rank(each[0]), reverse=descends != reverse)
    ] + last


def _progress(entry: Entry) -> tuple[str, int] | None:
    steps = {} if entry.found is None else entry.found.steps()
    axis = "step" if "step" in steps else next(iter(steps), None)
    return None if axis is None else (axis, steps[axis])


def _score(group: Group, key: str) -> str:
    mean, deviation, count = _figures(group, key)
    spread = "" if deviation is None else f" {'±' if layout.is_unicode() else '+-'} {deviation:.2g}"
    text = layout.number(mean) + spread + f" ({count})" * (count < len(group)) if count else "-"
    return text + "!" * _has_gone_bad(group, key)


def _has_gone_bad(group: Group, key: str) -> bool:
    """Whether the metric was ever NaN or infinite in these runs, which its best value would hide."""
    curves = (entry.metrics.get(key.partition(" ")[2]) for entry in group)
    return any(each and each.bad_step is not None for each in curves)


def _lead(group: Group, is_grouped: bool) -> list[str]:
    if is_grouped:
        return [", ".join(f"{count} {status}" for status, count in Counter(e.status for e in group).items())]
    (entry,), now = group, time.time()
    axis, step = _progress(entry) or ("step", None)
    progress = "-" if step is None else f"{step:,}" if axis == "step" else f"{axis} {step:,}"
    status = "damaged" if entry.problem and entry.run and entry.status == "finished" else entry.status
    return [entry.label, status, progress, layout.age(now - entry.changed_at)]


def listing(rows: Sequence[Group], settings: list[str], keys: list[str], *, is_grouped: bool) -> list[str]:
    """The table's lines. A narrow terminal gives room to the first score, then hparams, then other scores."""
    lead = ["runs"] if is_grouped else ["run", "status", "step", "age"]
    entries = [entry for row in rows for entry in row]
    parents = (
        {} if is_grouped else {each.label: parent for each in entries if (parent := each.parent(entries))}
    )
    lead += ["from"] if parents else []
    cells = [[*lead, *settings, *map(_heading, keys)]]
    for row in rows:
        values = [catalog.text_of(row[0].hparams.get(name, MISSING)) for name in settings]
        origin = [parents.get(row[0].label, "-")] if parents else []
        cells.append([*_lead(row, is_grouped), *origin, *values, *(_score(row, key) for key in keys)])
    of_settings = range(len(lead), len(lead) + len(settings))
    of_scores, widths = range(of_settings.stop, len(cells[0])), layout.widths_of(cells)
    widths[0] = min(widths[0], _WIDEST_LABEL)
    for at in of_settings:
        widths[at] = min(widths[at], _WIDEST_CELL)
    shown = list(range(len(lead)))
    for at in (*of_scores[:1], *of_settings, *of_scores[1:]):
        if at in of_scores[:1] or layout.span([widths[each] for each in (*shown, at)]) <= layout.width():
            shown.append(at)
    shown.sort()
    numbers = [
        new
        for new, at in enumerate(shown)
        if at in of_scores or (cells[0][at] in ("step", "age") and at < len(lead))
    ]
    flexible = [new for new, at in enumerate(shown) if not at or at >= len(lead)]
    lines = layout.table([[row[at] for at in shown] for row in cells], right=numbers, flexible=flexible)
    if layout.width() < math.inf and any(_has_gone_bad(row, key) for row in rows for key in keys):
        lines.append(layout.styled("!: it was NaN or infinite at some step", dim=True))
    if hidden := [cells[0][at] for at in range(len(widths)) if at not in shown]:
        text = printable(f"No room for {counted(len(hidden), 'column')}: {', '.join(hidden)}")
        lines.append(layout.styled(layout.shortened(text, layout.width()), dim=True))
    return lines


def _run_as_data(row: Group, keys: list[str]) -> dict[str, Any]:
    (entry,) = row
    axis, step = _progress(entry) or (None, None)
    parent = entry.found and entry.found.parent()
    scores = {_heading(key): value for key in keys if (value := entry.value(key)) is not MISSING}
    own = {"run": entry.label, "dir": entry.folder, "status": entry.status, "axis": axis, "step": step}
    return own | {
        "changed_at": entry.changed_at,
        "parent": parent and {"id": parent.run_id, "dir": parent.run_dir, "step": parent.step},
        "hparams": entry.hparams,
        "metrics": scores,
        "problem": entry.problem,
    }


def _group_as_data(row: Group, settings: list[str], keys: list[str]) -> dict[str, Any]:
    figures = {_heading(key): _figures(row, key) for key in keys}
    return {
        "runs": [entry.label for entry in row],
        "hparams": {name: row[0].hparams[name] for name in settings if name in row[0].hparams},
        "metrics": {
            name: dict(zip(("mean", "deviation", "count"), each, strict=True))
            for name, each in figures.items()
            if each[2]
        },
    }
