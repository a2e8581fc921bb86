"""Turns a hang into an alert."""

import shlex
import time
from collections.abc import Callable

from busylog.capture.entries import Line
from busylog.capture.kinds.alert import Alert, alert_record
from busylog.capture.names import EVENT_BYTES
from busylog.health.findings import Finding, groups
from busylog.health.signs import Job
from busylog.runtime.session import Session
from busylog.subscribers.console import Console


def alerter(session: Session) -> Callable[[Finding, Job], None]:
    producer = session.trainer.beside("vitals")

    def alert(finding: Finding, job: Job) -> None:
        lines = [finding.verdict]
        if job.world > 1:
            lines += (f"{ranks}: {text.splitlines()[0]}" for ranks, text in groups(job.ranks, job))
        if session.run_dir:
            lines.append(f"For more, run: busylog why {shlex.quote(str(session.run_dir))}")
        record = alert_record(time.time(), "The job hangs", "\n".join(lines), "step", None)
        record.rank = finding.culprits[0].rank if finding.culprits else producer.ranks.rank
        producer.put(Line(record), EVENT_BYTES + len(record.fields))
        subscribers = (each.subscriber for each in session.subscriptions)
        if not any(isinstance(each, Console) and issubclass(Alert, each.accepts) for each in subscribers):
            session.queue.warn("\n".join(lines))

    return alert
