"""Finds the first place in a step where a number was not finite, and says what is known of it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from busylog.model.rows import Rows, Taped

ABSENT = -1.0
_STAGE = 1e9  # More than any order within one stage of a step, so an earlier stage always sorts first.
_FROM_OUTSIDE = _STAGE / 2  # In a pipeline it has come from another rank, which knows more.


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


class Layers(NamedTuple):
    names: tuple[str, ...]
    is_logged: tuple[bool, ...]
    """The others are watched only so that they can be blamed."""
    parents: tuple[int | None, ...] | None
    """None if only some modules are watched, as a parent's own work then looks like its children's."""


class Step(NamedTuple):
    layers: Layers
    parameters: Sequence[str]
    norms: Norms
    forward: Rows
    back: Rows
    tapes: tuple[Taped, Taped] | None
    """None unless all was eager. Only then is each gradient seen as it leaves a module."""
    is_full: bool

    def first_bad(self, counts_gradients: bool) -> Finding | None:
        for stage, found in enumerate(self._in_order(counts_gradients)):
            if found:
                return found._replace(order=stage * _STAGE + float(found.order))
        return None

    def _in_order(self, counts_gradients: bool) -> Iterator[Finding | None]:
        weights, gradients, _, after = self.norms
        was_stepped = after != ABSENT  # Parameters that were not stepped were measured only at `emit`.
        yield self._parameter(np.where(was_stepped, weights, 0), "the weight {}, before the forward pass")
        backward = self._backward() if counts_gradients else None
        yield None if backward and self._went_bad_backwards_first() else self._forward()
        yield backward
        yield self._parameter(gradients, "the gradient of {}", backwards=True) if counts_gradients else None
        yield self._parameter(np.where(was_stepped, after, weights), "the weight {}, after the step")

    def _went_bad_backwards_first(self) -> bool:
        """As in a GAN, where a step of one optimizer comes before the next forward pass."""
        turns = (_turns(self.forward)[0].min(), _turns(self.back).min())
        if self.tapes is None or max(turns) == np.inf:
            return False
        forward, back = (
            tape.entries[int(turn) - 1][-1] for tape, turn in zip(self.tapes, turns, strict=True)
        )
        return back < forward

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

    def _callers(self, index: int) -> Iterator[int]:
        """From the nearest out. A loop may skip a parent, and call its parts itself."""
        parents, sizes = self.layers.parents, self.forward.size.reshape(2, -1)
        while parents and (parent := parents[index]) is not None:
            if sizes[:, index := parent].any():
                yield index

    def _forward(self) -> Finding | None:
        names, rows = self.layers.names, self.forward
        outputs, inputs = _turns(rows)
        if (turn := outputs.min(initial=np.inf)) == np.inf:
            return None
        index = int(outputs.argmin())
        chain = [index, *self._callers(index)]
        # Not all inputs are measured, so the outermost one that was bad counts.
        outermost = max((at for at, each in enumerate(chain) if inputs[each] < turn), default=None)
        if outermost is None:
            what = "infinity" if self.is_full else "infinity, or values too large to square"
            text = f"holds {'NaN' if np.isnan(rows.peak[index]) else what}."
            size, squares = rows.size[len(names) + index], rows.squares[len(names) + index]
            if size and np.isfinite(squares):
                text += f" Its input was finite, with a root mean square of {(squares / size) ** 0.5:.3g}."
            return Finding(turn, f"the output of {names[index]}", text)
        index, *callers = chain[outermost:]
        if callers:
            text = f"comes from that module's own code, and is first seen in the input of {names[index]}."
            return Finding(inputs[index], f"inside {names[callers[0]]}", text)
        text = "was not finite on its way in, so look at the data, or at the code that runs before."
        return Finding(_FROM_OUTSIDE + inputs[index], f"the input of {names[index]}", text)

    def _backward(self) -> Finding | None:
        names = self.layers.names
        outputs, inputs = turns = _turns(self.back)
        if (turn := turns.min(initial=np.inf)) == np.inf:
            return None
        if inputs.min() == turn:
            text = "turned a finite gradient into one that is not, though every output is finite."
            return Finding(turn, f"the backward pass of {names[inputs.argmin()]}", text)
        first = int(outputs.argmin())
        text, place = "is not finite, though every output is.", f"the gradient of {names[first]}'s output"
        for caller in self._callers(first):
            # Modules that have one output hear of its gradient one after another.
            if outputs[caller] - turn != ((turn < outputs) & (outputs <= outputs[caller])).sum():
                if self.tapes is None:
                    return Finding(turn, place, text)
                text = f"comes from that module's own code, and is first seen in {place}."
                return Finding(turn, f"the backward pass of {names[caller]}", text)
        if self.layers.parents is None and turn > 1:
            return Finding(turn, place, text)
        return Finding(_FROM_OUTSIDE + turn, place, f"{text} It came into the model so: look at the loss.")


def _turns(rows: Rows) -> NDArray[Any]:
    """When each output and each input went bad, with infinity for never."""
    return np.where(np.isfinite(rows.peak), np.inf, rows.turn).reshape(2, -1)
