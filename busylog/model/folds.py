"""Keeps the measurements of modules' tensors, or of their gradients, on the device until the step ends.

Compiled code and CUDA graphs run no Python, so they can only update tensors in place. They "fold" each
measurement into a "row" of running totals. That takes a dozen operations, which the compiler fuses.

Eager code would pay for each of those. So it appends its numbers to a list, the "tape", and the bus's thread
folds them later, in `rows.py`. A "clock" counts the folds, so that calls of both sorts can be put in order.
"""

import itertools
import math
import weakref
from collections import defaultdict

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.linalg import vector_norm

from busylog.model import torch_internals
from busylog.model.rows import NOWHERE, ROW, Entry, Taped
from busylog.model.tensors import Switch, own_part, table, wide

_LONGEST_TAPE = 20_000
_moments = itertools.count()


def _norm(values: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = vector_norm(values, dtype=wide(values.dtype))
    return norm


def _sum_and_range(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (values.sum(dtype=wide(values.dtype)), *torch.aminmax(values))


def fold(row: torch.Tensor, clock: torch.Tensor, is_full: bool, tensor: torch.Tensor) -> None:
    """Adds a tensor's measurements to a row, which has the fields of `Rows`, and advances the clock."""
    values = own_part(tensor)
    count = values.numel()
    # An empty tensor has no maximum, and the compiler can't rule one out if the size depends on the data.
    if not statically_known_true(count > 0):
        # Zeros change no result. Add two, or the norm would ask whether the size is one.
        values = torch.cat([values.reshape(-1), values.new_zeros(2)])
    size, total, squares, peak, turn = row.unbind()
    top = norm = _norm(values).to(row.device)
    if is_full:
        more, low, high = [each.to(row.device) for each in _sum_and_range(values)]
        total, top = total + more, torch.maximum(-low, high)
    now = clock + 1
    turn = torch.where(peak < math.inf, now[0], turn)
    row.copy_(torch.stack([size + count, total, squares.addcmul(norm, norm), torch.maximum(peak, top), turn]))
    clock.copy_(now)


class Folds:
    """The measurements in one direction, forward or backward, with a row for each place that is watched."""

    def __init__(self, count: int, switch: Switch) -> None:
        self.rows = [table((len(ROW),), 0, switch.place) for _ in range(count)]
        """Separate tensors. With views of one table, the compiler checks each pair for overlap."""
        self.clock = table((1,), 0, switch.place)
        """Its shape is (1,), as the compiler takes a 0-d float64 for a Python number and drops changes."""
        for each in (*self.rows, self.clock):  # The compiler makes no CUDA graph if these might move.
            torch_internals.mark_static_address(each, guard=False)
        self._switch = switch
        self._entries: list[Entry] = []
        self._tape: list[torch.Tensor] = []
        self._read: dict[int, tuple[weakref.ref[torch.Tensor], int | None, int, int]] = {}
        """By a tensor's id: the tensor, its version, and where its numbers are on the tape."""

    def add(self, index: int, tensor: torch.Tensor, is_full: bool = False) -> None:
        """Measures a tensor from eager code: on the tape, unless that is full or a graph is capturing."""
        # Selective checkpointing would cache the results of our operations, and hand them to the model.
        if torch_internals.count_dispatch_modes():
            with torch_internals.without_dispatch_modes():
                return self.add(index, tensor, is_full)
        switch = self._switch
        if len(self._entries) >= _LONGEST_TAPE or switch.is_capturing():
            switch.note_folds()
            fold(self.rows[index], self.clock, is_full, tensor)
        elif size := (values := tensor if type(tensor) is torch.Tensor else own_part(tensor)).numel():
            clock_at = self._put(self.clock.clone()) if switch.may_have_folds else NOWHERE
            places = self._read_once(values, size, is_full)
            self._entries.append((index, size, *places, clock_at, next(_moments)))
        return None

    def _read_once(self, tensor: torch.Tensor, size: int, is_full: bool) -> tuple[int, int]:
        """One module's output is mostly the next one's input, and its parent's output."""
        base = torch_internals.base_of(tensor)
        whole = base if base is not None and base.numel() == size and base.dtype is tensor.dtype else tensor
        version, known = torch_internals.version_of(whole), self._read.get(id(whole))
        is_known = known and known[0]() is whole and known[1] == version and self._switch.trusts_versions
        norm_at, rest_at = known[2:] if known and is_known else (self._put(_norm(own_part(tensor))), NOWHERE)
        if is_full and rest_at == NOWHERE:
            rest_at = self._put(*_sum_and_range(own_part(tensor)))
        self._read[id(whole)] = weakref.ref(whole), version, norm_at, rest_at
        return norm_at, rest_at

    def _put(self, *numbers: torch.Tensor) -> int:
        self._tape += numbers
        return len(self._tape) - len(numbers)

    def read(self) -> tuple[list[torch.Tensor], Taped]:
        """Returns any rows and then the tape, whose like numbers are stacked together to save launches."""
        groups = defaultdict(list)
        for at, each in enumerate(self._tape):
            groups[each.device, each.dtype, each.dim()].append(at)
        stacked = [torch.stack([self._tape[at] for at in places]) for places in groups.values()]
        rows = self.rows if self._switch.may_have_folds else []
        taped = Taped(self._entries[:], [at for places in groups.values() for at in places], len(rows))
        return [*rows, *(each.view(-1).to(self.clock) for each in stacked)], taped

    def clear(self) -> None:
        if self._switch.may_have_folds:
            torch_internals.zero_each([*self.rows, self.clock])
        self._entries, self._tape, self._read = [], [], {}
