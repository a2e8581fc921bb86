"""Keeps the measurements of modules' outputs, or of their gradients, on the device until the step ends.

Compiled code and CUDA graphs run no Python, so they can only update tensors in place. They "fold" each
measurement into the module's "row" of running totals. That takes 17 operations, which the compiler fuses.

Eager code would pay for all 17. So it appends five numbers to a list, the "tape", and the bus's thread folds
those later, in `rows.py`. A "clock" counts the folds, so that calls of both sorts can be put back in order.
"""

import math
from collections import defaultdict

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from busylog.model import torch_internals
from busylog.model.rows import ROW, Taped
from busylog.model.tensors import Switch, own_part, table, wide

_LONGEST_TAPE = 20_000


def _measured(values: torch.Tensor, with_peak: bool) -> tuple[torch.Tensor, ...]:
    """Returns the sum, norm, lowest and highest. Without `with_peak`, the sum stands in for the last two."""
    dtype = wide(values.dtype)
    total, norm = values.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)
    return (total, norm, *torch.aminmax(values)) if with_peak else (total, norm, total, total)


def fold(row: torch.Tensor, clock: torch.Tensor, with_peak: bool, tensor: torch.Tensor) -> None:
    """Adds a tensor's measurements to a row, which has the fields of `Rows`, and advances the clock.

    A value that is not finite turns the clock to NaN, so the calls after it leave their `turn` as it is.
    """
    values = own_part(tensor)
    count = values.numel()
    # An empty tensor has no maximum, and the compiler can't rule one out if the size depends on the data.
    if not statically_known_true(count > 0):
        # Zeros change no result. Add two, or the norm would ask whether the size is one.
        values = torch.cat([values.reshape(-1), values.new_zeros(2)])
    size, total, squares, peak, turn = row.unbind()
    more, norm, low, high = [each.to(row.device) for each in _measured(values, with_peak)]
    peak = torch.maximum(peak, torch.maximum(-low, high))
    now = clock + 1
    turn = torch.fmax(turn, now[0])
    row.copy_(torch.stack([size + count, total + more, squares.addcmul(norm, norm), peak, turn]))
    clock.copy_(torch.where(peak < math.inf, now, math.nan))


class Folds:
    """The measurements of all modules in one direction, forward or backward."""

    def __init__(self, count: int, switch: Switch, with_peak: bool) -> None:
        self.rows = [table((len(ROW),), 0, switch.place) for _ in range(count)]
        """One tensor for each module. With views of one table, the compiler checks each pair for overlap."""
        self.clock = table((1,), 0, switch.place)
        """Its shape is (1,), as the compiler takes a 0-d float64 for a Python number and drops changes."""
        for each in (*self.rows, self.clock):  # The compiler makes no CUDA graph if these might move.
            torch_internals.mark_static_address(each, guard=False)
        self._switch = switch
        self._with_peak = with_peak
        self._entries: list[tuple[int, int]] = []
        self._tape: list[torch.Tensor] = []

    def add(self, index: int, tensor: torch.Tensor) -> None:
        """Measures a tensor from eager code: on the tape, unless that is full or a graph is capturing."""
        # Selective checkpointing would cache the results of our operations, and hand them to the model.
        if torch_internals.count_dispatch_modes():
            with torch_internals.without_dispatch_modes():
                return self.add(index, tensor)
        if len(self._entries) >= _LONGEST_TAPE or self._switch.is_capturing():
            fold(self.rows[index], self.clock, self._with_peak, tensor)
        elif size := (values := own_part(tensor)).numel():
            self._tape += (*_measured(values, self._with_peak), self.clock.clone())
            self._entries.append((index, size))
        return None

    def read(self) -> tuple[list[torch.Tensor], Taped]:
        """Returns the rows and then the tape, whose like numbers are stacked together to save launches."""
        groups = defaultdict(list)
        for at, each in enumerate(self._tape):
            groups[each.device, each.dtype, each.dim()].append(at)
        stacked = [torch.stack([self._tape[at] for at in places]) for places in groups.values()]
        taped = Taped(self._entries[:], [at for places in groups.values() for at in places])
        return [*self.rows, *(each.view(-1).to(self.clock) for each in stacked)], taped

    def clear(self) -> None:
        torch_internals.zero_each([*self.rows, self.clock])
        self._entries, self._tape = [], []
