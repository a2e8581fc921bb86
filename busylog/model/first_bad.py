"""Finds the first place in a step where a number was not finite, and says what is known of it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.model.rows import Rows

ABSENT = -1.0
_STAGE = 1e9  # More than any order within one stage of a step, so an earlier stage always sorts first.


class Norms(NamedTuple):
    """Each field has a norm for every parameter, or `ABSENT` where none was measured."""

    weight: NDArray[Any]
    gradient: NDArray[Any]
    change: NDArray[Any]
    weight_after: NDArray[Any]


class Finding(NamedTuple):
    order: float
    place: str
    text: str
    """The rest of a sentence that begins with "It"."""


class Step(NamedTuple):
    modules: Sequence[str]
    parameters: Sequence[str]
    norms: Norms
    forward: Rows
    back: Rows

    def first_bad(self, counts_gradients: bool, infinite_by_design: NDArray[Any]) -> Finding | None:
        for stage, found in enumerate(self._in_order(counts_gradients, infinite_by_design)):
            if found:
                return found._replace(order=stage * _STAGE + found.order)
        return None

    def _in_order(self, counts_gradients: bool, infinite_by_design: NDArray[Any]) -> Iterator[Finding | None]:
        weights, gradients, change, after = self.norms
        weights, after = (np.where(infinite_by_design & np.isinf(each), 0, each) for each in (weights, after))
        was_stepped = change != ABSENT  # Parameters that were not stepped were measured only at `emit`.
        yield self._parameter(np.where(was_stepped, weights, 0), "the weight {}, before the forward pass")
        yield self._output()
        yield self._output_gradient() if counts_gradients else None
        yield self._parameter(gradients, "the gradient of {}", backwards=True) if counts_gradients else None
        yield self._parameter(np.where(was_stepped, after, weights), "the weight {}, after the step")

    def _parameter(self, norms: NDArray[Any], place: str, backwards: bool = False) -> Finding | None:
        if not len(bad := np.flatnonzero(~np.isfinite(norms))):
            return None
        index = int(bad[-1 if backwards else 0])
        text = f"has a norm of {norms[index]}."
        if len(bad) > 1:
            hint = ", and clipping may have spread it" if backwards else ""
            text += f" In all, {len(bad)} are not finite{hint}."
        order = len(norms) - index if backwards else index
        return Finding(order, place.format(self.parameters[index]), text)

    def _output(self) -> Finding | None:
        if (index := _first_bad(rows := self.forward)) is None:
            return None
        text = f"holds {'NaN' if np.isnan(rows.peak[index]) else 'infinity'}."
        if (good := _just_before(rows, index)) is not None:
            text += f" Just before, that of {self.modules[good]} was finite, at up to {rows.peak[good]:.3g}."
        elif rows.turn[index] == 1:
            text += " It is the first output that is watched, so look at the input."
        return Finding(float(rows.turn[index]), f"the output of {self.modules[index]}", text)

    def _output_gradient(self) -> Finding | None:
        if (index := _first_bad(rows := self.back)) is None:
            return None
        text = "is not finite, though every output is."
        if rows.turn[index] == 1:
            text += " It is the first gradient that is watched, so look at the loss."
        elif (good := _just_before(rows, index)) is not None:
            text += f" Just before, in the backward pass, that of {self.modules[good]} was finite."
        return Finding(float(rows.turn[index]), f"the gradient of {self.modules[index]}'s output", text)


def _first_bad(rows: Rows) -> int | None:
    is_bad = ~np.isfinite(rows.peak)
    return int(np.where(is_bad, rows.turn, -1).argmax()) if is_bad.any() else None


def _just_before(rows: Rows, bad: int) -> int | None:
    """Returns the module whose turn came just before `bad`'s, unless it went bad later in the step."""
    found = np.flatnonzero((rows.turn == rows.turn[bad] - 1) & (rows.turn > 0) & np.isfinite(rows.peak))
    return int(found[0]) if len(found) else None
