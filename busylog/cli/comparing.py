"""Picks runs for --where, finds the hparams in which runs differ, and groups runs for --group-over."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from busylog._base.text import counted, matches
from busylog.cli import layout
from busylog.cli.catalog import MISSING, Entry, text_of
from busylog.cli.lookup import hparams_called, matching, resolved, union

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}

WHERE = click.option(
    "--where",
    multiple=True,
    metavar="TEST",
    help="Keep the runs that pass a test, such as optim.lr=0.1, status!=failed, run='wide-*' or "
    "'val/loss:min<0.5'.",
)
GROUP_OVER = click.option(
    "--group-over",
    multiple=True,
    metavar="HPARAM",
    help="Average the runs that differ only in this hparam, such as seed.",
)


def where(entries: list[Entry], tests: Sequence[str]) -> list[Entry]:
    kept = entries
    for test in tests:
        if not (parts := re.fullmatch(r"(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", test, re.DOTALL)):
            raise click.BadParameter(f"{test!r} is no test such as lr=0.1 or 'loss<2'", param_hint="--where")
        key, sign, wanted = resolved(parts[1], entries), parts[2], parts[3]
        if key == "own age" or (sign in _COMPARISONS and _number(wanted) is None):
            raise click.BadParameter(
                f"{test!r} doesn't compare an hparam or a metric with a number", param_hint="--where"
            )
        kept = [entry for entry in kept if _holds(entry.value(key), sign, wanted)]
    return kept


def _holds(value: Any, sign: str, wanted: str) -> bool:
    number, limit = _number(value), _number(wanted)
    if sign in _COMPARISONS:
        return number is not None and _COMPARISONS[sign](number, limit)
    if number is not None and limit is not None:
        is_same = number == limit or (number != number and limit != limit)
    else:
        spellings = (
            [] if value is MISSING else [text_of(value), str(value), text_of(value).replace(", ", ",")]
        )
        is_same = any(matches(each, [wanted]) for each in spellings)
    return is_same != (sign == "!=")


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return int(value) if re.fullmatch(r"-?\d{1,30}", str(value)) else float(value)
    return None


def differing(entries: Sequence[Entry]) -> list[str]:
    """The hparams that are not the same in all runs that have any."""
    having = [entry for entry in entries if entry.hparams]
    names = union(entry.hparams for entry in having)
    return [
        name for name in names if len({_comparable(each.hparams.get(name, MISSING)) for each in having}) > 1
    ]


def groups(entries: Sequence[Entry], over: Sequence[str]) -> tuple[list[str], list[list[Entry]]]:
    """Groups the runs that differ only in `over`. Returns the hparams that differ, and the groups."""
    ignored: set[str] = set()
    for given in over:
        ignored.update(
            hparams_called(given, entries) or matching(given, union(e.hparams for e in entries), "hparam")
        )
    names, found = [name for name in differing(entries) if name not in ignored], defaultdict(list)
    if bare := [entry.label for entry in entries if not entry.hparams]:
        layout.note(f"{counted(len(bare), 'run')} with no hparams to group by left out, such as {bare[0]}")
    for entry in (entries := [entry for entry in entries if entry.hparams]):
        found[tuple(_comparable(entry.hparams.get(name, MISSING)) for name in names)].append(entry)
    if len(found) == len(entries) > 1:
        unique = [
            name
            for name in names
            if len({_comparable(each.hparams.get(name)) for each in entries}) == len(entries)
        ]
        advice = "".join(f" --group-over {name}" for name in unique[:5])
        layout.note(
            "No two runs differ in that alone."
            + f" To pass over what each has of its own, add{advice}" * bool(advice)
        )
    return names, list(found.values())


def _comparable(value: Any) -> str:
    """A text to compare values by, which is equal for 0 and 0.0, and for two NaNs."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
