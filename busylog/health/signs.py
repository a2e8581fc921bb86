"""What is kept of a job's health. It is stored as JSON by name, so each new field has a default."""

import re

from msgspec import Struct

from busylog.health.places import Place

_STOPPING_SECONDS, _WARNING_SECONDS = 600.0, 60.0
"""A script that handles a signal may take this long to end. SIGUSR1 often only asks for a checkpoint."""
# A data server's socket may be reset too, so gloo's words count only with its name.
_ECHO = re.compile(
    r"gloo.*?(?P<gloo>Connection (?:closed|reset) by peer|Timed out|Broken pipe|pair closure)"
    r"|^\S*?Dist\w*Error.*?(?P<store>Connection (?:was likely closed|reset)|Broken pipe|[tT]imed out|timeout)"
    r"|^\S*?(?P<averages>ReductionError)"
    r"|(?P<nccl>NCCL.{0,40}(?:aborted|remote process|timeout))",
    re.DOTALL,
)


class Memory(Struct, frozen=True, omit_defaults=True):
    """In bytes. `used` and `limit` are of the cgroup, or of the machine if that is nearer to full."""

    used: int = 0
    limit: int = 0
    own: int = 0
    is_the_machines: bool = False
    killed_at: float = 0.0
    """When the kernel was last seen to have killed a process of the cgroup for lack of memory."""

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 0.0


class Signs(Struct, omit_defaults=True, gc=False):
    """How one rank was at `time`. Once it has begun to close, its place and its quiet stay as they were."""

    rank: int
    host: str
    thread: int = 0
    """The id of the thread that is looked at, which is the one that built the bus."""
    time: float = 0.0
    axis: str = "step"
    step: int | None = None
    collectives: int = 0
    place: Place = Place()
    quiet_for: float = 0.0
    """The seconds since its steps or its count of collectives changed."""
    is_busy: bool = False
    """Whether it is getting on with something while it is quiet."""
    memory: Memory = Memory()
    sees_faults: bool = False
    time_limit: float = 0.0
    """When the scheduler will end the job, or 0."""
    signal: str = ""
    signal_at: float = 0.0
    status: str = ""
    """Empty until it begins to close."""
    ended_at: float = 0.0
    error: str = ""
    traceback: str = ""
    allocator: str = ""
    last_words: tuple[str, ...] = ()
    # These are filled in by whoever has heard or read the rest.
    silent_for: float = 0.0
    fault: str = ""
    """As in "Segmentation fault". `place` is then where it happened."""
    is_frozen: bool = False
    """Whether native code has kept the GIL, so that no thread could report. `place` is then that call's."""

    @property
    def echo(self) -> str:
        """Its error in brief, if that only says that another rank has gone or is late."""
        found = _ECHO.search(self.error)
        return found[found.lastgroup or 0] if found else ""

    @property
    def was_signalled(self) -> bool:
        is_a_warning = self.signal.startswith("SIGUSR") and not self.time_limit
        seconds = _WARNING_SECONDS if is_a_warning else _STOPPING_SECONDS
        return bool(self.signal) and self.time - self.signal_at < seconds


class Report(Struct, array_like=True, gc=False):
    """What a rank sends to the writer. Its sums are of the time since its last report."""

    signs: Signs
    seconds: dict[str, float]
    """By the label of the place that they were spent at."""
    timers: dict[str, tuple[float, int]]
    """The total seconds and the count of each timer on a device."""


class Period(Struct, omit_defaults=True, gc=False):
    """A stretch of an attempt, from one change of the writer's step to a later one."""

    start: float
    end: float
    axis: str = "step"
    first_step: int = 0
    last_step: int = 0
    steps: int = 0
    """How many steps were made in the time that is not `stalled`."""
    stalled: float = 0.0
    memory: int = 0
    labels: list[str] = []
    usual: list[int] = []
    """For each label, the thousandths of their time that the ranks spent there, on average."""
    odd: dict[int, list[int]] = {}
    """The same for the few ranks that differ most from that."""
    timers: dict[str, tuple[int, float, float]] = {}
    """For each timer: the slowest rank, its mean seconds, and the median of the other ranks' means."""

    @property
    def pace(self) -> float:
        """The seconds that a step took, or 0 if that is unknown."""
        return (self.end - self.start - self.stalled) / self.steps if self.steps else 0.0


class Exit(Struct, omit_defaults=True):
    """How `busylog run` saw its command end."""

    code: int = 0
    signal: str = ""
    is_own: bool = False
    """Whether the command was the run's own process, and not a launcher or a shell around it."""
    last_words: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.signal or f"exit code {self.code}"


class Job(Struct, omit_defaults=True):
    """The writer's last word on an attempt."""

    time: float = 0.0
    world: int = 1
    writer: int = 0
    process_began: float = 0.0
    launched: int = 1
    """How many ranks the launcher has started, whether or not they report here."""
    patience: float = 0.0
    """A quiet of this many seconds is long, for this job."""
    silence: float = 0.0
    """A rank that has not reported for this many seconds has missed several turns."""
    period: Period | None = None
    """The one that is not over yet."""
    ranks: list[Signs] = []
    # A reader fills these in.
    is_over: bool = False
    exit: Exit | None = None
