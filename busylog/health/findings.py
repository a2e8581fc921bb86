"""What a look at the signs has found, and the words for ranks and their states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from busylog._base.text import counted, duration
from busylog.health.signs import Job, Memory, Signs

Kind = Literal[
    "error",
    "fault",
    "memory",
    "killed",
    "time limit",
    "signal",
    "hang",
    "slow",
    "running",
    "finished",
    "unknown",
]
Evidence = list[tuple[str, str]]
"""Each is a heading and a text."""
_MOST_RANGES, _MOST_GROUPS = 8, 6


@dataclass
class Finding:
    kind: Kind
    verdict: str
    """It names no rank but a culprit."""
    brief: str = ""
    culprits: Sequence[Signs] = ()
    line: str = ""
    evidence: Evidence = field(default_factory=list)
    advice: str = ""
    extra_seconds: float | None = None
    step: int | None = None
    is_clear: bool = False
    """Whether it is sure enough to wake someone."""


def ranks_named(ranks: Iterable[int]) -> str:
    """As in "ranks 0, 2-7"."""
    ranks = sorted(ranks)
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = f" and more ({len(ranks):,} in all)" if len(ranges) > _MOST_RANGES else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(ranges[:_MOST_RANGES])}{more}"


def who(culprits: Sequence[Signs], world: int, *, with_host: bool = True) -> str:
    if world == 1:
        return "the script"
    if len(culprits) == world:
        return "every rank"
    others = f" and {counted(len(culprits) - 1, 'other')}" if len(culprits) > 1 else ""
    host = f" (on {culprits[0].host})" if with_host else ""
    return f"rank {culprits[0].rank}{host}{others}"


def step_of(signs: Signs, ranks: Sequence[Signs]) -> int | None:
    """A rank that fell silent got further than it last said, and others can't have got far without it."""
    if signs.step is not None and (signs.status or signs.quiet_for >= 1):
        return signs.step
    return max(
        (each.step for each in ranks if each.step is not None and each.axis == signs.axis), default=None
    )


def near_step(signs: Signs, ranks: Sequence[Signs]) -> str:
    step = step_of(signs, ranks)
    return "before any step" if step is None else f"near {signs.axis} {step:,}"


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def fullness(memory: Memory) -> str:
    whose = "the machine's" if memory.is_the_machines else "its limit of"
    return f"{memory.share:.0%} of {whose} {size(memory.limit)}"


def doing(signs: Signs, job: Job) -> str:
    """What a rank is doing, or how it ended. It has no figure that alike ranks would differ in."""
    if signs.fault:
        return f"died at {signs.place} ({signs.fault})"
    if signs.echo or (signs.error and signs.error == signs.signal):
        ending = f"lost touch with another rank ({signs.echo})" if signs.echo else f"got {signs.signal}"
        return f"{ending}, {_whereabouts(signs)}" if signs.quiet_for >= 2 else ending
    if signs.status:
        return f"raised {signs.error.splitlines()[0][:200]}" if signs.error else "closed its bus"
    if signs.is_frozen:
        return f"in native code that keeps the GIL, at {signs.place}"
    if signs.silent_for > job.silence:
        return f"silent, and last seen at {signs.place}"
    if signs.quiet_for < 1:
        return f"{'gone' if job.is_over else 'running'}, and last seen at {signs.place}"
    return _whereabouts(signs)


def _whereabouts(signs: Signs) -> str:
    is_news = signs.place.excuse and not signs.place.line.endswith(signs.place.excuse)
    excuse = f"{signs.place.excuse}, " if is_news else ""
    state = "waiting" if signs.place.is_waiting else "busy" if signs.is_busy else "still"
    return f"{excuse}{state} at {signs.place}"


def groups(ranks: Sequence[Signs], job: Job) -> Iterator[tuple[str, str]]:
    """Gives the ranks that are doing the same, smallest group first."""
    alike: dict[str, list[Signs]] = {}
    for signs in ranks:
        alike.setdefault(doing(signs, job), []).append(signs)
    found = sorted(alike.items(), key=lambda pair: len(pair[1]))
    left_out = found[_MOST_GROUPS - 1 : -1]
    del found[_MOST_GROUPS - 1 : -1]
    for text, members in found:
        yield ranks_named(each.rank for each in members), f"{text}\n{_figures(members)}".rstrip()
    if left_out:
        yield "", f"and {counted(sum(len(members) for _, members in left_out), 'rank')} elsewhere"


def _figures(members: Sequence[Signs]) -> str:
    def span(numbers: list[int]) -> str:
        return " to ".join(f"{each:,}" for each in sorted({min(numbers), max(numbers)}))

    parts = []
    if steps := [each.step for each in members if each.step is not None]:
        parts.append(f"{members[0].axis} {span(steps)}")
    if any(counts := [each.collectives for each in members]):
        parts.append(f"{span(counts)} collectives begun")
    if (quiet := min(each.quiet_for for each in members)) >= 1:
        parts.append(f"quiet for {duration(quiet)}")
    if len(hosts := {each.host for each in members}) == 1:
        parts.append(f"on {hosts.pop()}")
    is_stale = any(not each.status and each.quiet_for < 1 for each in members)
    return ("at the last report: " if is_stale else "") + ", ".join(parts)
