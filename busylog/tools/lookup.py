"""Finds the metrics and hparams that a name or a pattern on the command line stands for."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from busylog._base.text import did_you_mean, matches
from busylog.errors import BusylogError
from busylog.reading.labels import Labels
from busylog.tools.catalog import LABELS, SCORES, Entry, Key

T = TypeVar("T")
_LOWER_IS_BETTER = r"loss|err|error|ppl|perplexity|nll|r?mse|mae|[wc]er|fid|bp[bc]"
_HIGHER_IS_BETTER = (
    r"acc|accuracy|score|reward|return|f1|r2|auc|auroc|bleu|rouge|m?iou|map|precision|recall|psnr|ssim|top|dice"
    r"|ndcg|mrr|success"
)
_DEVIATIONS = {"std", "stddev", "stdev", "stderr", "sem", "var", "variance", "deviation"}
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)


def union(groups: Iterable[Iterable[T]]) -> list[T]:
    return list(dict.fromkeys(name for names in groups for name in names))


def matching(pattern: str, names: list[str], what: str) -> list[str]:
    if found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]:
        return found
    raise BusylogError(f"no run has the {what} {pattern!r}. {did_you_mean(pattern, names)}")


def _words(name: str) -> list[str]:
    return re.findall("f1|r2|[a-z]+", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _is_a_deviation(name: str) -> bool:
    return not _DEVIATIONS.isdisjoint(_words(name))


def better(name: str) -> str | None:
    """Whether a metric's "min" or "max" is best, judged by the last known word in its name. Else None."""
    for word in reversed([] if _is_a_deviation(name) else _words(name)):
        if re.fullmatch(f"({_LOWER_IS_BETTER})(e?s)?", word):
            return "min"
        if re.fullmatch(f"({_HIGHER_IS_BETTER})s?", word):
            return "max"
    return None


def headline_metrics(entries: Sequence[Entry], most: int) -> list[str]:
    """The main metrics: held-out scores, then others, then their parts. With none, the first logged."""
    names = union([name for name, series in entry.metrics.items() if not series.detail] for entry in entries)
    scores = sorted(filter(better, names), key=lambda name: (not _HELD_OUT.search(name), name.count("/") > 1))
    return (scores or sorted(names, key=_is_a_deviation))[:most]


def hparams_called(given: str, entries: Sequence[Entry]) -> list[str]:
    """The hparams that `given` names. A dot may stand for a slash, and a path's end for the whole path."""
    names, wanted = union(entry.hparams for entry in entries), given.replace(".", "/")
    if given in names:
        return [given]
    exact = [name for name in names if matches(name.replace(".", "/"), [wanted])]
    return exact or [name for name in names if name.replace(".", "/").endswith(f"/{wanted}")]


def metric_keys(given: str, entries: Sequence[Entry]) -> list[Key]:
    """The keys for NAME, or for NAME:min, :max, :last or :final. NAME may be a pattern."""
    curves, results = union(each.metrics for each in entries), union(each.results for each in entries)
    name, _, kind = given.rpartition(":")
    if given in curves or kind not in SCORES:
        name, kind = given, "final" if given in results and given not in curves else "last"
    return [Key(each, kind) for each in matching(name, results if kind == "final" else curves, "metric")]


def usual_keys(entries: Sequence[Entry]) -> list[Key]:
    """The best values of three main metrics, and three results, with numbers before texts."""
    curves = [Key(name, better(name) or "last") for name in headline_metrics(entries, 3)]
    numbers = [name for each in entries for name, value in each.results.items() if not isinstance(value, str)]
    results = union([numbers, *(each.results for each in entries)])
    return curves + [Key(name, "final") for name in results[:3]]


def resolved(given: str, entries: Sequence[Entry]) -> Key:
    """The one key that `given` names."""
    is_labelled = given in LABELS and (
        any(each.labels != Labels() for each in entries) or not hparams_called(given, entries)
    )
    if given in ("run", "status", "age") or is_labelled:
        return Key(given, "own")
    is_a_metric = any(given in entry.metrics or given in entry.results for entry in entries)
    keys = [
        Key(name, "hparam") for name in hparams_called(given, entries) if not is_a_metric or name == given
    ]
    if not keys and not is_a_metric and ":" not in given:
        matching(given, union([*each.hparams, *each.metrics, *each.results] for each in entries), "name")
    if len(keys := keys or metric_keys(given, entries)) > 1:
        raise BusylogError(f"{given!r} could be any of {', '.join(key.name for key in keys[:8])}")
    return keys[0]
