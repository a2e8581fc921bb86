"""What `Bus.flush`, `Bus.close` and `Bus.stats` return."""

from msgspec import Struct


class SubscriberReport(Struct, frozen=True, kw_only=True):
    delivered: int
    """Events that its `write` took."""
    lag: int
    """Events in the journal that it has yet to reach."""
    bytes_held: int
    """How much of that backlog is in memory."""
    failed: int
    """Events that were set aside because they always fail."""
    shed: int
    """Events that were gone when it reached them."""
    errors: int
    """Calls that raised."""
    error: str | None
    """Why it is failing now, if it is."""
    url: str | None


class Report(Struct, frozen=True, kw_only=True):
    emitted: int = 0
    """Events that have passed from the queue to the journal."""
    queued: int = 0
    """Entries still in the queue."""
    bytes_held: int = 0
    shed: int = 0
    """Events that were dropped: for want of room, after `close`, or because they could not be stored."""
    lost: int = 0
    """Values that never came back from a device."""
    journal_errors: int = 0
    subscribers: dict[str, SubscriberReport] = {}
    problems: tuple[str, ...] = ()
    """One sentence for each thing that is failing, was dropped, or did not finish in time."""

    @property
    def ok(self) -> bool:
        return not self.problems
