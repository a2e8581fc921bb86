"""Turns one step's table from the device into sums that add up over ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from busylog.capture.arrays import Array
from busylog.model import totals
from busylog.model.first_bad import ABSENT, Layers, Norms, Step
from busylog.model.rows import ROW, Rows, Taped, folded
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.sums import Sums

STEP = ("scale", "overflow")
"""A `GradScaler`'s figures for the step. Both are 0 without a scaler."""
NORMS = Norms._fields

_MOST_SKIPS = 30
"""A `GradScaler` halves its scale at each skip, so after this many the cause is not an overflow."""
_MOST_IDLE_STEPS = 3


class Stepped(NamedTuple):
    has_optimizer: bool
    has_any: bool
    """Whether any optimizer took a step."""
    may_be_scaled: bool
    """Whether one took none, perhaps because a `GradScaler` saw an overflow."""


class Readings(NamedTuple):
    table: Array
    """`STEP`, `NORMS` for all parameters, the rows and tape of each direction, and any marks of the stage."""
    tapes: tuple[Taped, Taped]
    factors: list[tuple[int, float]]
    mesh: list[int] | None
    """None if the step doesn't tell which stage of a pipeline this rank is."""
    stepped: Stepped
    is_full: bool
    is_finished: bool


class Reader:
    """Turns one watcher's readings into sums, on the bus's thread."""

    def __init__(
        self, layers: Layers, parameters: tuple[str, ...], ranks: Ranks, warn: Callable[[str], None]
    ) -> None:
        self._layers, self._parameters, self._ranks, self._warn = layers, parameters, ranks, warn
        self._logged = np.flatnonzero(layers.is_logged)
        self._skips, self._idle_steps = 0, 0.0
        self._is_first = True
        self._masks = np.zeros(2 * len(layers.names), bool)
        self._masks_among_weights = np.zeros(len(parameters), bool)
        """What holds infinities by design."""
        self._name_for("")

    def _name_for(self, stage: str) -> None:
        self._stage, modules = stage, [self._layers.names[at] for at in self._logged]
        self._names = {
            kind: [totals.key(kind, path, stage) for path in paths]
            for kinds, paths in ((totals.SQUARES, self._parameters), (totals.OF_MODULES, modules))
            for kind in kinds
        }

    def _put_in_running_order(self, tape: Taped) -> None:
        """Of several layers that have moved, an alert names the first."""
        turns = {entry[0]: at for at, entry in reversed(list(enumerate(tape.entries)))}
        self._logged = np.array(
            sorted(self._logged.tolist(), key=lambda index: turns.get(index, math.inf)), int
        )
        self._name_for(self._stage)

    @np.errstate(all="ignore")
    def sums(self, readings: Readings, context: Callable[[], str]) -> Sums:
        tapes, stepped = readings.tapes, readings.stepped
        ends = np.cumsum([len(STEP), len(NORMS) * len(self._parameters), *(each.length for each in tapes)])
        (scale, overflow), flat_norms, *directions, marks = np.split(readings.table.flat(np.float64), ends)
        norms = Norms(*flat_norms.reshape(len(NORMS), len(self._parameters)))
        forward, back = (folded(*each, len(self._masks)) for each in zip(directions, tapes, strict=True))
        if self._is_first:
            self._put_in_running_order(tapes[0])
        if readings.mesh is not None:
            self._name_for(f"{crc32(marks.tobytes() + repr(readings.mesh).encode()):08x}")
        is_finite = np.isfinite(back.peak).all() and np.isfinite(norms.gradient).all()
        is_skipped = bool(overflow) or (stepped.may_be_scaled and not (stepped.has_any and is_finite))
        self._skips = self._skips + 1 if is_skipped and not is_finite else 0
        if stepped.has_optimizer and readings.is_finished and not self._skips:
            self._note_updates(bool((norms.weight_after != ABSENT).any()))
        if self._layers.names and readings.is_finished and not forward.size.any():
            self._warn(
                "a watcher saw no module's output at a step. It counts passes with gradients on, that call "
                "the modules themselves. Call watch before a CUDA graph is captured, and emit after each step"
            )
        has_folds = any(
            each[: tape.rows * len(ROW)].any() for each, tape in zip(directions, tapes, strict=True)
        )
        step = Step(
            self._layers,
            self._parameters,
            norms,
            forward,
            back,
            None if has_folds else tapes,
            readings.is_full,
        )
        has_gradients = not overflow and (stepped.has_any or not stepped.has_optimizer)
        return (
            self._first_bad(step, is_skipped, context)
            | self._parameter_sums(norms[: 3 if has_gradients else 1], readings.factors)
            | self._module_sums(forward, None if is_skipped else back, scale or 1.0, readings.is_full)
            | ({("min", totals.key(totals.RANK, "", self._stage)): ([self._ranks.rank], 0.0)})
        )

    def _note_updates(self, has_any: bool) -> None:
        self._idle_steps = -math.inf if has_any else self._idle_steps + 1
        if self._idle_steps == _MOST_IDLE_STEPS:
            self._warn(
                "a watcher has seen no step of its optimizer on the model. Give watch the optimizer that is "
                "in use, and call emit once after each of its steps, not after each micro-batch"
            )

    def _first_bad(self, step: Step, is_skipped: bool, context: Callable[[], str]) -> Sums:
        """Returns the first bad place as a "min" sum, so that the earliest over all ranks wins."""
        is_stuck = self._skips >= _MOST_SKIPS
        if self._is_first:
            self._is_first, self._masks_among_weights = False, np.isinf(step.norms.weight)
            self._note_masks(step)
        found = self._without_masks(step).first_bad(is_stuck or not is_skipped)
        self._note_masks(step)
        if not found:
            return {}
        subject = f"On rank {self._ranks.rank}, it" if self._ranks.world > 1 else "It"
        skips = f" The optimizer has skipped {self._skips} steps in a row." if is_stuck else ""
        text = f"{found.place}\n{subject} {found.text}{skips}{context()}"
        return {("min", totals.key(totals.BAD, text)): ([found.order], 0.0)}

    def _note_masks(self, step: Step) -> None:
        """An infinity that has done no harm is told of once, or never if it was there from the start."""
        peaks, back = step.forward.peak, step.back
        has_done_no_harm = back.size.any() and np.isfinite(back.peak).all() and not np.isnan(peaks).any()
        if has_done_no_harm and np.isfinite(step.norms.gradient).all():
            self._masks |= np.isinf(step.forward.squares)

    def _without_masks(self, step: Step) -> Step:
        def cleared(values: NDArray[Any], masks: NDArray[Any]) -> NDArray[Any]:
            return np.where(masks & np.isinf(values), 0, values)

        weights, gradients, change, after = step.norms
        weights, after = (cleared(each, self._masks_among_weights) for each in (weights, after))
        forward = step.forward._replace(peak=cleared(step.forward.peak, self._masks))
        return step._replace(norms=Norms(weights, gradients, change, after), forward=forward)

    def _parameter_sums(self, norms: Sequence[NDArray[Any]], factors: list[tuple[int, float]]) -> Sums:
        """Returns sums whose mean over ranks is each whole tensor's squared norm, sharded or replicated."""
        shards, sampled = np.array(factors).reshape(-1, 2).T
        if self._ranks.world == 1 and (shards > 1).any():
            self._warn("the model is sharded but the bus stands alone, so norms are estimated from one shard")
        sums: Sums = {}
        for kind, norm, factor in zip(totals.SQUARES, norms, (1, 1, sampled), strict=False):
            if (has := norm != ABSENT).any():
                names = compress(self._names[kind], has.tolist())
                sums["mean", *names] = ((norm**2 * shards * factor)[has].tolist(), 1.0)
        return sums

    def _module_sums(self, forward: Rows, back: Rows | None, scale: float, is_full: bool) -> Sums:
        columns = {"n": forward.size, "q": forward.squares}
        if back:
            columns |= {"gn": back.size, "gq": back.squares / scale**2}
        if is_full:
            columns |= {"s": forward.total, "p": forward.peak}
        return {
            ("max" if kind == "p" else "sum", *self._names[kind]): (column[self._logged].tolist(), 0.0)
            for kind, column in columns.items()
            if len(self._logged)
        }
