"""What a journal stores. Fields are stored by position, so new ones go last and have defaults."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from busylog.journal.layouts import Layout, layout_of

Status = Literal["finished", "failed", "interrupted", "crashed"]


class Span(Struct, frozen=True, array_like=True):
    """What a timer measured. `device_seconds` is None for a block timed on the host."""

    start: float
    host_seconds: float
    device_seconds: float | None = None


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
    """It is written once it is complete, which may be well after `time`."""
    note: str | None = None
    before_mark: tuple[str, int] | None = None
    """For one that is written late: the session and number of the first mark that it came before."""
    guest: str | None = None
    detail: bool = False
    """It has a watcher's statistics."""

    @property
    def axis(self) -> str:
        return self.layout.axis

    @property
    def values(self) -> dict[str, int | float]:
        return dict(zip(self.layout.names, self.layout.unpack(self.data)))  # noqa: B905  It would be slower.


def row_of(time: float, axis: str, step: int, values: Mapping[str, float], *options: Any) -> Row:
    """For Python's floats, and integers of up to 64 bits. `options` are the fields after `data`."""
    numbers = values.values()
    types = "".join(["d" if isinstance(each, float) else "q" if each < 2**63 else "Q" for each in numbers])
    layout = layout_of(axis, tuple(values), types)
    return Row(time, layout, step, layout.pack(*numbers), *options)


def by_layout(rows: Iterable[Any]) -> dict[Layout, Sequence[int]]:
    """Where each layout's rows are. Whatever is not a row is passed over."""
    layouts = [row.layout if type(row) is Row else None for row in rows]
    if layouts and layouts[0] and layouts.count(layouts[0]) == len(layouts):
        return {layouts[0]: range(len(layouts))}
    places: dict[Any, Any] = defaultdict(list)
    for at, layout in enumerate(layouts):
        places[layout].append(at)
    places.pop(None, None)
    return places


class Scalars(_Stored, tag=0):
    """What format 1 has in place of a `Row`. It is only read."""

    axis: str
    step: int
    values: Annotated[dict[str, int | float], Meta(min_length=1)]
    span: Span | None = None
    rank: int = 0
    partial: bool = False
    reduced: bool = False
    note: str | None = None
    before_mark: tuple[str, int] | None = None


class Data(_Stored, tag=1):
    """Any event but metrics. `file` is a name in the run's media folder."""

    axis: str | None
    step: int | None
    kind: str
    fields: Raw
    file: str | None = None
    rank: int = 0
    guest: str | None = None


class Taken(Struct, tag=3, array_like=True):
    """Ends a frame of guests' records, and takes no position."""

    cursors: dict[str, tuple[int, int]]
    """By a guest's id: the position reached in its journal, and an offset from which that can be found."""
    gone: list[str] = []
    """The ids of guests whose journals have been removed."""


class Opened(_Stored, tag="opened"):
    run_id: str
    session: str


class Closed(_Stored, tag="closed"):
    status: Status
    error: str | None = None
    traceback: str | None = None


class StartedFrom(_Stored, tag="started from"):
    """The session has loaded another run's checkpoint."""

    run_id: str
    run_dir: str | None
    step: int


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
    """In a guest's journal: the events before `position` have their files, or never will."""

    position: int


class Rewound(_Stored, tag="rewound"):
    """Drops all from position `to` on or, without one, `step` and later steps on `axis`."""

    axis: str
    step: int
    to: int | None = None
    after: float | None = None
    mark: tuple[str, int] | None = None
    """The session and number of the mark at `to`. Without it, the time `after` stands for the mark."""
    steps: dict[str, int] = {}
    """The mark's. Guests' events since are dropped only if they lie beyond these."""


Record = Row | Data
Note = Opened | Closed | StartedFrom | Subscribed | Marked | Encoded | Rewound
