"""Named scalars on their way. The caller follows their plan, and the bus's thread makes a row of them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import is_not
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from busylog._base.text import utf8
from busylog.capture.copies import Copies
from busylog.capture.plans import Conversion, Move, OnDevice, OnHost, Plan, Plans
from busylog.capture.scalars import LETTERS, as_dict, host_number, made_ready
from busylog.errors import EventError
from busylog.journal.layouts import Layout, layout_of
from busylog.journal.records import Row, Span, row_of
from busylog.reduce.windows import Update

if TYPE_CHECKING:
    from busylog.devices.slots import Awaited, Stamp

_is_given = partial(is_not, None)


class Reading(Struct, gc=False):
    """One mapping's values as they were at the call: a row, or an `update`'s values, or its weights."""

    plan: Plan
    values: Any
    """One for each of the plan's names. After `start`, None stands for one that has yet to land."""
    size: int
    source: str
    has_copies: bool
    """Whether there is anything to `start`, here or in the weights."""
    time: float = 0.0
    step: int = 0
    update: Update | None = None
    weights: Reading | None = None
    awaited: tuple[Any, ...] = ()
    """Each launch's slot, and then any others."""
    script_row: int | None = None

    def start(self) -> None:
        """Starts the copies, and lets go of the tensors."""
        values = self.values
        for pool, indices in self.plan.launches:
            tensors = []
            for index in indices:
                tensors.append(values[index])
                values[index] = None
            self.awaited += (pool.device.snapshot(pool, len(tensors), pool.device.copy_scalars, tensors),)
        for index in self.plan.arrays:
            values[index].snapshot(copies := Copies())
            self.awaited += (*copies.awaited,)
        if self.weights:
            self.weights.start()
            self.awaited += self.weights.awaited

    def landed(self) -> Any:
        """The values, once all that it awaits has landed or was given up."""
        for (_, indices), slot in zip(self.plan.launches, self.awaited, strict=False):
            for index, number in zip(indices, slot.scalars(), strict=True):
                self.values[index] = number
        return self.values

    def made(self) -> Row | Update | None:
        plan, values = self.plan, self.landed() if self.awaited else self.values
        if (update := self.update) is not None:
            if self.awaited and any(each.is_lost for each in self.awaited):
                return None  # A value without its weight would make a mean wrong.
            update.names, update.values = plan.names, values
            if self.weights:
                update.weights = self.weights.landed()
            return update
        if (layout := plan.layout or plan.make_layout()) is None:
            return None
        try:
            data = layout.pack(*(filter(_is_given, values) if plan.has_gaps else values))
        except struct.error:  # A value was lost, or an integer has 64 bits or more.
            pairs = zip(plan.names, values, strict=True)
            kept = {name: host_number(name, value) for name, value in pairs if value is not None}
            if not kept:
                return None
            row = row_of(self.time, plan.axis, self.step, kept)
        else:
            row = Row(self.time, layout, self.step, data)
        row.script_row = self.script_row
        return row


def read(
    plans: Plans, source: str, given: Any, prefix: object, axis: str, takes_vectors: bool = False
) -> Reading:
    """Checks the values, and takes those that are on the host."""
    if type(given) is not dict:
        given = as_dict(given)
    first = None
    for first in given:  # noqa: B007  The quickest way to the first key.
        break
    try:
        plan = plans.last[first, len(given), prefix, axis]
        if plan.plain_values_of:
            values = plan.plain_values_of(given)
            if [*map(type, values)] == plan.types:
                return Reading(plan, values, plan.size, source, False)
        else:
            reading = Reading(plan, [], plan.size, source, plan.has_copies)
            if _follow(plan.moves, given, reading, takes_vectors):
                return reading
    except (KeyError, TypeError):  # There is no such plan, or another key differs.
        pass
    plan, new_bytes = plans.find(given, prefix, axis, takes_vectors)
    reading = Reading(plan, [], plan.size + new_bytes, source, plan.has_copies)
    if not _follow(plan.moves, given, reading, takes_vectors):
        raise EventError("the values changed while they were being logged")
    return reading


def _follow(moves: tuple[Move, ...], given: dict[Any, Any], reading: Any, takes_vectors: bool) -> bool:
    """False if the plan doesn't fit. After a real step, one plain loop beats several calls into cold C."""
    values = reading.values
    for key, kind, how in moves:
        value = given[key]
        if type(value) is not kind:
            if kind is not Conversion:
                return False
            value = made_ready(how.name, value, takes_vectors)
            if type(value) is not how.kind:
                return False
            how = how.how
            if how is None and type(value) not in LETTERS:  # It is an array.
                reading.size += value.size
        if how is None:
            values.append(value)
        elif type(how) is OnHost:
            # Unlike .item(), .tolist() keeps the GIL.
            if not value.is_cpu or value.ndim or type(number := value.tolist()) is not how.number:
                return False
            values.append(number)
        elif type(how) is OnDevice:
            if value.dtype is not how.dtype or value.ndim or value.device != how.device:
                return False
            # A copy would join the tensor's autograd graph, and keep that alive.
            values.append(value.detach() if value.requires_grad else value)
        else:
            inner = value if kind is dict else as_dict(value)
            if len(inner) != len(how.moves) or not _follow(how.moves, inner, reading, takes_vectors):
                return False
    return True


class Lap(Struct, gc=False):
    """A timer's readings of its clocks."""

    size: int
    source: str
    name: str
    axis: str
    step: int
    time: float
    began: float
    host_seconds: float
    stamp: Stamp | None = None
    update: Update | None = None
    counts: Reading | None = None
    """What is to be divided by the seconds."""
    has_copies: bool = False
    awaited: Sequence[Awaited] = ()

    def start(self) -> None:
        assert self.counts is not None
        self.counts.start()
        self.awaited = (*self.awaited, *self.counts.awaited)

    def made(self) -> Row | Update | None:
        on_device = self.stamp.seconds if self.stamp else None
        if self.stamp and on_device is None:
            return None
        seconds = self.host_seconds if on_device is None else on_device
        names: tuple[str, ...] = (self.name,)
        values = [seconds]
        if (counts := self.counts) and seconds > 0:
            for name, count in zip(counts.plan.names, counts.landed(), strict=True):
                if count is not None:
                    names += (name,)
                    values.append(host_number(name, count) / seconds)
        layout = _layout_of_lap(self.axis, names)
        if (update := self.update) is not None:
            update.names, update.values = layout.names, values
            return update
        span = Span(self.began, self.host_seconds, on_device)
        return Row(self.time, layout, self.step, layout.pack(*values), span)


@lru_cache(256)
def _layout_of_lap(axis: str, names: tuple[str, ...]) -> Layout:
    return layout_of(axis, tuple(map(utf8, names)), "d" * len(names))
