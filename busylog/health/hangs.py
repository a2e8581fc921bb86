"""Finds the rank that a quiet job is waiting for.

The victims make the noise. The culprit is the one that is not waiting: it is silent, or has begun fewer
collectives, or is somewhere else.
"""

from collections import Counter
from collections.abc import Sequence

from busylog._base.text import duration
from busylog.health.findings import Finding, near_step, who
from busylog.health.signs import Job, Signs

_LOOK_AT_THE_LINE = "Look at what that line waits for, such as a file, a lock or a worker."
_USE_NO_WORKERS = "Run with num_workers=0, so that the dataset's own line shows here."
_KEEP_IN_STEP = "Check that all ranks have as many batches, and look for a collective under an `if`."


def stall(job: Job) -> Finding | None:
    """Returns None unless the job is quiet. A finding of the kind "running" is a pause, and no hang."""
    left = [each for each in job.ranks if each.status == "finished"]
    silent = [each for each in job.ranks if _is_silent(each, job)]
    heard = [each for each in job.ranks if not (each.status == "finished" or _is_silent(each, job))]
    # Ranks fall quiet a moment apart, and one that went on for a while is no less stuck.
    quiet = max((each.quiet_for for each in heard), default=0)
    if heard and (quiet < job.patience or any(each.quiet_for < job.patience / 2 for each in heard)):
        return None
    if not heard and not silent:
        return None
    quiet = quiet or max((each.silent_for for each in silent), default=0)
    length = f" for {duration(quiet)}" if quiet >= job.patience else ""
    opening = f"The job {'was' if job.is_over else 'has been'} stuck{length}"
    if silent:
        return _of_silent(job, silent, opening, is_awaited=bool(heard))
    if odd := _not_waiting(heard):
        return _of_straggler(job, odd, opening, length)
    if left and all(each.place.is_waiting for each in heard):
        verdict = f"{opening}, probably because {who(left, job.world)} left while the others had work to do."
        return _hang(job, verdict, left, "Give every rank the same number of batches.")
    if odd := _out_of_step(heard):
        verdict = (
            f"{opening}, probably because {who(odd, job.world)} skipped a collective or ran out of batches. "
            f"It is at {odd[0].place.line or odd[0].place}, {near_step(odd[0], job.ranks)}."
        )
        return _hang(job, verdict, odd, _KEEP_IN_STEP, is_clear=all(each.place.is_waiting for each in heard))
    return _of_all_alike(job, heard, opening, length)


def _is_silent(signs: Signs, job: Job) -> bool:
    return not signs.status and (signs.is_frozen or signs.silent_for >= max(job.patience, job.silence))


def _not_waiting(ranks: Sequence[Signs]) -> list[Signs]:
    counts = [each.collectives for each in ranks]
    working = [each for each in ranks if not each.place.is_waiting]
    if min(counts) < max(counts):
        fewest = min(counts)
        behind = [each for each in working if each.collectives == fewest]
        if behind or not working:
            return behind or [each for each in ranks if each.collectives == fewest]
    return working if len(working) < len(ranks) else []


def _out_of_step(ranks: Sequence[Signs]) -> list[Signs]:
    """These ranks have begun as many collectives as the rest, so one that is further on has left some out."""
    if len(ranks) < 2 or not ranks[0].collectives:
        return []
    lines = Counter(each.place.line for each in ranks)
    usual, count = lines.most_common(1)[0]
    if len(lines) > 1 and 2 * count > len(ranks):
        return [each for each in ranks if each.place.line != usual]
    steps = [each.step or 0 for each in ranks]
    ahead = [each for each, step in zip(ranks, steps, strict=True) if step > min(steps)]
    return ahead if min(steps) and 2 * len(ahead) <= len(ranks) else []


def _of_silent(job: Job, silent: list[Signs], opening: str, *, is_awaited: bool) -> Finding:
    first, where = silent[0], near_step(silent[0], job.ranks)
    if frozen := [each for each in silent if each.is_frozen]:
        verdict = (
            f"{opening}, because {who(frozen, job.world)} stayed in native code that keeps the GIL, "
            f"at {frozen[0].place}, {where}."
        )
        advice = "Run `py-spy dump --native` on that process to see the native stack."
        return _hang(job, verdict, frozen, advice, is_clear=is_awaited and not frozen[0].place.excuse)
    verdict = (
        f"{opening}, because {who(silent, job.world)} stopped answering {where}. It was probably stopped, "
        f"killed or cut off, and was last seen at {first.place.line or first.place}."
    )
    advice = f"Look at the process, and at `dmesg`, on {first.host}."
    culprits = silent if is_awaited else []
    return _hang(job, verdict, culprits, advice, is_clear=is_awaited and not first.place.excuse)


def _of_straggler(job: Job, odd: list[Signs], opening: str, length: str) -> Finding:
    first, subject = odd[0], who(odd, job.world)
    where = f"at {first.place}, {near_step(first, job.ranks)}"
    if any(each.is_busy for each in odd):
        verb = "had been" if job.is_over else "have been"
        verdict = f"The other ranks {verb} waiting{length} for {subject}, which was busy {where}."
        return Finding("running", verdict, line=first.place.line)
    if excuse := first.place.excuse:
        verdict = (
            f"The job {'waited' if job.is_over else 'has waited'}{length} for {subject}, {excuse}, {where}."
        )
        return Finding("running", verdict, line=first.place.line)
    if first.place.is_loading:
        verdict = f"{opening}, because {subject} hung waiting for its DataLoader {where}."
        return _hang(job, verdict, odd, _USE_NO_WORKERS, is_clear=True)
    verdict = f"{opening}, because {subject} hung {where}."
    return _hang(job, verdict, odd, _LOOK_AT_THE_LINE, is_clear=True)


def _of_all_alike(job: Job, ranks: list[Signs], opening: str, length: str) -> Finding:
    first = ranks[0]
    where = f"at {first.place}, {near_step(first, job.ranks)}"
    if busy := [each for each in ranks if each.is_busy or each.place.excuse]:
        state, place = busy[0].place.excuse or "busy", busy[0].place
        verdict = f"The job {'had' if job.is_over else 'has'} logged no new step{length}, and was {state}"
        return Finding("running", verdict + ("." if state == "idle" else f", at {place}."), line=place.line)
    if all(each.place.is_loading for each in ranks):
        verdict = f"{opening}, waiting for a DataLoader {where}."
        return _hang(job, verdict, (), _USE_NO_WORKERS, first.place.line, is_clear=True)
    if all(each.place.is_waiting for each in ranks):
        verdict = f"{opening} in a collective {where}. Which rank is at fault is unknown."
        if len({each.place.line for each in ranks}) > 1:
            verdict = (
                f"{opening}, with its ranks in different collectives {near_step(first, job.ranks)}. "
                "One of them probably ran out of batches or skipped a collective, and which is unknown."
            )
            return _hang(job, verdict, (), _KEEP_IN_STEP, is_clear=True)
        is_whole = len(ranks) == job.world > 1
        advice = "Look at the network, with NCCL_DEBUG=INFO." if is_whole else "Build a Bus on every rank."
        return _hang(job, verdict, (), advice, first.place.line, is_clear=is_whole)
    verdict = f"{opening.replace('stuck', 'probably stuck')} {where}."
    return _hang(job, verdict, (), _LOOK_AT_THE_LINE, first.place.line)


def _hang(
    job: Job, verdict: str, culprits: Sequence[Signs], advice: str, line: str = "", *, is_clear: bool = False
) -> Finding:
    shown = (culprits or job.ranks)[0].place
    brief = f"{who(culprits, job.world, with_host=False)} hung" if culprits and job.world > 1 else "hung"
    evidence = [("stack", "\n".join(shown.stack))] if shown.stack else []
    return Finding("hang", verdict, brief, culprits, line or shown.line, evidence, advice, is_clear=is_clear)
