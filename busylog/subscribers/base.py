"""What a subscriber is, and what it is told about the run."""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from busylog.events import Event, Status
from busylog.report import Report


@dataclass(kw_only=True)
class Run:
    """A subscriber's view of the run."""

    dir: Path | None
    id: str
    """The same each time that the folder is opened."""
    name: str
    """The subscriber's own name in this run."""
    rank: int
    group: str | None
    """With `writer="all"`, the name that the ranks' runs share."""
    state: dict[str, Any]
    """Plain data, stored with the cursor after each `flush`, and here again when the run is reopened."""
    emit: Callable[[Event], None]
    stats: Callable[[], Report]
    """As `Bus.stats`. In a child process, it is empty."""
    warn: Callable[[str], None]
    """Warns the user, once for each message."""
    history: Callable[[], Iterator[list[Event]]]
    """Batches of all that came before the present call, less what was rewound. The bus gives a `History`."""
    save_state: Callable[[], None]
    """Stores `state` now."""
    url: str | None = None
    """Set this to have it in `Bus.stats`."""


class Batch(list[Any]):
    """What `write` and `history` give."""

    end: int | None = None
    """The position after it, unless events have been given out of turn."""


class History(Iterator[list[Event]]):
    """What `Run.history` returns."""

    def __init__(self, read: Callable[[int, bool], Iterator[Batch]], unchanged: Callable[[], int]) -> None:
        self._read, self._all = read, read(0, False)
        self.unchanged_before = unchanged
        """While a `Rewind` is being written: it changed nothing before the position that this gives."""

    def __next__(self) -> Batch:
        return next(self._all)

    def since(self, position: int) -> Iterator[Batch]:
        """Only the batches from there on, and with rows if the subscriber takes them."""
        return self._read(position, True)


class Subscriber:
    """Receives a run's events, in order, on a thread or in a process of its own.

    Only `write` is required. Each method may be `def` or `async def`, and no two run at once. A call that
    raises is made again later, so a subscriber may see an event twice.
    """

    accepts: tuple[type[Event], ...] = (Event,)
    only: tuple[str, ...] | None = None
    """Patterns, such as "val/*", for the names of the metrics and media that it takes."""
    name: str | None = None
    """Keys its cursor. By default the class's name, numbered for twins."""
    process: bool = False
    """Run a pickled copy in a child process. The class must be importable outside `__main__`."""
    flush_interval: float = 5.0
    """Seconds from a write to the `flush` that follows it unasked."""
    write_interval: float = 0.0
    """Seconds for which a few events may wait for more, as each call takes some of the trainer's time."""
    cursor_delay: float = 0.0
    """Seconds by which the stored cursor trails `flush`, for an SDK that buffers what it is given."""
    tick_interval: float = math.inf
    """Seconds between calls to `tick`, which come whether or not there are events."""
    catches_up: bool = True
    """If False it has no cursor, and starts at the present each time."""
    takes_rows: bool = False
    """If True it gets a `Row` in place of each `Metrics`. A subclass with its own `write` asks anew."""
    wants_gifs: bool = False
    """If True, each video that is made from frames also gets a GIF beside its file."""
    sync_options: ClassVar[Mapping[str, type]] = {}
    """The options that `busylog sync` may give it, each with its type."""

    def open(self, run: Run) -> Awaitable[None] | None:
        return None

    def write(self, events: Sequence[Any]) -> Awaitable[None] | None:
        raise NotImplementedError

    def tick(self) -> Awaitable[None] | None:
        return None

    def flush(self) -> Awaitable[None] | None:
        return None

    def close(self, status: Status) -> Awaitable[None] | None:
        return None

    def declare_output(self) -> tuple[str, dict[str, Any]] | None:
        """Its name in a config, and the options that say where it writes. They must hold no secret.

        One that writes files gives "dir", as None for the run's folder, and may give "filename". One that
        writes to a service gives "address", which may be a hash.
        """
        return None

    def declare_companion(self) -> "Subscriber | None":
        """A subscriber that joins a run with a folder at its first line of text, unless it has such a one."""
        return None
