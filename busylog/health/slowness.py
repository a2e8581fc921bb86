"""Says when steps became slower, and where the extra time goes."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from statistics import median, quantiles

from busylog._base.text import duration
from busylog.health.findings import Finding, size, who
from busylog.health.places import COLLECTING, COMPILING, LOADING, WAITING
from busylog.health.signs import Job, Period, Signs

_LEAST_SLOWDOWN, _LEAST_SLOW_SECONDS = 1.2, 3.0
_FEWEST_BEFORE, _FEWEST_SLOW = 2, 4
_SAMPLES_A_SECOND = 10
_ADVICE = {
    COLLECTING: "Call gc.freeze() once the data is loaded, and look for a list that keeps growing.",
    COMPILING: "Run with TORCH_LOGS=recompiles. A shape or a Python number probably keeps changing.",
}


def _length(periods: Sequence[Period]) -> float:
    return sum(period.end - period.start for period in periods)


def slowdown(job: Job, all_periods: Sequence[Period]) -> Finding | None:
    # A stall, such as an evaluation, would count against whoever made it.
    periods = [each for each in all_periods if each.steps and not each.stalled and each.end > each.start]
    periods = [each for each in periods if each.axis == periods[-1].axis]
    if len(periods) < _FEWEST_BEFORE + _FEWEST_SLOW:
        return None
    start, stop = _slowest_stretch([math.log(each.pace) for each in periods])
    before, during = periods[:start], periods[start:stop]
    usual, paces = median(each.pace for each in before), [each.pace for each in during]
    is_throughout = quantiles(paces)[0] > usual * (1 + _LEAST_SLOWDOWN) / 2
    if median(paces) < usual * _LEAST_SLOWDOWN or not is_throughout or _length(during) < _LEAST_SLOW_SECONDS:
        return None
    slow, first = median(paces), during[0]
    until = "" if stop >= len(periods) - 1 else f" to {during[-1].last_step:,}"
    news = (
        f"From about {first.axis} {first.first_step:,}{until}, steps took {duration(slow - usual)} longer "
        f"({duration(slow)}, up from {duration(usual)})"
    )
    finding = _explained(job, news, before, during[1:], usual / slow)
    finding.step, finding.extra_seconds = first.first_step, slow - usual
    if during[-1].memory > 1.2 * before[-1].memory > 0:
        grown = f"The writer's process grew from {size(before[-1].memory)} to {size(during[-1].memory)}"
        finding.evidence.append(("memory", grown))
    return finding


def _slowest_stretch(values: Sequence[float]) -> tuple[int, int]:
    """The stretch that stands out most from all that came before it."""
    sums = list(accumulate(values, initial=0.0))

    def contrast(start: int, stop: int) -> float:
        rise = (sums[stop] - sums[start]) / (stop - start) - sums[start] / start
        return rise * math.sqrt(start * (stop - start) / stop)

    start, stop = _FEWEST_BEFORE, len(values)
    for _ in range(2):
        start = max(range(_FEWEST_BEFORE, stop - _FEWEST_SLOW + 1), key=lambda each: contrast(each, stop))
        stop = max(range(start + _FEWEST_SLOW, len(values) + 1), key=lambda each: contrast(start, each))
    return start, stop


def _shares(periods: Sequence[Period], rank: int | None) -> Counter[str]:
    """The share of its time that a rank spent at each place. None stands for the mean of all ranks."""
    found: dict[str, float] = Counter()  # type: ignore[assignment]
    total = 1000 * _length([each for each in periods if each.labels])
    for period in periods:
        thousandths = period.usual if rank is None else period.odd.get(rank, period.usual)
        for label, part in zip(period.labels, thousandths, strict=False):
            found[label] += part * (period.end - period.start) / total
    return found  # type: ignore[return-value]


def _extra(
    before: Sequence[Period], during: Sequence[Period], ratio: float, rank: int | None
) -> dict[str, float]:
    """For each place, its share of the time that a step has gained. `ratio` is the old pace over the new."""
    old = _shares(before, rank)
    return {
        label: (share - old[label] * ratio) / (1 - ratio) for label, share in _shares(during, rank).items()
    }


def _explained(
    job: Job, news: str, before: Sequence[Period], during: Sequence[Period], ratio: float
) -> Finding:
    usual = _extra(before, during, ratio, None)
    if blamed := _straggler(job, before, during, ratio, usual):
        signs, label = blamed
        verdict = f"{news}, because {who([signs], job.world)} spent that {_at(label)}."
        advice = _ADVICE.get(label, f"Look at that line, and at what else runs on {signs.host}.")
        return Finding("slow", verdict, f"rank {signs.rank} is slow", [signs], _line(label), advice=advice)
    places = sorted(usual.items(), key=lambda pair: -pair[1])[:3]
    evidence = [
        (
            "extra time",
            "\n".join(f"{min(share, 1):.0%} {_at(label)}" for label, share in places if share > 0.1),
        )
    ]
    if not places or places[0][1] < 0.4:
        advice = "Look at what else runs on the machines, and at their temperatures."
        return Finding("slow", f"{news}. No one line has the extra time.", "slowed", advice=advice)
    label = places[0][0]
    whose = "Most of the extra time" if job.world == 1 else "Over all ranks, most of the extra time"
    advice = _ADVICE.get(label, "Look at what that line does, or waits for.")
    return Finding(
        "slow", f"{news}. {whose} went {_at(label)}.", "slowed", (), _line(label), evidence, advice
    )


def _straggler(
    job: Job, before: Sequence[Period], during: Sequence[Period], ratio: float, usual: dict[str, float]
) -> tuple[Signs, str] | None:
    """The one rank that has most of the extra time at a place where the others don't."""
    if (count := len(job.ranks)) < 2:
        return None
    suspects = Counter(rank for period in during for rank in period.odd).most_common(8)
    excess: dict[int, tuple[float, str]] = {}
    for rank, _ in suspects:
        extra = _extra(before, during, ratio, rank).items()
        own = (((share - usual[label]) * count / (count - 1), label) for label, share in extra)
        excess[rank] = max((each for each in own if not each[1].endswith(WAITING)), default=(0.0, ""))
    if not excess:
        return None
    rank, *others = sorted(excess, key=lambda each: excess[each], reverse=True)
    most, label = excess[rank]
    # Three times the deviation that sampling alone gives to the difference of two ranks' shares.
    noise = 3 * math.sqrt(0.5 / (_SAMPLES_A_SECOND * _length(during))) / (1 - ratio)
    if most < max(0.5, noise) or (others and excess[others[0]][0] > 0.7 * most):
        return None
    return next(((signs, label) for signs in job.ranks if signs.rank == rank), None)


def _at(label: str) -> str:
    return f"in {label}" if label in _ADVICE else f"at {label}"


def _line(label: str) -> str:
    return "" if label in _ADVICE else label.removesuffix(WAITING).removesuffix(LOADING)


def slow_device(job: Job, periods: Sequence[Period]) -> Finding | None:
    """Ranks that wait in a timed block are slow there too. So only one rank apart from several counts."""
    found: list[Finding] = []
    timed = [period for period in periods if period.timers]
    for name in dict.fromkeys(name for period in timed for name in period.timers):
        laps = [period.timers[name] for period in timed if name in period.timers]
        laps = laps[-max(len(laps) // 4, _FEWEST_SLOW) :]
        rank = Counter(rank for rank, _, _ in laps).most_common(1)[0][0]
        slow = [
            (own, usual) for slowest, own, usual in laps if slowest == rank and own > _LEAST_SLOWDOWN * usual
        ]
        culprits = [signs for signs in job.ranks if signs.rank == rank]
        if culprits and len(slow) >= max(_FEWEST_SLOW, 0.8 * len(laps)):
            own, usual = map(median, zip(*slow, strict=True))
            verdict = (
                f"The GPU of {who(culprits, job.world)} is slower than the others', or has more work. "
                f"Its timer {name!r} takes {duration(own)}, and theirs {duration(usual)}."
            )
            advice = f"Look at that GPU's clock and temperature on {culprits[0].host}, and at its batches."
            brief = f"rank {rank} is slow"
            found.append(Finding("slow", verdict, brief, culprits, advice=advice, extra_seconds=own - usual))
    worst = max(found, key=lambda each: each.extra_seconds or 0, default=None)
    paces = [period.pace for period in timed if period.steps]
    # A timer that is a small part of a step costs the job nothing.
    return worst if worst and paces and (worst.extra_seconds or 0) > 0.03 * median(paces) else None
