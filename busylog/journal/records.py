"""What a journal stores. Fields are stored by position, so new ones go last and have defaults."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from msgspec import DecodeError, Raw, Struct, msgpack
from msgspec.structs import replace

from busylog.journal.layouts import Layout, counters_of, layout_of

Status = Literal["finished", "failed", "interrupted", "crashed"]


class Span(Struct, frozen=True, array_like=True):
    """What a timer measured.

    Attributes:
        start: When the block began, in seconds since the Unix epoch.
        host_seconds: How long the block took on the host.
        device_seconds: How long it took on the device, or None for a block that was timed only on the host.
    """

    start: float
    host_seconds: float
    device_seconds: float | None = None


class Traits(NamedTuple):
    """All that the core knows of a kind of event."""

    outlasts_rewinds: bool = False
    is_read_live: bool = False
    """Someone may be reading along, so a subscriber that takes it gets all news at once."""
    is_setting: bool = False
    """It describes the whole run. The index keeps each one, and a restart's own survive its rewind."""
    is_alarm: bool = False
    """The index keeps the first few and the last few, and a run that copies the history doesn't ring it."""


TRAITS: dict[str, Traits] = {}
"""By the kind's name, as each kind declares them."""
_PLAIN = Traits()


class _Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    time: float


class Row(_Stored, tag=2):
    """The numbers of one `Metrics`, packed as `layout` says. The journal stores the layout's id."""

    if TYPE_CHECKING:
        layout: Layout
    else:
        layout: Any
    step: int
    data: bytes
    span: Span | None = None
    rank: int = 0
    partial: bool = False
    reduced: bool = False
    """Whether it holds reduced values. Those are written once complete, maybe well after `time`."""
    note: str | None = None
    before_mark: tuple[str, int] | None = None
    """For a row written late: the session and number of the first mark made after its values came."""
    guest: str | None = None
    detail: bool = False
    """Whether the row holds a watcher's statistics."""
    script_row: int | None = None
    """The number that a script's tracker gives the row, where that is not its step."""
    traits: ClassVar[Traits] = _PLAIN

    @property
    def axis(self) -> str:
        return self.layout.axis

    @property
    def counter(self) -> str:
        return self.layout.counter

    @property
    def values(self) -> dict[str, int | float]:
        return dict(zip(self.layout.names, self.layout.unpack(self.data)))  # noqa: B905  It would be slower.


def row_of(time: float, axis: str, step: int, values: Mapping[str, float], *options: Any) -> Row:
    """Packs Python floats and integers of up to 64 bits. `options` are `Row`'s fields after `data`."""
    numbers = values.values()
    types = "".join(["d" if isinstance(each, float) else "q" if each < 2**63 else "Q" for each in numbers])
    layout = layout_of(axis, tuple(values), types)
    return Row(time, layout, step, layout.pack(*numbers), *options)


def partial_name(name: str) -> str:
    return f"{name}/partial"


def partials_apart(records: list[Any]) -> list[Any]:
    """Renames partial values, so that none passes for a whole one. Without any, returns the same list."""
    if not [record for record in records if type(record) is Row and record.partial]:
        return records
    return [_renamed(record) if type(record) is Row and record.partial else record for record in records]


def _renamed(row: Row) -> Row:
    names = tuple(map(partial_name, row.layout.names))
    return replace(row, layout=layout_of(row.counter, names, row.layout.types))


def by_layout(rows: Iterable[Any]) -> dict[Layout, Sequence[int]]:
    """Returns the indices of each layout's rows, and ignores items that are not rows."""
    layouts = [row.layout if type(row) is Row else None for row in rows]
    if layouts and layouts[0] and layouts.count(layouts[0]) == len(layouts):
        return {layouts[0]: range(len(layouts))}
    places: dict[Any, Any] = defaultdict(list)
    for at, layout in enumerate(layouts):
        places[layout].append(at)
    places.pop(None, None)
    return places


class Data(_Stored, tag=1):
    """Any event but metrics. `file` is a name in the run's media folder."""

    axis: str | None
    step: int | None
    kind: str
    fields: Raw
    file: str | None = None
    rank: int = 0
    guest: str | None = None
    script_row: int | None = None

    @property
    def counter(self) -> str | None:
        return self.axis

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.kind, _PLAIN)


class Taken(Struct, tag=3, array_like=True):
    """Ends a frame of guests' records, and takes no position."""

    cursors: dict[str, tuple[int, int]]
    """For each guest's id: the position reached in its journal, and an offset from which to read on."""
    gone: list[str] = []
    """The ids of guests whose journals have been removed."""


class Opened(_Stored, tag="opened"):
    run_id: str
    session: str


class Closed(_Stored, tag="closed"):
    status: Status
    error: str | None = None
    traceback: str | None = None
    run_status: Status | None = None
    """The status that the run keeps, if the attempt only added to it."""
    is_settled: bool = False
    """Whether the job's parent has written this, from its exit code."""


class StartedFrom(_Stored, tag="started from"):
    """The run goes on from another: from its checkpoint or, as a fork, with a copy of its history."""

    run_id: str
    run_dir: str | None
    step: int
    is_fork: bool = False


class Subscribed(_Stored, tag="subscribed"):
    """`first` is where the subscriber's share of the run begins. Built-in ones name their `backend`."""

    name: str
    first: int
    backend: str | None
    options: dict[str, Any]


class Marked(_Stored, tag="marked"):
    session: str
    number: int


class Encoded(_Stored, tag="encoded"):
    """Notes in a guest's journal that the media of all events before `position` is written or failed."""

    position: int


class Rewound(_Stored, tag="rewound"):
    """Drops everything from position `to` on. Without `to`, drops `step` and later steps on `axis`."""

    axis: str
    step: int
    to: int | None = None
    after: float | None = None
    mark: tuple[str, int] | None = None
    """The session and number of the mark at `to`. Without it, the time `after` stands for the mark."""
    steps: dict[str, int] = {}
    """The steps at the mark."""
    guest_steps: dict[str, int] = {}
    """Guests' events are dropped only if their steps are beyond these. By default, those in `steps`."""
    is_inferred: bool = False
    """Whether the steps went back by themselves, with no call."""
    run_id: str | None = None
    """From here on the folder holds another run, with this id. It has none of the old run's results."""
    purges_until: int | None = None
    """All before this position is dropped, even lines and guests' events: from `to`, or from the start."""
    additions: list[tuple[float, float]] = []
    """The times of attempts that only added to the run. Their events are treated as guests' are."""
    restarted_at: float | None = None
    """For one that was inferred: when its attempt began. What guests have logged since then stays."""

    @property
    def counters(self) -> tuple[str, ...]:
        """Those that a rewind by step cuts."""
        return (self.axis,) if self.is_inferred else counters_of(self.axis)

    @property
    def is_fresh(self) -> bool:
        """Whether nothing of the old run is left."""
        return self.purges_until is not None and self.to is None


class _Results(Struct):
    metrics: Any = None


def has_results(record: Row | Data) -> bool:
    if not isinstance(record, Data) or not record.traits.is_setting:
        return False
    try:
        return bool(msgpack.decode(record.fields, type=_Results).metrics)
    except (DecodeError, UnicodeDecodeError):
        return False


Record = Row | Data
Note = Opened | Closed | StartedFrom | Subscribed | Marked | Encoded | Rewound
