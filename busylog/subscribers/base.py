"""The base class of subscribers, and what a subscriber is told about the run."""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from busylog.events import Event, Status
from busylog.report import Report


@dataclass(kw_only=True)
class Run:
    """What a subscriber knows about the run, and what it can ask of the bus. `Subscriber.open` is given one.

    Attributes:
        dir: The run's folder, or None if the bus has no folder.
        id: The run's id, which is the same each time that the folder is opened.
        name: The subscriber's own name in this run.
        rank: The rank of the process that writes the run.
        group: With `writer="all"`, the name that the ranks' runs share. Otherwise it is None.
        state: A dict for the subscriber's own plain data. It is stored with the cursor after each `flush`,
            and is restored when the run is reopened.
        emit: `emit(event)` adds an event to the run. The subscriber has steps of its own, so it never moves
            the trainer's. Until it gives a step on an axis, it uses the trainer's step.
        stats: `stats()` returns the same `Report` as `Bus.stats`. In a child process, the report is empty.
        warn: `warn(message)` warns the user, once for each different message.
        history: `history()` returns a `History`, which gives batches of all the events that came before the
            present call and that no rewind dropped.
        save_state: `save_state()` stores `state` now, without waiting for a `flush`.
        url: The run's address in the backend, or None. Set it to have it shown by `Bus.stats`.
    """

    dir: Path | None
    id: str
    name: str
    rank: int
    group: str | None
    state: dict[str, Any]
    emit: Callable[[Event], None]
    stats: Callable[[], Report]
    warn: Callable[[str], None]
    history: Callable[[], Iterator[list[Event]]]
    save_state: Callable[[], None]
    url: str | None = None


class Batch(list[Any]):
    """A list of events, in order, as `Subscriber.write` is given it and `History` yields it."""

    end: int | None = None
    """The position in the journal just after this batch, or None if events have come out of turn.

    To rewind without starting over, note how far your output had got at this position.
    """


class History(Iterator[list[Event]]):
    """An iterator over batches of the run's earlier events, without those that a rewind dropped.

    Get one from `run.history()`. It gives the events that the subscriber accepts, and is empty if the bus has
    no folder. To handle a `Rewind` without starting over, take your output back to a `Batch.end` at or before
    `unchanged_before()`, and then write the batches that `since` gives from that position.

    Args:
        read: The bus's function that reads batches. It takes a position, and whether rows may be given.
        unchanged: The bus's function that answers `unchanged_before`.
    """

    def __init__(self, read: Callable[[int, bool], Iterator[Batch]], unchanged: Callable[[], int]) -> None:
        self._read, self._all, self._unchanged = read, read(0, False), unchanged

    def __next__(self) -> Batch:
        return next(self._all)

    def unchanged_before(self) -> int:
        """Returns the position before which the present `Rewind` changed nothing.

        Call it from `write`, when the batch is a `Rewind`.
        """
        return self._unchanged()

    def since(self, position: int) -> Iterator[Batch]:
        """Returns the batches from a position on, with rows in place of `Metrics` if `takes_rows` is set.

        Args:
            position: Where to start in the journal: the `end` of an earlier batch, or 0 for the run's start.
        """
        return self._read(position, True)


class Subscriber:
    """The base class of subscribers, which receive a run's events in order and write them to a backend.

    Only `write` is required. Each subscriber runs on a thread, or in a process, of its own. Its `open`,
    `write`, `tick`, `flush` and `close` may each be `def` or `async def`, and no two of them run at once.
    A call that raises is made again later, so a subscriber may see an event twice. Set the attributes on
    your class or in its constructor.

    A subscriber's cursor is the position in the journal up to which it has flushed.
    """

    accepts: tuple[type[Event], ...] = (Event,)
    """The classes of the events that `write` is given. By default it is given every event."""
    only: tuple[str, ...] | None = None
    """Patterns, such as `val/*`, that limit the subscriber to the metrics and media whose names match.

    The default, None, lets every name through. `Bus.subscribe` and a config can also set this.
    """
    name: str | None = None
    """The name under which the subscriber's cursor is stored, and which reports show.

    By default it is the class's name, with `-2`, `-3` and so on for further subscribers of that class.
    """
    process: bool = False
    """If True, a pickled copy of the subscriber runs in a child process, with a fresh interpreter.

    The class must then be importable from a module other than `__main__`.
    """
    flush_interval: float = 5.0
    """The seconds from a `write` until the bus calls `flush` without being asked to."""
    write_interval: float = 0.0
    """The seconds for which a few events may wait for more, so that `write` is called less often.

    If the subscriber accepts `Log` events, someone may be reading along, so only metrics wait.
    """
    cursor_delay: float = 0.0
    """The seconds by which the stored cursor trails `flush`. Set this for an SDK that buffers its input."""
    tick_interval: float = math.inf
    """The seconds between calls to `tick`. By default `tick` is never called."""
    catches_up: bool = True
    """If True, the subscriber goes on from its stored cursor when the run is reopened.

    If False, no cursor is kept, and the subscriber starts at the present each time, as `Console` does.
    """
    takes_rows: bool = False
    """If True, `write` is given a packed row in place of each `Metrics`, which saves building a dict.

    A row has `step`, `rank`, `span`, `note`, `partial` and `detail` as `Metrics` does, and `time` in place of
    `wall_time`. Its `values` builds the dict each time that it is read. Its `layout` is shared by all rows
    with the same `layout.axis`, `layout.names` and `layout.types`, and so can be the key of a cache. Its
    `data` holds the packed numbers: `layout.unpack(data)` gives a tuple, and `layout.floats(data)` gives a
    matrix for the joined data of several rows.

    A subclass that defines its own `write` is given `Metrics` again, unless it also sets `takes_rows`.
    """
    separates_curves: bool = False
    """If True, names are changed so that different things never share a curve.

    The first process to log a name keeps it, and another's becomes `name/GUEST`. Values that are `partial`
    become `name/partial`. Set this for a backend that can't show an event's `guest` and `partial`.
    """
    starts_anew: bool = False
    """If True, each experiment in a folder is a run of its own for the subscriber, which needs `process`.

    It then waits to open until the attempt's steps show which run it is. For a new one, it is opened with a
    new `run.id` and an empty `run.state`, and is given that run's whole history. That doesn't happen if it
    declares the same option "id" as in the last attempt.
    """
    takes_script_rows: bool = False
    """If True, what came from the drop-in's `wandb.log` has the axis "wandb.log" in place of "step"."""
    reads_files: bool = True
    """If False, the subscriber only names the path in a `File` event, so no large file is copied for it."""
    wants_gifs: bool = False
    """If True, each video that is made from frames also gets a GIF beside its file."""
    sync_options: ClassVar[Mapping[str, type]] = {}
    """The constructor's options that `busylog sync -o` may set, each mapped to its type."""

    def open(self, run: Run) -> Awaitable[None] | None:
        """Prepares the subscriber. It is called before any event is written, and again if it raises.

        Args:
            run: The run's folder and id, the subscriber's stored state, and what it can ask of the bus.
        """
        return None

    def write(self, events: Sequence[Any]) -> Awaitable[None] | None:
        """Writes a batch of events to the backend. Every subscriber must define it.

        Args:
            events: A `Batch` of events, in the order that they were emitted. They hold only host data, which
                is yours to keep. Names have their prefix, and steps are filled in. The `data` of a media
                event is the `Path` of its file, except that it is a list of paths for `Image` and `Bins` for
                `Histogram`. A `Rewind` always comes in a batch of its own.
        """
        raise NotImplementedError

    def tick(self) -> Awaitable[None] | None:
        """Does periodic work. It is called every `tick_interval` seconds, with or without events."""
        return None

    def flush(self) -> Awaitable[None] | None:
        """Makes everything that was written durable. The stored cursor advances once it returns."""
        return None

    def close(self, status: Status) -> Awaitable[None] | None:
        """Ends the subscriber's work, when the bus closes.

        An event that is emitted from here is kept in the journal, but comes too late for other subscribers.

        Args:
            status: How the run ended: "finished", "failed", "interrupted" or "crashed".
        """
        return None

    def declare_output(self) -> tuple[str, dict[str, Any]] | None:
        """Tells the bus where the subscriber writes. The journal stores the answer, so put no secret in it.

        A subscriber that writes files gives the option "dir", which is None for the run's folder, and may
        give "filename". The bus then refuses a second subscriber to the same files. A subscriber that writes
        to a service gives "address", which may be a hash. It can then go on if the run's folder is moved.

        Returns:
            The subscriber's name in a config, and a dict of the options that say where it writes. The
            default, None, declares nothing.
        """
        return None

    @classmethod
    def options_for_sync(cls, run_dir: Path) -> dict[str, Any]:
        """Gives any arguments for the constructor that follow from the run, when `busylog sync` builds one.

        Args:
            run_dir: The run's folder.
        """
        return {}

    def declare_companion(self) -> "Subscriber | None":
        """Names another subscriber for the bus to add along with this one.

        It is not added if the bus has no folder, and it gives way to a subscriber of its class.
        The companion of `Console` is the `TextLog` that keeps `log.txt`.

        Returns:
            The companion. The default, None, asks for no companion.
        """
        return None
