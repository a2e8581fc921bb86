"""On the writer: cuts an attempt into periods, each with its steps and with where the ranks' time went."""

import heapq
from collections import Counter, defaultdict, deque
from statistics import median

from busylog.health.signs import Period, Report, Signs

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 120.0
_STALL_SECONDS, _STALL_OVER_USUAL = 2.0, 5
_MOST_LABELS, _MOST_ODD_RANKS, _MOST_TIMERS = 8, 4, 8


class Pace:
    def __init__(self, began: float) -> None:
        self.period: Period | None = None
        self.longest_stall = 0.0
        self._began = began
        self._last: tuple[str, int] | None = None
        self._gaps: deque[float] = deque(maxlen=9)
        """The last few times between two changes of the step."""
        self._seconds: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._timers: defaultdict[str, dict[int, tuple[float, int]]] = defaultdict(dict)

    @property
    def long_gap(self) -> float:
        return _STALL_OVER_USUAL * median(self._gaps) if self._gaps else 0.0

    def add(self, report: Report) -> None:
        seconds = self._seconds[rank := report.signs.rank]
        for label, more in report.seconds.items():
            seconds[label] += more
        for name, (total, count) in report.timers.items():
            so_far = self._timers[name].get(rank, (0.0, 0))
            self._timers[name][rank] = (so_far[0] + total, so_far[1] + count)

    def follow(self, signs: Signs, now: float) -> Period | None:
        """Takes the writer's own step, and returns a period if one is over."""
        if signs.step is None or (signs.axis, signs.step) == self._last:
            return None
        self._last = (signs.axis, signs.step)
        period = self.period
        if period is None:
            self._begin(signs, now)
            return None
        gap, steps = now - period.end, signs.step - period.last_step
        if len(self._gaps) == 1 and self._gaps[0] > max(_STALL_SECONDS, _STALL_OVER_USUAL * gap):
            # The first change was a checkpoint's being loaded, with more of the start-up to come.
            period.start, period.first_step, period.steps = period.end, period.last_step, 0
            self._gaps.clear()
        if signs.axis == period.axis and steps > 0:
            period.last_step = signs.step
            period.steps += steps
        if self._gaps and gap > max(_STALL_SECONDS, self.long_gap):
            period.stalled += gap - median(self._gaps)
            self.longest_stall = max(self.longest_stall, gap)
        self._gaps.append(gap)
        period.end = now
        length = min(max((now - self._began) / 20, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        if steps > 0 and signs.axis == period.axis and (now - period.start < length or len(self._gaps) < 2):
            return None
        if steps <= 0 or signs.axis != period.axis:  # Its last gap made an unknown number of steps.
            period.steps = 0
        period.memory = signs.memory.own
        self._sum_up(period)
        self._begin(signs, now)
        return period

    def _begin(self, signs: Signs, now: float) -> None:
        self.period = Period(now, now, signs.axis, signs.step or 0, signs.step or 0)
        self._seconds.clear()
        self._timers.clear()

    def _sum_up(self, period: Period) -> None:
        shares: dict[int, dict[str, float]] = {}
        usual: dict[str, float] = defaultdict(float)
        for rank, seconds in self._seconds.items():
            if total := sum(seconds.values()):
                shares[rank] = {label: each / total for label, each in seconds.items()}
                for label, share in shares[rank].items():
                    usual[label] += share
        usual = {label: total / len(shares) for label, total in usual.items()}
        oddest = {
            rank: max((own[label] - usual[label], label) for label in own) for rank, own in shares.items()
        }
        odd = heapq.nlargest(_MOST_ODD_RANKS if len(shares) > 1 else 0, oddest, key=oddest.__getitem__)
        commonest = (label for label, _ in Counter(usual).most_common(_MOST_LABELS))
        period.labels = list(dict.fromkeys([*(oddest[rank][1] for rank in odd), *commonest]))[:_MOST_LABELS]

        def thousandths(own: dict[str, float]) -> list[int]:
            return [round(1000 * own.get(label, 0)) for label in period.labels]

        period.usual = thousandths(usual)
        period.odd = {rank: thousandths(shares[rank]) for rank in odd}
        for name, by_rank in list(self._timers.items())[:_MOST_TIMERS]:
            *others, (slowest, rank) = sorted(
                (total / count, rank) for rank, (total, count) in by_rank.items()
            )
            if len(others) >= 2:
                period.timers[name] = (rank, round(slowest, 6), round(median(mean for mean, _ in others), 6))
