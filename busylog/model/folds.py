"""Two ways to keep what is measured of an output or its gradient, on the device.

Compiled and captured code runs no Python, so it folds each into the module's row. That takes 17 operations,
which the compiler fuses. Eager code would pay for each, so it puts five numbers on a tape instead, and the
bus's thread folds those.
"""

import math
from collections import defaultdict

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from busylog.model.rows import ROW, Taped
from busylog.model.tensors import own_part, table, wide

_LONGEST_TAPE = 20_000


def _measured(values: torch.Tensor, with_peak: bool) -> tuple[torch.Tensor, ...]:
    """The sum, the norm, the lowest and the highest. For a gradient, the sum stands in for the last two."""
    dtype = wide(values.dtype)
    total, norm = values.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)
    return (total, norm, *torch.aminmax(values)) if with_peak else (total, norm, total, total)


def fold(row: torch.Tensor, clock: torch.Tensor, with_peak: bool, tensor: torch.Tensor) -> None:
    """The row has the fields of `ROW`. The clock counts folds, and becomes NaN after the first bad one."""
    count = (values := own_part(tensor)).numel()
    if not statically_known_true(count > 0):  # Nothing has no maximum, and its size may depend on the data.
        values = torch.cat([values.reshape(-1), values.new_zeros(2)])  # The norm asks if there is just one.
    size, total, squares, peak, turn = row.unbind()
    more, norm, low, high = [each.to(row.device) for each in _measured(values, with_peak)]
    peak, now = torch.maximum(peak, torch.maximum(-low, high)), clock + 1
    turn = torch.fmax(turn, now[0])
    row.copy_(torch.stack([size + count, total + more, squares.addcmul(norm, norm), peak, turn]))
    clock.copy_(torch.where(peak < math.inf, now, math.nan))


class Folds:
    """Of all modules, in one direction."""

    def __init__(self, count: int, place: torch.device, with_peak: bool) -> None:
        self.rows = [table(len(ROW), 0, place) for _ in range(count)]
        """No views of one table, as the compiler would check each pair of them for overlap."""
        self.clock = table(1, 0, place)
        """The compiler takes a float64 with no dimension for a Python number, and drops changes to it."""
        for each in (*self.rows, self.clock):  # Else the compiler makes no CUDA graph.
            torch._dynamo.mark_static_address(each, guard=False)
        self._with_peak, self._may_capture = with_peak, place.type == "cuda"
        self._entries: list[tuple[int, int]] = []
        self._tape: list[torch.Tensor] = []

    def add(self, index: int, tensor: torch.Tensor) -> None:
        """From eager code."""
        if torch._C._len_torch_dispatch_stack():  # Selective checkpointing would give the model our results.
            with _disable_current_modes():
                return self.add(index, tensor)
        if len(self._entries) >= _LONGEST_TAPE or (
            self._may_capture and torch.cuda.is_current_stream_capturing()
        ):
            fold(self.rows[index], self.clock, self._with_peak, tensor)
        elif size := (values := own_part(tensor)).numel():
            self._tape += (*_measured(values, self._with_peak), self.clock.clone())
            self._entries.append((index, size))
        return None

    def read(self) -> tuple[list[torch.Tensor], Taped]:
        """The rows and then the tape, whose numbers are grouped so that a launch can take many."""
        groups = defaultdict(list)
        for at, each in enumerate(self._tape):
            groups[each.device, each.dtype, each.dim()].append(at)
        stacked = [torch.stack([self._tape[at] for at in places]) for places in groups.values()]
        taped = Taped(self._entries[:], [at for places in groups.values() for at in places])
        return [*self.rows, *(each.view(-1).to(self.clock) for each in stacked)], taped

    def clear(self) -> None:
        torch._foreach_zero_([*self.rows, self.clock])
        self._entries, self._tape = [], []
