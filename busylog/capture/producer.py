"""A source of events: the trainer, or one subscriber. Each has current steps of its own."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from busylog._base.warner import Warner
from busylog.capture.checks import MAX_STEP, checked_name, checked_step
from busylog.capture.copies import Copies
from busylog.capture.entries import Item, LateItem, Pending
from busylog.capture.names import KnownNames
from busylog.capture.plans import Plans
from busylog.capture.queue import Queue
from busylog.errors import EventError
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.reducer import TRAINER

MAX_AXIS_BYTES = 64


@dataclass(slots=True, eq=False)
class Producer:
    queue: Queue
    ranks: Ranks
    session: str
    steps: MutableMapping[str, int]
    name: str = TRAINER
    state: Literal["open", "closed", "invited", "disabled"] = "open"
    """It is "invited" in a process that has a copy of another's bus, and has logged nothing yet."""
    attach: Callable[[], None] = lambda: None
    """Turns an invited producer into an open one, or a disabled one if it can't attach."""
    is_guest: bool = False
    plans: Plans = field(default_factory=Plans)
    names: KnownNames = field(default_factory=KnownNames)
    lowest_level_sent: int = logging.WARNING
    """The lowest level of log line that another rank sends to the writer."""
    last_steps: defaultdict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By axis, the last steps of reduced and tracked values. A resume uses them to tell if any were lost."""
    peaks: dict[str, int] = field(default_factory=dict)
    """The highest step of each axis whose step has gone back."""

    def put(
        self, item: Item | LateItem | None, size: int, copies: Copies | None = None, what: str = ""
    ) -> bool:
        return self.queue.put(Pending(size, self.name, item, copies), what)

    def beside(self, name: str) -> "Producer":
        """Returns a subscriber's producer, which follows this one's steps on axes where it has given none."""
        return Producer(self.queue, self.ranks, self.session, ChainMap({}, self.steps), name)

    def is_open(self) -> bool:
        """Call this only when about to log, because it makes an invited process attach."""
        if self.state == "invited":
            self.attach()
        return self.state == "open"

    def admits(self) -> bool:
        """Whether an event may be logged. An event after the close is counted as shed, with a warning."""
        if self.state == "closed":
            self.queue.shed += 1
            self.queue.warn("an event was emitted after the bus closed, and was not logged")
        return self.is_open()

    def step_for(self, given: object, axis: str) -> int:
        """Checks an event's step and axis. Call `move_to` once nothing else can refuse the event."""
        if axis != "step" and not (type(axis) is str and axis in self.steps):
            if checked_name(axis, "an axis") != axis or len(axis.encode()) > MAX_AXIS_BYTES:
                raise EventError(
                    f"an axis needs a name of at most {MAX_AXIS_BYTES} bytes of UTF-8, not {axis!r:.80}"
                )
            if self.name == TRAINER:
                self.steps.setdefault(str.__str__(axis), 0)
        if given is None:
            return self.steps.get(axis, 0)
        return given if type(given) is int and 0 <= given <= MAX_STEP else checked_step(given)

    def move_to(self, step: int, axis: str) -> None:
        if step < self.steps.get(axis, 0):
            self.peaks[axis] = self.highest_step(axis)
        self.steps[axis] = step

    def set_step(self, given: object, axis: str) -> int:
        if type(given) is int and type(axis) is str and self.steps.get(axis, inf) <= given <= MAX_STEP:
            self.steps[axis] = given  # The usual case, without the calls below.
            return given
        step = self.step_for(given, axis)
        if given is not None:
            self.move_to(step, axis)
        return step

    def highest_step(self, axis: str) -> int:
        return max(self.steps.get(axis, 0), self.peaks.get(axis, 0))


GetProducer = Callable[[], Producer]
"""Gives the calling thread's producer: a subscriber's own on its threads, and the trainer's elsewhere."""


def unconnected(state: Literal["invited", "disabled"]) -> Producer:
    return Producer(Queue(0, Warner(), lambda: None), Ranks(), "", {"step": 0}, state=state)


DISABLED = unconnected("disabled")
