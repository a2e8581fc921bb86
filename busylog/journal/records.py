"""What a journal stores. Fields are stored by position, so new ones go last and have defaults."""

from typing import Any, Literal

from msgspec import Raw, Struct

Status = Literal["finished", "failed", "interrupted", "crashed"]


class Span(Struct, frozen=True, array_like=True):
    """What a timer measured. `device_seconds` is None for a block timed on the host."""

    start: float
    host_seconds: float
    device_seconds: float | None = None


class _Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    time: float


class Scalars(_Stored, tag=0):
    axis: str
    step: int
    values: dict[str, int | float]
    span: Span | None = None
    rank: int = 0
    partial: bool = False
    reduced: bool = False
    """It is written once it is complete, which may be well after `time`."""
    note: str | None = None
    before_mark: tuple[str, int] | None = None
    """For one that is written late: the session and number of the first mark that it came before."""


class Data(_Stored, tag=1):
    """Any event but metrics. `file` is a name in the run's media folder."""

    axis: str | None
    step: int | None
    kind: str
    fields: Raw
    file: str | None = None
    rank: int = 0


class Opened(_Stored, tag="opened"):
    run_id: str
    session: str


class Closed(_Stored, tag="closed"):
    status: Status


class Subscribed(_Stored, tag="subscribed"):
    """`first` is where the subscriber's share of the run begins. Built-in ones name their `backend`."""

    name: str
    first: int
    backend: str | None
    options: dict[str, Any]


class Marked(_Stored, tag="marked"):
    session: str
    number: int


class Rewound(_Stored, tag="rewound"):
    """Drops all from position `to` on or, without one, `step` and later steps on `axis`."""

    axis: str
    step: int
    to: int | None = None
    after: float | None = None
    mark: tuple[str, int] | None = None
    """The session and number of the mark at `to`. Without it, the time `after` stands for the mark."""


Record = Scalars | Data
Note = Opened | Closed | Subscribed | Marked | Rewound
