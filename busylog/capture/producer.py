"""A source of events: the trainer, or one subscriber. Each has current steps of its own."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Literal

from busylog.capture.checks import MAX_STEP, checked_name, checked_step
from busylog.capture.copies import Copies
from busylog.capture.entries import Item, LateItem, Pending
from busylog.capture.names import KnownNames
from busylog.capture.queue import Queue
from busylog.errors import EventError
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.reducer import TRAINER
from busylog.warner import Warner

MAX_AXIS_BYTES = 64


@dataclass(slots=True, eq=False)
class Producer:
    queue: Queue
    ranks: Ranks
    session: str
    steps: MutableMapping[str, int]
    on_line: Callable[[], None]
    """Called before each event that becomes a line of text."""
    name: str = TRAINER
    state: Literal["open", "closed", "invited", "disabled"] = "open"
    """It is "invited" in a process that has a copy of another's bus, and has logged nothing yet."""
    attach: Callable[[], None] = lambda: None
    """Opens or disables one that is invited."""
    is_guest: bool = False
    names: KnownNames = field(default_factory=KnownNames)
    lowest_level_sent: int = logging.WARNING
    """Of the log lines that a rank sends to the writer."""
    last_steps: defaultdict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """Of each sort of value that is written late, so that a resume can tell if any are missing."""
    peaks: dict[str, int] = field(default_factory=dict)
    """Where steps stood before they went back."""

    def put(
        self, item: Item | LateItem | None, size: int, copies: Copies | None = None, what: str = ""
    ) -> bool:
        return self.queue.put(Pending(size, self.name, item, copies), what)

    def beside(self, name: str) -> "Producer":
        """Another producer. On an axis where it has given no step, it reads this one's."""
        return Producer(self.queue, self.ranks, self.session, ChainMap({}, self.steps), self.on_line, name)

    def is_open(self) -> bool:
        """Asked just before logging, and so the moment for a child process to attach."""
        if self.state == "invited":
            self.attach()
        return self.state == "open"

    def admits(self) -> bool:
        """Asked before each event. One that comes too late is counted, and warned of."""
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
        step = self.step_for(given, axis)
        if given is not None:
            self.move_to(step, axis)
        return step

    def highest_step(self, axis: str) -> int:
        return max(self.steps.get(axis, 0), self.peaks.get(axis, 0))


GetProducer = Callable[[], Producer]
"""Gives the calling thread's: a subscriber's own on its threads, and the trainer's on all others."""


def unconnected(state: Literal["invited", "disabled"]) -> Producer:
    return Producer(Queue(0, Warner(), lambda: None), Ranks(), "", {"step": 0}, lambda: None, state=state)


DISABLED = unconnected("disabled")
