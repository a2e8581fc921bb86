"""Picks runs for --where, groups them for --group-over, and ranks them for --sort."""

import math
import operator
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from busylog._base.text import counted, matches
from busylog.reading.runs import natural_order
from busylog.tools import layout
from busylog.tools.catalog import MISSING, SCORES, Entry, Key, text_of
from busylog.tools.lookup import better, hparams_called, matching, resolved, union

_LONGEST_IN_A_LEGEND = 16
_COMPARISONS: dict[str, Any] = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


class Test:
    """A test of a run, such as "lr=0.1". A text that is no test raises `ValueError`."""

    def __init__(self, text: str) -> None:
        if not (parts := re.fullmatch(r"(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", text, re.DOTALL)):
            raise ValueError(f"{text!r} is no test such as lr=0.1 or 'loss<2'")
        self.text = text
        self.name, self._sign, self._wanted = parts.groups()
        if self.name == "age" or (self._sign in _COMPARISONS and _number(self._wanted) is None):
            raise ValueError(f"{text!r} doesn't compare an hparam or a metric with a number")

    def holds(self, value: Any) -> bool:
        if isinstance(value, tuple):  # Tags.
            return (all if self._sign == "!=" else any)(map(self.holds, value))
        number, limit = _number(value), _number(self._wanted)
        if self._sign in _COMPARISONS:
            return number is not None and _COMPARISONS[self._sign](number, limit)
        if number is not None and limit is not None:
            is_same = _comparable(number) == _comparable(limit)
        else:
            spellings = [text_of(value), str(value), text_of(value).replace(", ", ",")]
            is_same = value is not MISSING and any(matches(each, [self._wanted]) for each in spellings)
        return is_same != (self._sign == "!=")


def where(entries: list[Entry], tests: Sequence[Test]) -> list[Entry]:
    keys = {test: resolved(test.name, entries) for test in tests}
    return [entry for entry in entries if all(test.holds(entry.value(keys[test])) for test in tests)]


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return int(value) if re.fullmatch(r"-?\d{1,30}", str(value)) else float(value)
    return None


def _comparable(value: Any) -> str:
    """A text to compare values by, which is equal for 0 and 0.0, and for two NaNs."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _variety(name: str, entries: Sequence[Entry]) -> int:
    """How many values an hparam takes in the runs that have any hparams."""
    return len({_comparable(each.hparams.get(name, MISSING)) for each in entries if each.hparams})


def differing(entries: Sequence[Entry]) -> list[str]:
    return [name for name in union(each.hparams for each in entries) if _variety(name, entries) > 1]


def brief_values(name: str, entries: Sequence[Entry]) -> list[str]:
    """Each run's value of an hparam, with only as many digits as it takes to tell them apart."""
    values = [entry.hparams.get(name, "-") for entry in entries]
    for digits in range(4, 18):
        texts = [text_of(float(f"{each:.{digits}g}") if type(each) is float else each) for each in values]
        if len(set(texts)) == len(set(map(text_of, values))):
            break
    return texts


def legends(entries: Sequence[Entry]) -> list[str]:
    """What to call each run in a chart. A W&B id says nothing, so the hparams that differ take its place."""
    columns = {name: brief_values(name, entries) for name in differing(entries)}
    short = {name: texts for name, texts in columns.items() if max(map(len, texts)) <= _LONGEST_IN_A_LEGEND}
    shown = sorted(short, key=lambda name: -len(set(short[name])))[:3]
    found = []
    for at, entry in enumerate(entries):
        name = (
            re.sub(r"(^|@|(?<=/))[a-z0-9]{8}$", "", entry.label)
            if entry.has_logged("WandBCall")
            else entry.label
        )
        name = "" if name.endswith("/") else name
        values = (f"{each.rpartition('/')[2]}={short[each][at]}" for each in shown if each in entry.hparams)
        found.append(" ".join(filter(None, [name, *values])))
    return [
        text if text and found.count(text) == 1 else each.label
        for text, each in zip(found, entries, strict=True)
    ]


def groups(entries: Sequence[Entry], over: Sequence[str]) -> tuple[list[str], list[list[Entry]]]:
    """Groups the runs that differ only in `over`. Returns the hparams that differ, and the groups."""
    known = union(entry.hparams for entry in entries)
    ignored = union(hparams_called(given, entries) or matching(given, known, "hparam") for given in over)
    names = [name for name in differing(entries) if name not in ignored]
    if bare := [entry.label for entry in entries if not entry.hparams]:
        layout.note(f"{counted(len(bare), 'run')} with no hparams to group by left out, such as {bare[0]}")
    entries = [entry for entry in entries if entry.hparams]
    found = defaultdict(list)
    for entry in entries:
        found[tuple(_comparable(entry.hparams.get(name, MISSING)) for name in names)].append(entry)
    if len(found) == len(entries) > 1:
        flags = [f"--group-over {name}" for name in names if _variety(name, entries) == len(entries)]
        advice = f" To pass over what each has of its own, add {' '.join(flags[:5])}" if flags else ""
        layout.note(f"No two runs differ in that alone.{advice}")
    return names, list(found.values())


def figures(group: Sequence[Entry], key: Key) -> tuple[Any, float | None, int]:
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


def ranked(rows: list[list[Entry]], key: Key, reverse: bool) -> list[list[Entry]]:
    """The best come first. Either way round, NaN comes last but for the rows that have no value."""
    is_a_score = key.kind in SCORES
    best = key.kind if key.kind in ("min", "max") else better(key.name)
    descends = (is_a_score and best == "max") != reverse

    def rank(row: list[Entry]) -> tuple[int, Any]:
        value = figures(row, key)[0] if is_a_score else row[0].value(key)
        if value is MISSING or value != value:
            place = 3 if value is MISSING else 2
            return -place if descends else place, 0
        return (0, value) if isinstance(value, int | float) else (1, natural_order(str(value)))

    return sorted(rows, key=rank, reverse=descends)
