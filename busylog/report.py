"""What `Bus.flush`, `Bus.close` and `Bus.stats` return."""

from msgspec import Struct


class SubscriberReport(Struct, frozen=True, kw_only=True):
    """How one subscriber is doing.

    Attributes:
        delivered: Events that its `write` took.
        lag: Events in the journal that it has yet to get.
        bytes_held: How much of that backlog is in memory.
        failed: Events that were set aside, because they fail every time.
        shed: Events that were gone when it got to them.
        errors: Calls that raised.
        error: Why it is failing now, or None.
        url: The run's page in its service, or None.
    """

    delivered: int
    lag: int
    bytes_held: int
    failed: int
    shed: int
    errors: int
    error: str | None
    url: str | None


class Report(Struct, frozen=True, kw_only=True):
    """What `Bus.flush`, `Bus.close` and `Bus.stats` return.

    Attributes:
        emitted: Events that have passed from the queue to the journal.
        queued: Entries still in the queue.
        bytes_held: The memory that events on their way take.
        shed: Events that were dropped: for want of room, after `close`, or because they could not be stored.
        lost: Values that never came back from a device.
        journal_errors: Writes to the journal that failed.
        subscribers: A `SubscriberReport` for each, by name.
        problems: A sentence for each thing that is failing, was dropped, or ran out of time.
    """

    emitted: int = 0
    queued: int = 0
    bytes_held: int = 0
    shed: int = 0
    lost: int = 0
    journal_errors: int = 0
    subscribers: dict[str, SubscriberReport] = {}
    problems: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems
