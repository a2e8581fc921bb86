"""On the writer: keeps what all ranks report, and raises the alarm when one of them hangs."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from busylog.health import files, hangs
from busylog.health.findings import Finding
from busylog.health.live.pace import Pace
from busylog.health.live.sampler import LONGEST_GAP_SECONDS
from busylog.health.signs import Job, Period, Report, Signs

QUIET_SECONDS, ALERT_SECONDS = 8.0, 50.0
"""A job is quiet after the first. The alert comes once its evidence has then been clear for the second."""
STORE_SECONDS = 2.0


class Keeper:
    def __init__(
        self, job: Job, own: Signs, stem: Path | None, alert: Callable[[Finding, Job], None]
    ) -> None:
        """`own` is the writer's own signs, which its sampler keeps up to date."""
        self._job, self._own, self._stem, self._alert = job, own, stem, alert
        self._world, job.world = job.world, 1
        self._pace, self._ranks = Pace(job.time), {own.rank: own}
        self._periods: list[Period] = []
        self._clock = 0.0
        """The seconds for which this thread has been running, so that a suspension silences nobody."""
        self._heard_at: dict[int, float] = {}
        self._stored_at = -math.inf
        self._clear_since: float | None = None
        self._has_alerted = False

    def hear(self, report: Report) -> bool:
        """Returns whether it should be stored at once."""
        self._pace.add(report)
        if (signs := report.signs) is self._own:
            return False
        before = self._ranks.get(signs.rank)
        self._ranks[signs.rank], self._heard_at[signs.rank] = signs, self._clock
        self._job.world = self._world  # Until then, a scheduler's other tasks may be jobs of their own.
        is_first_to_end = bool(signs.error or signs.signal) and not (
            before and (before.error or before.signal)
        )
        return is_first_to_end or (before is None and len(self._ranks) == self._world)

    def expect_all(self) -> None:
        self._job.world = self._world

    def tick(self, now: float, seconds: float, *, is_urgent: bool, may_store: bool) -> None:
        self._clock += min(seconds, LONGEST_GAP_SECONDS)
        if not may_store:
            self._stem = None
        if period := self._pace.follow(self._own, now):
            self._periods.append(period)
        # The journal has a lone process's steps. Of very many ranks, there is much to store.
        is_rare = (self._world == 1 and self._own.quiet_for < 1) or self._world > 500
        if is_urgent or self._clock - self._stored_at >= STORE_SECONDS * (2 if is_rare else 1):
            self.store(now)
            self._look_for_a_hang()

    def store(self, now: float) -> None:
        job, self._stored_at = self._job, self._clock
        for rank, heard_at in self._heard_at.items():
            self._ranks[rank].silent_for = self._clock - heard_at
        job.time, job.period, job.ranks = now, self._pace.period, list(self._ranks.values())
        job.patience = max(QUIET_SECONDS, self._pace.long_gap)
        periods, self._periods = self._periods, []
        if self._stem:
            path = files.beside(self._stem, files.JOB)
            with suppress(OSError):  # The journal's own writes report trouble with the folder.
                if periods:
                    with files.beside(self._stem, files.PACE).open("ab") as file:
                        file.writelines(msgspec.json.encode(period) + b"\n" for period in periods)
                (scratch := path.with_name(f".{path.name}.part")).write_bytes(msgspec.json.encode(job))
                scratch.replace(path)

    def tidy_up(self) -> None:
        """Removes the own files of the ranks whose endings are stored."""
        for signs in self._job.ranks:
            if self._stem and signs.status:
                with suppress(OSError):
                    files.beside(self._stem, f"{files.RANK}{signs.rank}").unlink()

    def _look_for_a_hang(self) -> None:
        job = self._job
        if self._own.quiet_for < job.patience or self._own.status:
            self._clear_since, self._has_alerted = None, False
            return
        if self._has_alerted:
            return
        if self._stem:
            silent = [each.rank for each in job.ranks if each.silent_for > job.silence]
            paths = (files.beside(self._stem, f"{files.RANK}{rank}") for rank in silent)
            job = msgspec.structs.replace(job, ranks=files.with_own_words(job, paths))
        if (finding := hangs.stall(job)) is None or not finding.is_clear:
            self._clear_since = None
            return
        self._clear_since = self._clock if self._clear_since is None else self._clear_since
        is_unheard_of = self._own.quiet_for > 2 * self._pace.longest_stall
        if is_unheard_of and self._clock - self._clear_since >= ALERT_SECONDS:
            self._has_alerted = True
            self._alert(finding, job)
