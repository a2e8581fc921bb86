"""Draws the verdict on a run, from nothing but its folder."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from busylog._base.text import counted
from busylog.health import deaths, files, hangs, slowness
from busylog.health.findings import Evidence, Finding, doing, groups, near_step, ranks_named, step_of
from busylog.health.lost_time import Course, shared_out
from busylog.health.signs import Exit, Job, Period, Signs
from busylog.journal.history import own_notes
from busylog.journal.layouts import shown_axis
from busylog.journal.outline import Outline
from busylog.journal.provenance import path_of
from busylog.journal.records import Closed, Opened, StartedFrom

_CLOCKS_MAY_DIFFER_BY_SECONDS = 5.0


@dataclass
class _Attempt:
    stem: Path
    opened: float
    closed: Closed | None = None


def _attempts(run_dir: Path, outline: Outline) -> list[_Attempt]:
    """Those that only added to the run are left out, as they say nothing of how it went."""
    found: list[_Attempt] = []
    for (_, before), (_, note) in pairwise([(0, None), *own_notes(outline)]):
        follows_a_fork = isinstance(before, StartedFrom) and before.is_fork
        if isinstance(note, Opened):
            found.append(_Attempt(path_of(run_dir, note.session, ""), note.time))
        elif isinstance(note, Closed) and follows_a_fork and note.run_status == "interrupted":
            found.clear()  # The fork was cut short, so the parent's endings aren't its own.
        elif found and isinstance(note, Closed) and note.status != "crashed":  # `sync` notes a crash later.
            found[-1].closed = note
    return [each for each in found if not (each.closed and each.closed.run_status)] or found


def _job_of(attempt: _Attempt, outline: Outline, is_live: bool) -> Job | None:
    if (job := files.writers_word(attempt.stem)) is None:
        return None
    if is_live and files.has_been_given_up(attempt.stem):
        return None
    job.is_over, job.exit = not is_live, files.exit_of(attempt.stem)
    job.ranks = files.with_own_words(job, files.own_files(attempt.stem))
    for signs in job.ranks:
        # The journal can go on where the signs can't, as in a folder that was moved.
        if (
            signs.rank == job.writer
            and not signs.status
            and (closed := attempt.closed)
            and not closed.is_settled
        ):
            signs.status, signs.ended_at = closed.status, closed.time
            signs.error, signs.traceback = closed.error or "", closed.traceback or ""
    last_word = time.time() if is_live else max((each.time for each in job.ranks), default=0)
    if last_word - job.time > job.silence + _CLOCKS_MAY_DIFFER_BY_SECONDS:  # The writer itself fell silent.
        for signs in job.ranks:
            signs.silent_for = max(last_word - signs.time, 0)
    if job.world == 1 and not is_live:
        for signs in job.ranks:
            _catch_up(signs, outline)
    return job if job.ranks else None


def _catch_up(signs: Signs, outline: Outline) -> None:
    """The journal is fresher than the signs of a process that was killed."""
    counters = [each for each in outline.courses.by_counter if shown_axis(each) == signs.axis]
    curves = (curve for each in counters for curve in outline.courses.by_counter[each].values())
    if (steps := [curve.newest for curve in curves if curve.newest >= 0]) and not signs.status:
        signs.step = max(*steps, signs.step or 0)


def _without_signs(attempt: _Attempt | None, is_live: bool) -> Finding:
    closed = attempt.closed if attempt else None
    if is_live or (closed and closed.status == "finished"):
        return (
            Finding("running", "The job is running.") if is_live else Finding("finished", "The job finished.")
        )
    if closed and closed.error:
        evidence = [("traceback", closed.traceback.rstrip())] if closed.traceback else []
        kind: Any = "error" if closed.status == "failed" else "signal"
        return Finding(
            kind, f"The job ended with {closed.error}", closed.error.partition(":")[0], evidence=evidence
        )
    what = f"The job ended as {closed.status}" if closed else "The job never closed"
    return Finding("unknown", f"{what}, and why is unknown, as it kept no vital signs.")


def _trouble(job: Job, attempt: _Attempt, is_live: bool) -> list[Finding]:
    """What has ended the job or holds it up. The first is the cause, and any other tells of the same time."""
    stall = hangs.stall(job)
    failure = deaths.own_failure(job, was_stuck=stall is not None)
    # A live job may well be near its limit of memory.
    if failure and (not is_live or failure.kind != "memory" or failure.culprits):
        return [failure]
    if is_live:
        return [stall] if stall else []
    ending = deaths.ending(job)
    if ending is None and attempt.closed and attempt.closed.status != "finished":
        ending = Finding("unknown", f"The job ended as {attempt.closed.status}, and why is unknown.")
        if job.exit and attempt.closed.is_settled:
            ending = Finding(
                "error", f"The script came to its end, but the job then had {job.exit}.", str(job.exit)
            )
    if stall and ending and deaths.has_timed_out(job):
        stall.kind, stall.brief = "hang", stall.brief or "timed out"
        stall.advice = stall.advice or "Give init_process_group a longer timeout, or share that work out."
        return [stall, Finding("hang", "A collective then timed out.")]
    if not (stall and ending):
        return [ending] if ending else []
    # A script that merely sleeps or waits when it is stopped has not hung.
    is_the_cause = stall.kind == "hang" and (stall.is_clear or stall.culprits or ending.kind == "killed")
    return [stall, ending] if is_the_cause else [ending, stall]


def _pace_findings(job: Job, periods: Sequence[Period]) -> list[Finding]:
    device, slowdown = slowness.slow_device(job, periods), slowness.slowdown(job, periods)
    return [each for each in (device, slowdown) if each]


def _all_is_well(job: Job, is_live: bool) -> Finding:
    first = job.ranks[0]
    if is_live:
        return Finding("running", f"The job is running, {near_step(first, job.ranks)}.")
    return Finding("finished", "The job finished, and nothing was seen to go wrong.")


def main_finding(run_dir: Path, outline: Outline, is_live: bool) -> Finding:
    """For listing many runs, so it leaves out how fast they went."""
    attempt = next(reversed(_attempts(run_dir, outline)), None)
    if attempt is None or (job := _job_of(attempt, outline, is_live)) is None:
        return _without_signs(attempt, is_live)
    return next(iter(_trouble(job, attempt, is_live)), _all_is_well(job, is_live))


def _of_the_training(alerts: Sequence[Any], since: float) -> list[Any]:
    """The attempt's alerts about a step: the first, which is often the cause, and the latest."""
    found = [
        each for each in alerts if each.step is not None and each.level != "info" and each.wall_time >= since
    ]
    return found[:2] + found[2:][-2:]


def diagnosis(run_dir: Path, outline: Outline, is_live: bool, alerts: Sequence[Any] = ()) -> dict[str, Any]:
    attempts = _attempts(run_dir, outline)
    last = attempts[-1] if attempts else None
    job = last and _job_of(last, outline, is_live)
    if last and job:
        found = [*_trouble(job, last, is_live), *_pace_findings(job, files.periods_of(last.stem, job))]
        main, *others = found or [_all_is_well(job, is_live)]
    else:
        job, main, others = Job(), _without_signs(last, is_live), []
        if last is None and (forks := outline.all(StartedFrom)):
            main = Finding(
                "finished", f"It is a fork at step {forks[-1][1].step:,}, and no job has continued it."
            )
        if re.fullmatch(r"rank[1-9]\d*", run_dir.name) and (first := run_dir.with_name("rank0")).is_dir():
            main.advice = f"Ask about {first}, which has the vital signs of all ranks."
    evidence = [*_of_ranks(job, main, is_live), *main.evidence, *(("also", each.verdict) for each in others)]
    if cut_short := sum(not (each.closed and each.closed.status == "finished") for each in attempts[:-1]):
        evidence.append(
            ("before", f"{counted(cut_short, 'earlier attempt')} didn't finish. busylog show lists them")
        )
    alerts = _of_the_training(alerts, last.opened) if last else []
    evidence += [("alert", f"{each.title}. {each.text}") for each in alerts]
    if alerts and main.kind in ("finished", "running"):
        worst = max(alerts, key=lambda each: each.level == "error")
        what = "is running" if is_live else "finished"
        main.verdict = f"The job {what}, but had the alert {worst.title!r}."
    subject = next(iter(main.culprits or job.ranks), None)
    if subject and main.kind not in ("finished", "slow"):
        if job.exit:
            evidence.append(("ended with", str(job.exit)))
        if words := _last_words(subject, job.exit):
            evidence.append(("last words", words))
    culprit = main.culprits[0] if main.culprits and job.world > 1 else None
    return {
        "verdict": main.verdict,
        "kind": main.kind,
        "rank": culprit and culprit.rank,
        "host": culprit and culprit.host,
        "step": main.step if main.step is not None or subject is None else step_of(subject, job.ranks),
        "line": main.line or None,
        "extra_seconds": main.extra_seconds,
        "evidence": [list(pair) for pair in evidence],
        "advice": main.advice or None,
        "seconds": shared_out(_course_of(each, job if each is last else None, is_live) for each in attempts),
        "ranks": [_as_data(signs, job) for signs in job.ranks],
    }


def _of_ranks(job: Job, main: Finding, is_live: bool) -> Evidence:
    if not job.ranks or (main.kind in ("finished", "slow") and not is_live):
        return []
    if job.world == 1:
        is_told = main.kind in ("error", "fault", "signal", "hang")
        return [] if is_told else [("script", text) for _, text in groups(job.ranks, job)]
    blamed = {each.rank for each in main.culprits}
    evidence = list(groups([each for each in job.ranks if each.rank in blamed], job))
    has_followed = bool(blamed) and main.kind in ("error", "fault", "memory", "killed")
    ended = [each for each in job.ranks if each.rank not in blamed and has_followed and each.error]
    evidence += [(heading, f"then {text}") for heading, text in groups(ended, job)]
    told = blamed | {each.rank for each in ended}
    evidence += groups([each for each in job.ranks if each.rank not in told], job)
    if missing := set(range(min(job.world, 1 << 20))) - {each.rank for each in job.ranks}:
        evidence.append((ranks_named(missing), "never reported"))
    return evidence


def _last_words(signs: Signs, exit: Exit | None) -> str:
    """Without the traceback, which torch prints with the rank before each line."""
    # The parent has heard native code too. But after an error, a launcher's report is all that it heard last.
    words = exit.last_words if exit and (exit.is_own or not signs.error) else signs.last_words
    lines = (line.removeprefix(f"[rank{signs.rank}]: ") for line in words)
    return "\n".join(line for line in lines if line not in signs.traceback)


def _as_data(signs: Signs, job: Job) -> dict[str, Any]:
    names = (
        "rank",
        "host",
        "step",
        "collectives",
        "quiet_for",
        "status",
        "error",
        "traceback",
        "signal",
        "fault",
    )
    return {name: getattr(signs, name) for name in names} | {
        "doing": doing(signs, job),
        "line": signs.place.line,
        "memory": msgspec.structs.asdict(signs.memory),
        "last_words": list(signs.last_words),
    }


def _course_of(attempt: _Attempt, known: Job | None, is_live: bool) -> Course:
    closed = attempt.closed.time if attempt.closed else attempt.opened
    if (job := known if known and known.ranks else files.writers_word(attempt.stem)) is None:
        return Course(attempt.opened, attempt.opened, closed, None)
    end = max(closed, job.time, *(each.time for each in job.ranks))
    if known and is_live and time.time() - end > job.patience:  # Else the steps since are only unreported.
        end = time.time()
    return Course(job.process_began, attempt.opened, end, files.periods_of(attempt.stem, job))
