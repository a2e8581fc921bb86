"""Where a subscriber's `Host` runs. This file has the interface and the thread; child.py has the process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from busylog.delivery.host import Host, Outcome, Services
from busylog.subscribers.base import Subscriber


class Endpoint(ABC):
    poll_seconds: float = math.inf
    """How often to call `Host.poll` while idle, to hear of a death or of what the subscriber has emitted."""

    @abstractmethod
    def call(self, method: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Calls a method of the `Host`, from the worker's thread. It never raises."""

    def release(self) -> object:
        """Frees what the endpoint holds. The worker's thread calls this after its last `call`."""

    def abandon(self) -> None:
        """Gives up on the subscriber. Any thread may call this, even in the middle of a `call`."""

    def disown(self) -> None:
        """In a forked child, lets go of what belongs to the parent."""


class InThread(Endpoint):
    def __init__(self, subscriber: Subscriber, services: Services) -> None:
        self._host = Host(subscriber, services)

    def call(self, method: Callable[..., Outcome], *arguments: Any) -> Outcome:
        return method(self._host, *arguments)

    def abandon(self) -> None:
        self._host.abandon()
