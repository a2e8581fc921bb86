"""Finds the first place in a step where a number was not finite, and says what is known of it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.model.rows import Rows

_STAGE = 1e9


class Norms(NamedTuple):
    """Each field has one for every parameter."""

    weight: NDArray[Any]
    gradient: NDArray[Any]
    change: NDArray[Any]
    weight_after: NDArray[Any]


class Finding(NamedTuple):
    order: float
    place: str
    text: str
    """Follows the word "It"."""


class Step(NamedTuple):
    modules: Sequence[str]
    parameters: Sequence[str]
    norms: Norms
    forward: Rows
    back: Rows

    def first_bad(self, counts_gradients: bool, has_optimizer: bool) -> Finding | None:
        for stage, found in enumerate(self._in_order(counts_gradients, has_optimizer)):
            if found:
                return found._replace(order=stage * _STAGE + found.order)
        return None

    def _in_order(self, counts_gradients: bool, has_optimizer: bool) -> Iterator[Finding | None]:
        weights, gradients, _, after = self.norms
        yield self._parameter(weights, "the weight {}, before the forward pass") if has_optimizer else None
        yield self._output()
        yield self._output_gradient() if counts_gradients else None
        yield self._parameter(gradients, "the gradient of {}", backwards=True) if counts_gradients else None
        yield self._parameter(after if has_optimizer else weights, "the weight {}, after the step")

    def _parameter(self, norms: NDArray[Any], place: str, backwards: bool = False) -> Finding | None:
        if not len(bad := np.flatnonzero(~np.isfinite(norms))):
            return None
        index = int(bad[-1 if backwards else 0])
        text = f"has a norm of {norms[index]}."
        if len(bad) > 1:
            text += f" In all, {len(bad)} are not finite{', and clipping may have spread it' * backwards}."
        order = len(norms) - index if backwards else index
        return Finding(order, place.format(self.parameters[index]), text)

    def _output(self) -> Finding | None:
        if (index := _first_bad(rows := self.forward)) is None:
            return None
        text = f"holds {'NaN' if np.isnan(rows.peak[index]) else 'infinity'}."
        if rows.turn[index] == 1:
            text += " It is the first output that is watched, so look at the input."
        elif (good := _just_before(rows, index)) is not None:
            text += f" Just before, that of {self.modules[good]} was finite, at up to {rows.peak[good]:.3g}."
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
    is_bad = ~np.isfinite(rows.total)
    return int(np.where(is_bad, rows.turn, -1).argmax()) if is_bad.any() else None


def _just_before(rows: Rows, bad: int) -> int | None:
    found = np.flatnonzero(rows.turn == rows.turn[bad] - 1)
    return int(found[0]) if len(found) else None
