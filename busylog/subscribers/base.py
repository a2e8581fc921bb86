"""What a subscriber is, and what it is told about the run."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from busylog.errors import SubscriberError
from busylog.events import Event, Status

_MAX_NAME_BYTES = 64


@dataclass(kw_only=True)
class Run:
    """A subscriber's view of the run."""

    dir: Path | None
    id: str
    """The same each time that the folder is opened."""
    name: str
    """The subscriber's own name in this run."""
    state: dict[str, Any]
    """Plain data, stored with the cursor after each `flush`, and here again when the run is reopened."""
    emit: Callable[[Event], None]
    warn: Callable[[str], None]
    """Warns the user, once for each message."""
    history: Callable[[], Iterator[list[Event]]]
    """Batches of all that came before the present call, less what was rewound."""
    save_state: Callable[[], None]
    """Stores `state` now."""
    url: str | None = None
    """Set this to have it in `Bus.stats`."""


class Subscriber:
    """Receives a run's events, in order, on a thread or in a process of its own.

    Only `write` is required. Each method may be `def` or `async def`, and no two run at once. A call that
    raises is made again later, so a subscriber may see an event twice.
    """

    accepts: tuple[type[Event], ...] = (Event,)
    name: str | None = None
    """Keys its cursor. By default the class's name, numbered for twins."""
    process: bool = False
    """Run a pickled copy in a child process. The class must be importable outside `__main__`."""
    flush_interval: float = 5.0
    """Seconds from a write to the `flush` that follows it unasked."""
    cursor_delay: float = 0.0
    """Seconds by which the stored cursor trails `flush`, for an SDK that buffers what it is given."""

    def open(self, run: Run) -> Awaitable[None] | None:
        return None

    def write(self, events: Sequence[Any]) -> Awaitable[None] | None:
        raise NotImplementedError

    def flush(self) -> Awaitable[None] | None:
        return None

    def close(self, status: Status) -> Awaitable[None] | None:
        return None

    # What follows is for the built-in subscribers.

    _shows_gifs = False
    _catches_up = True
    """If False it has no cursor, and starts at the present each time."""

    def _check_folder(self, run_dir: Path | None) -> None:
        """Raises if it has nowhere to write."""

    def _stored_options(self, run_dir: Path | None) -> tuple[str, dict[str, Any]] | None:
        """The backend and the options, none of them secret, from which `busylog sync` can build it again."""
        return None

    def _output(self) -> object:
        """Two subscribers with one output would spoil each other's files."""
        return id(self)


def checked_subscriber(subscriber: Any, run_dir: Path | None) -> Subscriber:
    if isinstance(subscriber, type) and issubclass(subscriber, Subscriber):
        raise SubscriberError(f"pass an instance, {subscriber.__name__}(), and not the class")
    if not isinstance(subscriber, Subscriber):
        raise SubscriberError(
            f"a subscriber must derive from busylog.Subscriber, and {subscriber!r:.80} doesn't"
        )
    kind = type(subscriber).__name__
    if getattr(subscriber.write, "__func__", None) is Subscriber.write:
        raise SubscriberError(f"{kind} needs a method write(self, events)")
    accepts: Any = subscriber.accepts
    types = tuple(accepts) if isinstance(accepts, tuple | list | set | frozenset) else (accepts,)
    if not all(isinstance(each, type) and issubclass(each, Event) for each in types):
        raise SubscriberError(f"{kind}.accepts must be a tuple of event classes, not {accepts!r:.80}")
    if types != accepts:
        subscriber.accepts = types
    name = subscriber.name
    if name is not None and not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
    ):
        raise SubscriberError(f"{kind}.name must be 1 to {_MAX_NAME_BYTES} bytes of text, not {name!r:.80}")
    subscriber._check_folder(run_dir)
    return subscriber


def unique_name(subscriber: Subscriber, others: Mapping[str, Subscriber]) -> str:
    for name, other in others.items():
        if other._output() == subscriber._output():
            raise SubscriberError(f"{name} is subscribed already, and writes to the same place")
    if subscriber.name in others:
        raise SubscriberError(f"two subscribers are named {subscriber.name!r}")
    base = subscriber.name or type(subscriber).__name__
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in others)
