"""Opens the bus of a script that has none of its own, and so knows nothing of it on its other ranks."""

import os
from pathlib import Path

import busylog
from busylog import Bus, Subscriber
from busylog._base import intercepting
from busylog.reduce.ranks.identity import Ranks
from busylog.runtime import endings
from busylog.subscribers import Console, Webhook, webhook


def _ranks() -> Ranks:
    from busylog.health.live.onlookers import loose_ranks

    return loose_ranks()


def rank() -> int | None:
    """None in a job of one process."""
    return ranks.rank if (ranks := _ranks()).world > 1 else None


def is_open_here(folder: Path) -> bool:
    return any(session.run_dir == folder for session in list(endings.sessions))


class _Watching(Bus):
    """On rank 0, it hears the other ranks' vital signs."""

    def _alone(self) -> Ranks:
        return _ranks() if rank() == 0 else Ranks()


def open_bus(folder: Path, subscribers: list[Subscriber], *, enabled: bool = True) -> Bus:
    if not any(isinstance(each, Console) for each in subscribers):
        subscribers = [*subscribers, console := Console()]
        console.accepts = (busylog.Alert, busylog.Log, busylog.Progress)  # The script prints its metrics.
    if not intercepting.terms():
        return Bus(folder, subscribers, enabled=enabled, ranks="local")
    if os.environ.get(webhook.VARIABLE) and not any(isinstance(each, Webhook) for each in subscribers):
        subscribers = [*subscribers, Webhook()]
    bus = _Watching(folder, subscribers, enabled=enabled, ranks="local")
    endings.close_at_os_exit()  # The other loggers write as they go, so scripts count on it.
    return bus
