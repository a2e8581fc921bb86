"""Turns one step's table from the device into sums that add up over ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.capture.arrays import Array
from busylog.model import totals
from busylog.model.first_bad import ABSENT, Norms, Step
from busylog.model.rows import ROW, Rows, Taped, folded
from busylog.reduce.ranks.identity import Ranks
from busylog.reduce.sums import Sums

STEP = ("scale", "overflow")
"""A `GradScaler`'s figures for the step. Both are 0 without a scaler."""
NORMS = Norms._fields

_MOST_SKIPS = 30
"""A `GradScaler` halves its scale at each skip, so after this many the cause is not an overflow."""
_MOST_IDLE_STEPS = 3


class Readings(NamedTuple):
    table: Array
    """`STEP`, then `NORMS` for all parameters, and then the rows and tape of each direction."""
    tapes: tuple[Taped, Taped]
    factors: list[tuple[int, float]]
    has_optimizer: bool
    has_stepped: bool
    is_finished: bool


class Reader:
    """Turns one watcher's readings into sums, on the bus's thread."""

    def __init__(
        self, modules: tuple[str, ...], parameters: tuple[str, ...], ranks: Ranks, warn: Callable[[str], None]
    ) -> None:
        self._modules, self._parameters, self._ranks, self._warn = modules, parameters, ranks, warn
        self._of_parameters = {kind: [f"{kind}/{name}" for name in parameters] for kind in totals.SQUARES}
        self._of_modules = ("sum", *(f"{kind}/{name}" for kind in totals.SUMS for name in modules))
        self._peaks = ("max", *(f"{totals.PEAK}/{name}" for name in modules))
        self._skips, self._idle_steps = 0, 0.0
        self._infinite_at_first: NDArray[Any] | None = None

    @np.errstate(all="ignore")
    def sums(self, readings: Readings) -> Sums:
        in_forward = len(ROW) * len(self._modules) + len(readings.tapes[0].places)
        ends = np.cumsum([len(STEP), len(NORMS) * len(self._parameters), in_forward])
        (scale, overflow), flat_norms, *directions = np.split(readings.table.flat(np.float64), ends)
        norms = Norms(*flat_norms.reshape(len(NORMS), len(self._parameters)))
        forward, back = map(folded, directions, readings.tapes)
        is_skipped = bool(overflow) or not readings.has_stepped
        has_overflowed = is_skipped and not np.isfinite([*back.peak, *norms.gradient]).all()
        self._skips = self._skips + 1 if has_overflowed else 0
        if self._infinite_at_first is None:  # A parameter may be infinite by design, as a mask is.
            self._infinite_at_first = np.isinf(norms.weight)
        if readings.has_optimizer and readings.is_finished and not has_overflowed:
            self._note_updates(bool((norms.change != ABSENT).any()))
        step = Step(self._modules, self._parameters, norms, forward, back)
        if self._modules and readings.is_finished and not forward.size.any():
            self._warn(
                "a watcher saw no module's output at a step. It counts passes with gradients on, that call "
                "the modules themselves. Call watch before a CUDA graph is captured, and emit after each step"
            )
        return (
            self._first_bad(step, is_skipped, self._infinite_at_first)
            | self._parameter_sums(norms[: 1 if is_skipped else 3], readings.factors)
            | self._module_sums(forward, None if is_skipped else back, scale or 1.0)
        )

    def _note_updates(self, has_any: bool) -> None:
        self._idle_steps = -math.inf if has_any else self._idle_steps + 1
        if self._idle_steps == _MOST_IDLE_STEPS:
            self._warn(
                "a watcher has seen no step of its optimizer on the model. Give watch the optimizer that is "
                "in use, and call emit once after each of its steps, not after each micro-batch"
            )

    def _first_bad(self, step: Step, is_skipped: bool, infinite_by_design: NDArray[Any]) -> Sums:
        """Returns the first bad place as a "min" sum, so that the earliest over all ranks wins."""
        is_stuck = self._skips >= _MOST_SKIPS
        if not (found := step.first_bad(is_stuck or not is_skipped, infinite_by_design)):
            return {}
        subject = f"On rank {self._ranks.rank}, it" if self._ranks.world > 1 else "It"
        skips = f" The optimizer has skipped {self._skips} steps in a row." if is_stuck else ""
        return {("min", f"{totals.BAD}/{found.place}\n{subject} {found.text}{skips}"): ([found.order], 0.0)}

    def _parameter_sums(self, norms: Sequence[NDArray[Any]], factors: list[tuple[int, float]]) -> Sums:
        """Returns sums whose mean over ranks is each whole tensor's squared norm, sharded or replicated."""
        shards, sampled = np.array(factors).reshape(-1, 2).T
        if self._ranks.world == 1 and (shards > 1).any():
            self._warn("the model is sharded but the bus stands alone, so norms are estimated from one shard")
        sums: Sums = {}
        for kind, norm, factor in zip(totals.SQUARES, norms, (1, 1, sampled), strict=False):
            if (has := norm != ABSENT).any():
                names = compress(self._of_parameters[kind], has.tolist())
                sums["mean", *names] = ((norm**2 * shards * factor)[has].tolist(), 1.0)
        return sums

    def _module_sums(self, forward: Rows, back: Rows | None, scale: float) -> Sums:
        if not self._modules:
            return {}
        gradients = [back.size, back.squares / scale**2] if back else np.zeros((2, len(self._modules)))
        values = np.concatenate([forward.size, forward.total, forward.squares, *gradients])
        return {self._of_modules: (values.tolist(), 0.0), self._peaks: (forward.peak.tolist(), 0.0)}
