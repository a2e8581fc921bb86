"""Tells a job's first failure from its echoes."""

import re
from collections.abc import Sequence
from typing import Any

from busylog._base.text import duration
from busylog.health.findings import Evidence, Finding, fullness, near_step, size, who
from busylog.health.places import place_of
from busylog.health.signs import Exit, Job, Signs

_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_OF_A_SIGNAL = re.compile(
    r"^SystemExit|\bsignal|SIG(TERM|USR|HUP)|Interrupt|Terminat|Preempt|exited unexp", re.IGNORECASE
)
_DEAD_WORKER = re.compile(r"RuntimeError: DataLoader worker \(pid")
_FULL = 0.9
_KILL_COUNTS_FOR_SECONDS, _NEAR_THE_LIMIT_SECONDS = 30.0, 120.0
_FAULTS = {"Segmentation fault": "a segmentation fault", "Aborted": "an abort"}
_NATIVE_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_LESS_MEMORY = (
    "Ask for more memory, or use fewer loader workers. Each worker may come to copy the whole dataset."
)


def has_timed_out(job: Job) -> bool:
    """NCCL's watchdog ends a wait with an abort."""
    return any(each.fault == "Aborted" or (each.echo and _TIMEOUT.search(each.error)) for each in job.ranks)


def own_failure(job: Job, *, was_stuck: bool) -> Finding | None:
    """A failure that no other rank can have caused."""
    faulted = [each for each in job.ranks if each.fault and not (was_stuck and each.fault == "Aborted")]
    raised = [each for each in job.ranks if _has_raised(each)]
    # A rank may crash on its way out, after its error or another's.
    if raised:
        return _of_error(job, sorted(raised, key=lambda each: each.ended_at))
    if faulted:
        return _of_fault(job, faulted)
    return _of_memory(job)


def _has_raised(signs: Signs) -> bool:
    is_the_signals = signs.was_signalled and _OF_A_SIGNAL.search(signs.error.partition("\n")[0])
    return signs.status == "failed" and bool(signs.error) and not (signs.echo or is_the_signals)


def _of_dead_worker(job: Job, raised: list[Signs]) -> Finding:
    """torch raises this at whatever line the script has come to."""
    first = raised[0]
    verdict = (
        f"The job failed because a DataLoader worker of {who(raised, job.world)} died, "
        f"{near_step(first, job.ranks)}. torch said: {_message_of(first)}"
    )
    advice = f"A worker that is killed has most often run out of memory, or of shared memory. {_LESS_MEMORY}"
    culprits = raised if len(raised) < job.world else []
    brief = _brief(job, culprits, "a worker died")
    return Finding("error", verdict, brief, culprits, "", _memory_of(first), advice)


def _message_of(signs: Signs) -> str:
    message = signs.error.partition("\n")[0].partition(": ")[2]
    if message.startswith("Caught ") and signs.traceback:  # A worker's own error comes last.
        message = signs.traceback.rstrip().rpartition("\n")[2]
    return message.strip()[:300]


def _of_error(job: Job, raised: list[Signs]) -> Finding:
    first = raised[0]
    if _DEAD_WORKER.match(first.error):
        return _of_dead_worker(job, raised[:1])
    name = first.error.partition(":")[0].rpartition(".")[2]
    alike = [each for each in raised if each.error.partition(":")[0] == first.error.partition(":")[0]]
    frames = [(file, int(line), function) for file, line, function in _FRAME.findall(first.traceback)]
    line = place_of(tuple(reversed(frames))).line
    doubt = "" if len(alike) == len(raised) else "probably "
    message = _message_of(first)
    at = f" at {line}" if line else ""
    verdict = f"The job {doubt}failed because {who(alike, job.world)} raised {name}{at}, "
    verdict += near_step(first, job.ranks) + (f". It said: {message}" if message else ".")
    evidence = [("traceback", first.traceback.rstrip())] if first.traceback else []
    advice = ""
    if first.allocator:
        evidence.append(("allocator", first.allocator))
    if "OutOfMemory" in name:
        advice = (
            "Use a smaller batch. If much is reserved but not allocated, set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    elif _was_short_of_memory(first):
        evidence += _memory_of(first)
        advice = _LESS_MEMORY
    culprits = alike if len(alike) < job.world else []
    return Finding("error", verdict, _brief(job, culprits, name), culprits, line, evidence, advice)


def _of_fault(job: Job, faulted: list[Signs]) -> Finding:
    first = faulted[0]
    what = _FAULTS.get(first.fault, f"a native fault ({first.fault})")
    verdict = (
        f"The job died because {who(faulted, job.world)} had {what} at {first.place}, "
        f"{near_step(first, job.ranks)}."
    )
    evidence = [("stack", "\n".join(first.place.stack))]
    advice = (
        "The fault is in native code under that line. The job's standard error may have its last message."
    )
    culprits = faulted if len(faulted) < job.world else []
    brief = _brief(job, culprits, first.fault.lower())
    return Finding("fault", verdict, brief, culprits, first.place.line, evidence, advice)


def _was_short_of_memory(signs: Signs) -> bool:
    return signs.memory.share >= _FULL or _saw_a_kill(signs)


def _saw_a_kill(signs: Signs) -> bool:
    return signs.time - signs.memory.killed_at < _KILL_COUNTS_FOR_SECONDS


def _unaccounted(job: Job) -> list[Signs]:
    return [each for each in job.ranks if not (each.status or each.was_signalled)]


def _vanished(job: Job) -> list[Signs]:
    """The ranks that went without a word while others were still there to end."""
    unaccounted = _unaccounted(job)
    if not any(each.was_signalled or each.echo for each in job.ranks):
        return []
    silent = [each for each in unaccounted if each.silent_for > job.silence]
    is_the_writer_gone = any(each.rank == job.writer for each in unaccounted)
    is_told_apart = len(unaccounted) == 1 or (is_the_writer_gone and 2 * len(unaccounted) <= job.world)
    return silent or (unaccounted if is_told_apart else [])


def _of_memory(job: Job) -> Finding | None:
    if job.exit and job.exit.is_own and job.exit.signal != "SIGKILL":
        return None
    vanished = _vanished(job)
    dead = vanished or _unaccounted(job)
    seen_on = {each.host for each in job.ranks if _saw_a_kill(each)}
    if not (short := [each for each in dead if each.host in seen_on or each.memory.share >= _FULL]):
        return None
    if any(each.status for each in job.ranks) and not vanished:  # The job ended in some other way.
        return None
    first = max(short, key=lambda each: each.memory.own)
    culprits = short if vanished else []
    subject = who(culprits, job.world) if culprits else "the job"
    doubt = "" if first.host in seen_on else "probably "
    verdict = (
        f"The kernel {doubt}killed {subject} for lack of memory, {near_step(first, job.ranks)}. "
        f"Memory was last seen at {fullness(first.memory)}."
    )
    brief = _brief(job, culprits, "out of memory")
    return Finding("memory", verdict, brief, culprits, "", _memory_of(first), _LESS_MEMORY)


def _memory_of(signs: Signs) -> Evidence:
    if not (memory := signs.memory).limit:
        return []
    return [
        (
            "memory",
            f"{size(memory.used)} on {signs.host}, {fullness(memory)}. The process had {size(memory.own)}",
        )
    ]


def ending(job: Job) -> Finding | None:
    """How a job ended that had no failure of its own. None if it has finished."""
    if not job.ranks or all(each.status == "finished" for each in job.ranks):
        return None
    signalled = sorted((each for each in job.ranks if each.was_signalled), key=lambda each: each.signal_at)
    echoes = [each for each in job.ranks if each.echo and not each.was_signalled]
    if vanished := _vanished(job):
        return _of_kill(job, vanished)
    if signalled:
        is_the_odd_one = len(signalled) + len(echoes) == job.world and 2 * len(signalled) <= job.world
        return _of_signal(job, signalled[0], signalled if is_the_odd_one else [])
    if echoes:
        return _of_echoes(job, echoes[0])
    if any(each.status for each in job.ranks):
        return None
    return _of_kill(job, [])


def _is_at_the_limit(signs: Signs, time: float) -> bool:
    return abs(signs.time_limit - time) < _NEAR_THE_LIMIT_SECONDS


def _of_time_limit(job: Job, signs: Signs, doubt: str) -> Finding:
    verdict = f"The job {doubt}reached its scheduler's time limit, {near_step(signs, job.ranks)}."
    advice = "Ask for more time, or start it again from its last checkpoint."
    return Finding("time limit", verdict, "time limit", advice=advice)


def _of_signal(job: Job, first: Signs, culprits: Sequence[Signs]) -> Finding:
    where = near_step(first, job.ranks)
    if first.signal == "SIGINT":
        return Finding("signal", f"The job was stopped with Ctrl-C, {where}.", "Ctrl-C")
    # A scheduler may be asked for a warning some minutes ahead.
    is_a_warning = first.signal.startswith("SIGUSR") and 0 < first.time_limit - first.signal_at < 1800
    if is_a_warning or _is_at_the_limit(first, first.signal_at):
        return _of_time_limit(job, first, "")
    to = f" to {who(culprits, job.world)}" if culprits else ""
    guess = "its terminal was closed" if first.signal == "SIGHUP" else "it was pre-empted or cancelled"
    if first.signal == "SIGTERM" and len(job.ranks) < max(job.world, job.launched):
        guess += ", or a rank that doesn't report here failed, and the launcher stopped the rest"
    verdict = f"The job was stopped by {first.signal}{to}, {where}. Probably {guess}."
    left = first.time_limit - first.signal_at
    evidence = [("time limit", f"{duration(left)} was left")] if left > 0 else []
    brief = _brief(job, culprits, first.signal)
    return Finding(
        "signal", verdict, brief, culprits, "", evidence, "Start it again from its last checkpoint."
    )


def _of_kill(job: Job, culprits: Sequence[Signs]) -> Finding:
    first = (culprits or job.ranks)[0]
    exit = job.exit if job.exit and job.exit.is_own and not culprits else None
    if exit and exit.signal != "SIGKILL":
        return _of_exit(job, exit)
    if not culprits and _is_at_the_limit(first, first.time):
        return _of_time_limit(job, first, "probably ")
    subject = who(culprits, job.world) if culprits else "it"
    spare = f", with memory to spare ({fullness(first.memory)} was in use)" if first.memory.limit else ""
    verdict = (
        f"The job ended with no error, probably because {subject} was killed from outside, "
        f"{near_step(first, job.ranks)}{spare}."
    )
    advice = (
        f"Ask the scheduler why, and read `dmesg` on {first.host}. `os._exit`, a machine that went down and "
        "one sudden allocation all look the same."
    )
    if exit:
        verdict = f"The job was killed with SIGKILL, {near_step(first, job.ranks)}{spare}."
        advice = f"Ask the scheduler why, and read `dmesg` on {first.host}."
    elif not first.sees_faults:
        advice += (
            " So does a native fault, as faulthandler was in other use: look at the job's standard error."
        )
    return Finding(
        "killed", verdict, _brief(job, culprits, "killed"), culprits, "", _memory_of(first), advice
    )


def _of_exit(job: Job, exit: Exit) -> Finding:
    """The process went without Python's own ending."""
    where = near_step(job.ranks[0], job.ranks)
    if exit.signal:
        kind: Any = "fault" if exit.signal in _NATIVE_SIGNALS else "signal"
        return Finding(kind, f"The job died of {exit.signal}, {where}.", exit.signal)
    if not exit.code:
        return Finding("finished", f"The job finished with os._exit(0) or the like, {where}.")
    verdict = f"The job left with {exit} and no exception, {where}. That is os._exit, or native code's exit."
    return Finding("error", verdict, str(exit))


def _of_echoes(job: Job, first: Signs) -> Finding:
    where = near_step(first, job.ranks)
    if early := [each for each in job.ranks if each.status == "finished" and each.ended_at <= first.ended_at]:
        verdict = f"The job probably failed because {who(early, job.world)} left before the others, {where}."
        advice = "Give every rank the same number of batches, and the same collectives."
        return Finding("error", verdict, _brief(job, early, "left early"), early, advice=advice)
    verdict = f"The job lost touch with one of its ranks {where}, and which one is unknown. "
    verdict += f"It said: {_message_of(first)}"
    evidence = [("traceback", first.traceback.rstrip())] if first.traceback else []
    advice = "Look at the network." if len(job.ranks) == job.world > 1 else "Build a Bus on every rank."
    return Finding("unknown", verdict, "lost a rank", evidence=evidence, advice=advice)


def _brief(job: Job, culprits: Sequence[Signs], what: str) -> str:
    return f"{who(culprits, job.world, with_host=False)}: {what}" if culprits else what
