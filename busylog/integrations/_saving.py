"""What each framework does just before it saves a checkpoint."""

from contextlib import suppress

from busylog import Bus, DeliveryError


def flush_journal(bus: Bus) -> None:
    """A strict bus's complaint must not cost the checkpoint. Its next `flush` or `close` makes it again."""
    with suppress(DeliveryError):
        bus.flush(subscribers=False)
