"""The runs that a command is given, with what their indexes say, and the ways to pick and group them."""

from __future__ import annotations

import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from busylog import hparams
from busylog.cli import layout
from busylog.errors import JournalError
from busylog.files import located
from busylog.journal import format
from busylog.reading import Attempt
from busylog.reading.run import DROP_IN_FOLDER, Overview, RunReader, at_a_glance, check_is_a_run
from busylog.reading.runs import folders_under, label_of
from busylog.text import counted, did_you_mean, printable

if TYPE_CHECKING:
    from busylog.journal.summary import Series

_LOWER_IS_BETTER = r"loss|err|error|ppl|perplexity|nll|r?mse|mae|[wc]er|fid|bp[bc]"
_HIGHER_IS_BETTER = (
    r"acc|accuracy|score|reward|return|f1|r2|auc|auroc|bleu|rouge|m?iou|map|precision|recall|psnr|ssim|top|dice"
    r"|ndcg|mrr|success"
)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
MISSING: Any = object()

RUNS: dict[str, Any] = {
    "nargs": -1,
    "required": True,
    "type": click.Path(path_type=Path),
    "metavar": "RUN_OR_ROOT...",
}
WHERE = click.option(
    "--where",
    multiple=True,
    metavar="TEST",
    help="Keep runs such as optim.lr=0.1, status!=failed, run='wide-*' or 'val/loss:min<0.5'.",
)
GROUP_OVER = click.option(
    "--group-over",
    multiple=True,
    metavar="HPARAM",
    help="Join the runs that differ only in this, as in seed.",
)


@dataclass
class Entry:
    label: str
    folder: Path
    run: RunReader | None = None
    found: Overview | None = None
    status: str = "unreadable"
    problem: str | None = None
    changed_at: float = 0.0
    hparams: dict[str, Any] = field(default_factory=dict)
    """Flattened."""
    results: dict[str, float | str] = field(default_factory=dict)
    metrics: dict[str, Series] = field(default_factory=dict)

    def attempts(self) -> list[Attempt]:
        return self.run.attempts if self.run else []

    def value(self, key: str) -> Any:
        """Of a key as `resolved` gives it."""
        kind, _, name = key.partition(" ")
        if kind in ("last", "min", "max"):
            return getattr(self.metrics[name], kind) if name in self.metrics else MISSING
        own = {"run": self.label, "status": self.status, "age": -self.changed_at}
        return {"own": own, "hparam": self.hparams, "final": self.results}[kind].get(name, MISSING)


def folders(paths: Sequence[Path], *, nested: bool = False, is_quiet: bool = False) -> dict[str, Path]:
    """By label. A path that is a run stands for itself alone, unless `nested`."""
    found: dict[str, Path] = {}
    empty = []
    for path in paths:
        root = located(path)
        inside = [root] if (root / format.FILE_NAME).is_file() and not nested else list(folders_under(root))
        if not root.exists():
            check_is_a_run(root)
        if inside == [root] and not (nested or is_quiet) and any(root.glob(f"*/{format.FILE_NAME}")):
            layout.note(f"The runs inside {path} are left out. To take them too, add {path}/*")
        empty += [root] * (not inside)
        for folder in inside:
            is_the_path = root in (folder, folder.parent.name == DROP_IN_FOLDER and folder.parent.parent)
            label = label_of(folder, root)
            if is_the_path:
                label = str(path) + label.removeprefix(root.name)
            elif len(paths) > 1:
                label = str(path / label)
            while found.setdefault(label, folder) != folder:
                label += "'"
    if not found:
        check_is_a_run(empty[0])
    for root in () if is_quiet else empty:
        layout.note(f"{root} holds no run, and was left out")
    return found


def load(
    paths: Sequence[Path], *, nested: bool = False, with_detail: bool = False, with_course: bool = False
) -> list[Entry]:
    """One that can't be read has only a `problem`, unless it is the only one."""
    entries = [Entry(label, folder) for label, folder in folders(paths, nested=nested).items()]
    for entry in entries:
        try:
            entry.changed_at = (entry.folder / format.FILE_NAME).stat().st_mtime
            run, status, found = at_a_glance(entry.folder, with_detail=with_detail, with_course=with_course)
        except (JournalError, OSError) as error:
            if len(entries) == 1:
                raise
            entry.problem = str(error)
            continue
        entry.run, entry.status, entry.found, entry.results = run, status, found, found.results
        entry.hparams, entry.metrics = hparams.flattened(found.hparams), found.by_name()
        entry.problem = "its journal is damaged, so some events are missing" if run.damage else None
    return entries


def union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in groups for name in names))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def matching(pattern: str, names: list[str], what: str) -> list[str]:
    if found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]:
        return found
    raise click.ClickException(
        printable(f"no run has the {what} {pattern!r}. {did_you_mean(pattern, names)}")
    )


def better(name: str) -> str | None:
    """Either "min" or "max", if the last telling word of its name says which is best."""
    for word in reversed(re.findall("f1|r2|[a-z]+", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())):
        if re.fullmatch(f"({_LOWER_IS_BETTER})(e?s)?", word):
            return "min"
        if re.fullmatch(f"({_HIGHER_IS_BETTER})s?", word):
            return "max"
    return None


def headline_metrics(entries: Sequence[Entry], most: int) -> list[str]:
    """Scores on held-out data, then other scores, and else whatever came first."""
    names = union([name for name, series in entry.metrics.items() if not series.detail] for entry in entries)
    return sorted(filter(better, names), key=lambda name: not _HELD_OUT.search(name))[:most] or names[:most]


def hparams_called(given: str, entries: Sequence[Entry]) -> list[str]:
    """A dot does for a slash, and the end of a path for the whole."""
    names, wanted = union(entry.hparams for entry in entries), given.replace(".", "/")
    if given in names:
        return [given]
    exact = [name for name in names if matches(name.replace(".", "/"), [wanted])]
    return exact or [name for name in names if name.replace(".", "/").endswith(f"/{wanted}")]


def metric_keys(given: str, entries: Sequence[Entry]) -> list[str]:
    """For NAME or NAME:min, and so on. NAME may be a pattern."""
    curves, results = union(each.metrics for each in entries), union(each.results for each in entries)
    name, _, kind = given.rpartition(":")
    if given in curves or kind not in ("last", "min", "max", "final"):
        name, kind = given, "final" if given in results and given not in curves else "last"
    return [f"{kind} {each}" for each in matching(name, results if kind == "final" else curves, "metric")]


def resolved(given: str, entries: Sequence[Entry]) -> str:
    """A key for `Entry.value`: its kind, a space and a name."""
    if given in ("run", "status", "age"):
        return f"own {given}"
    is_a_metric = any(given in entry.metrics or given in entry.results for entry in entries)
    found = [name for name in hparams_called(given, entries) if not is_a_metric or name == given]
    keys = [f"hparam {name}" for name in found]
    if not keys and not is_a_metric and ":" not in given:
        matching(given, union([*each.hparams, *each.metrics, *each.results] for each in entries), "name")
    if len(keys := keys or metric_keys(given, entries)) > 1:
        names = ", ".join(key.partition(" ")[2] for key in keys[:8])
        raise click.ClickException(printable(f"{given!r} could be any of {names}"))
    return keys[0]


def text_of(value: Any) -> str:
    if value is MISSING:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def comparable(value: Any) -> str:
    """The same for 0 and 0.0, and for two NaNs."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return int(value) if re.fullmatch(r"-?\d{1,30}", str(value)) else float(value)
    return None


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


def differing(entries: Sequence[Entry]) -> list[str]:
    """The hparams that are not the same in all runs that have any."""
    having = [entry for entry in entries if entry.hparams]
    names = union(entry.hparams for entry in having)
    return [
        name for name in names if len({comparable(each.hparams.get(name, MISSING)) for each in having}) > 1
    ]


def groups(entries: Sequence[Entry], over: Sequence[str]) -> tuple[list[str], list[list[Entry]]]:
    """The hparams that tell the groups apart, and the groups."""
    ignored: set[str] = set()
    for given in over:
        ignored.update(
            hparams_called(given, entries) or matching(given, union(e.hparams for e in entries), "hparam")
        )
    names, found = [name for name in differing(entries) if name not in ignored], defaultdict(list)
    if bare := [entry.label for entry in entries if not entry.hparams]:
        layout.note(f"{counted(len(bare), 'run')} with no hparams to group by left out, such as {bare[0]}")
    for entry in (entries := [entry for entry in entries if entry.hparams]):
        found[tuple(comparable(entry.hparams.get(name, MISSING)) for name in names)].append(entry)
    if len(found) == len(entries) > 1:
        unique = [
            name
            for name in names
            if len({comparable(each.hparams.get(name)) for each in entries}) == len(entries)
        ]
        advice = "".join(f" --group-over {name}" for name in unique[:5])
        layout.note(
            "No two runs differ in that alone."
            + f" To pass over what each has of its own, add{advice}" * bool(advice)
        )
    return names, list(found.values())
