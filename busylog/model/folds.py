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
    """Returns the sum, norm, lowest and highest. Without `with_peak`, the sum stands in for the last two."""
    dtype = wide(values.dtype)
    total, norm = values.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)
    return (total, norm, *torch.aminmax(values)) if with_peak else (total, norm, total, total)


def fold(row: torch.Tensor, clock: torch.Tensor, with_peak: bool, tensor: torch.Tensor) -> None:
    """Adds a tensor to a row of `ROW`'s fields. The clock counts folds, and is NaN after a bad one."""
    count = (values := own_part(tensor)).numel()
    # An empty tensor has no maximum, and the size may depend on the data.
    if not statically_known_true(count > 0):
        # Pad with two zeros, as the norm would check for a size of one.
        values = torch.cat([values.reshape(-1), values.new_zeros(2)])
    size, total, squares, peak, turn = row.unbind()
    more, norm, low, high = [each.to(row.device) for each in _measured(values, with_peak)]
    peak, now = torch.maximum(peak, torch.maximum(-low, high)), clock + 1
    turn = torch.fmax(turn, now[0])
    row.copy_(torch.stack([size + count, total + more, squares.addcmul(norm, norm), peak, turn]))
    clock.copy_(torch.where(peak < math.inf, now, math.nan))


class Folds:
    """The measurements of all modules in one direction, forward or backward."""

    def __init__(self, count: int, place: torch.device, with_peak: bool) -> None:
        self.rows = [table(len(ROW), 0, place) for _ in range(count)]
        """These are separate tensors, as the compiler would check each pair of views for overlap."""
        self.clock = table(1, 0, place)
        """Its shape is (1,), as the compiler takes a 0-d float64 for a Python number and drops changes."""
        for each in (*self.rows, self.clock):  # Else the compiler makes no CUDA graph.
            torch._dynamo.mark_static_address(each, guard=False)
        self._with_peak, self._may_capture = with_peak, place.type == "cuda"
        self._entries: list[tuple[int, int]] = []
        self._tape: list[torch.Tensor] = []

    def add(self, index: int, tensor: torch.Tensor) -> None:
        """Measures a tensor from eager code. It goes on the tape, unless that is full or being captured."""
        # Selective checkpointing would cache our operations and replay their outputs to the model.
        if torch._C._len_torch_dispatch_stack():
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
        """Returns the rows and then the tape, stacked by device and dtype to save launches."""
        groups = defaultdict(list)
        for at, each in enumerate(self._tape):
            groups[each.device, each.dtype, each.dim()].append(at)
        stacked = [torch.stack([self._tape[at] for at in places]) for places in groups.values()]
        taped = Taped(self._entries[:], [at for places in groups.values() for at in places])
        return [*self.rows, *(each.view(-1).to(self.clock) for each in stacked)], taped

    def clear(self) -> None:
        torch._foreach_zero_([*self.rows, self.clock])
        self._entries, self._tape = [], []
