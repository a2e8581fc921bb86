"""Once the command has ended: notes how, settles its runs' statuses, and finishes what a killed one left."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import msgspec

from busylog._base.text import printable
from busylog.capture.entries import Line
from busylog.capture.kinds.alert import alert_record
from busylog.capture.names import EVENT_BYTES
from busylog.errors import BusylogError
from busylog.health import files
from busylog.health.signs import Exit
from busylog.journal.format import FILE_NAME
from busylog.journal.index import Index
from busylog.journal.provenance import path_of
from busylog.journal.records import Closed, Opened, Status
from busylog.output.parent import Notice
from busylog.reading.run import last_opening, read
from busylog.runtime.replay import replaying
from busylog.runtime.roles import REPLAY
from busylog.subscribers import rebuilding
from busylog.subscribers.subscription import Subscription
from busylog.subscribers.webhook import VARIABLE, Webhook
from busylog.tools.runner.keeping import Keeper, folder_of, is_open

_SECONDS, _HURRIED_SECONDS = 60, 20


def settle(keeper: Keeper, child: "subprocess.Popen[bytes]", *, was_stopped: bool) -> None:
    code, name = child.returncode, ""
    if code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    for folder, notice in keeper.latest.items():
        exit = Exit(max(code, 0), name, notice.pid == child.pid, keeper.transcript.last_words)
        try:
            if not is_open(notice):
                _settle(notice, exit if folder in keeper.present else None, was_stopped)
        except (BusylogError, OSError) as error:
            if folder_of(notice).exists():
                _say(f"{folder_of(notice)} could not be brought up to date: {error}")


def _settle(notice: Notice, exit: Exit | None, was_stopped: bool) -> None:
    """`exit` is None for a run that had ended before the command's last one began."""
    folder = folder_of(notice)
    outline = Index(folder / FILE_NAME).outline()
    if any(note.session != notice.session for _, note in outline.all(Opened)[-1:]):
        return  # Another job has had the folder since.
    if exit:
        path = path_of(folder, notice.session, files.EXIT)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(msgspec.json.encode(exit))
    closed = ending if isinstance(ending := last_opening(outline), Closed) else None
    status = _status(notice, closed, exit, was_stopped) if exit else None
    if closed and not status:
        return
    with replaying(folder, REPLAY, _HURRIED_SECONDS if was_stopped else _SECONDS) as (session, known):
        if status:
            session.loop.order(
                session.loop.journal.append_note, Closed(time.time(), status, str(exit), is_settled=True)
            )
        session.flush(to_subscribers=False)
        subscriptions = [] if closed else rebuilding.unfinished(folder, known, is_trusted=True)[0]
        if os.environ.get(VARIABLE):
            subscriptions.append(Subscription.checked(Webhook(), folder, []))
        session.subscribe(*subscriptions)
        if status != "finished":
            text = f"{read(folder).why()['verdict']}\nFor more, run: busylog why {shlex.quote(str(folder))}"
            _say(text)
            record = alert_record(time.time(), "The job died", text, "step", None)
            session.trainer.put(Line(record), EVENT_BYTES + len(record.fields))
    for problem in session.report().problems:
        _say(problem)


def _status(notice: Notice, closed: Closed | None, exit: Exit, was_stopped: bool) -> Status | None:
    """The status that the exit shows the run to have, if the run doesn't have it yet."""
    if closed is None:
        if not exit.is_own or exit.signal:
            return None
        return "failed" if exit.code else "finished"
    if closed.run_status or was_stopped or not (exit.code or exit.signal):
        return None
    if closed.status == "finished" and notice.is_closed_by_the_exit and (exit.is_own or notice.world > 1):
        return "failed"
    # A launcher stops the other ranks when one has failed.
    is_an_echo = closed.status == "interrupted" and notice.world > 1 and not exit.is_own
    return "failed" if is_an_echo and read(folder_of(notice)).why()["kind"] != "signal" else None


def _say(text: str) -> None:
    with suppress(OSError):
        print(printable(f"busylog: {text}", keep="\n"), file=sys.stderr)
