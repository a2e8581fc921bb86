"""Takes the norms of weights, gradients and updates around the optimizer's step, in a few launches."""

import itertools
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from busylog._base.failures import Failure
from busylog.model import torch_internals
from busylog.model.first_bad import ABSENT
from busylog.model.optimizers import hook
from busylog.model.readings import NORMS, STEP, Stepped
from busylog.model.tensors import (
    PLAIN,
    Switch,
    has_plain_numbers,
    is_distributed,
    is_measurable,
    own_part,
    table,
    uncompiled,
    wide,
)

_SAMPLE_SIZE = 4096
Tensors = dict[int, torch.Tensor]
"""Tensors by their parameter's index."""


class Parameters:
    def __init__(
        self,
        homes: list[tuple[nn.Module, str]],
        optimizers: list[Optimizer],
        switch: Switch,
        on_step: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._homes, self._optimizers, self._switch = homes, optimizers, switch
        self._on_step, self._warn = on_step, warn
        self.all: list[torch.Tensor] = [getattr(module, name) for module, name in homes]
        self._stepped: set[Optimizer] = set()
        self._seen: set[int] = set()
        """The parameters of the optimizers that have stepped."""
        self._updated: Tensors = {}
        self._samples: list[tuple[list[int], torch.Tensor]] = []
        self._was_captured = False
        self._has_scaler: bool | None = None
        """None until the optimizer's first step, which a scaler often skips a few times."""
        self._handles: list[Any] = []
        self.allocate()

    def hook(self) -> None:
        for each in self._optimizers:
            self._handles += hook(each, self._before, self._after)

    def allocate(self) -> None:
        """Makes the tables. They are then only changed in place, as a CUDA graph's replays write to them."""
        place = self._switch.place
        self.norms = table((len(NORMS), len(self.all)), ABSENT, place)
        self.step = table((len(STEP),), 0, place)
        self._absent = table((), ABSENT, place).float()

    def clear(self) -> None:
        self.norms.fill_(ABSENT)
        self.step.zero_()
        if not self._was_captured:
            self._stepped.clear()
            self._seen.clear()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def look_again(self) -> None:
        """Sharding or loading may replace a parameter. FSDP2's gathered stand-in is not a replacement."""
        for index, (module, name) in enumerate(self._homes):
            found = torch_internals.parameter_of(module, name)
            if found is self.all[index]:
                continue
            if found is not None and (is_distributed(found) or not is_distributed(self.all[index])):
                self.all[index] = found

    def finish_step(self) -> Stepped:
        """Measures the parameters that no optimizer stepped."""
        self.look_again()
        idle = [each for each in self._optimizers if each not in self._stepped]
        may_be_scaled = bool(idle) and self._has_scaler is not False
        rest = {
            index: each for index, each in enumerate(self.all) if not (index in self._seen or is_lazy(each))
        }
        # An idle optimizer's gradients are stale or still scaled, unless the loop has skipped the whole step.
        left_out = self._of(idle) if idle and (self._stepped or may_be_scaled) else {}
        unstepped = {index: each for index, each in rest.items() if index not in left_out}
        if rest:
            self._guarded(lambda: self._note("weight", self._local(rest)))
            self._guarded(lambda: self._note("gradient", self._gradients(unstepped)))
        return Stepped(bool(self._optimizers), bool(self._stepped), may_be_scaled)

    def _of(self, optimizers: Iterable[Optimizer]) -> Tensors:
        """Returns the optimizers' parameters, except lazy ones that have no values yet."""
        own = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}
        return {index: each for index, each in enumerate(self.all) if id(each) in own and not is_lazy(each)}

    @uncompiled
    def _guarded(self, measure: Callable[..., None], *arguments: Any) -> None:
        try:
            with torch.no_grad():
                measure(*arguments)
        except (RuntimeError, TypeError) as error:  # A quantised weight, for example, lacks some operations.
            self._warn(f"some parameters can't be measured, and are left out ({Failure.of(error).message})")

    # The optimizer's hooks.

    @uncompiled
    def _before(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self._on_step()
        if self._has_scaler is None:
            self._has_scaler = _calling_scaler() is not None
        if self._switch.is_capturing():
            self._was_captured = True
        elif not self._switch.is_on:
            return None
        closure = options.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return self._guarded(self._measure_before, optimizer)
        calls = itertools.count()

        def measured() -> Any:  # The gradients are there only once the optimizer has called this.
            loss = closure()
            if not next(calls):
                self._guarded(self._measure_before, optimizer)
            return loss

        if "closure" in options:
            return arguments, options | {"closure": measured}
        return (arguments[0], measured, *arguments[2:]), options

    @uncompiled
    def _after(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._updated:
            self._guarded(self._measure_after)

    def _measure_before(self, optimizer: Optimizer) -> None:
        self.look_again()
        self._stepped.add(optimizer)
        self._seen.update(weights := self._of([optimizer]))
        self._note("weight", parts := self._local(weights))
        # A fused optimizer unscales the gradients itself, and is called even if they have overflowed.
        self._note("gradient", gradients := self._gradients(weights), getattr(optimizer, "grad_scale", None))
        scale, overflow = self.step.unbind()
        if (found := getattr(optimizer, "found_inf", None)) is not None:
            overflow.add_(found.to(overflow.device).sum())
        if (self._has_scaler or self._switch.is_full) and (scaler := _calling_scaler()) is not None:
            scale.copy_(scaler.scale(-self._absent).reshape(()))
            self._has_scaler = True
        updated = {
            index: parts[index] for index in gradients if index in parts and not weights[index].is_sparse
        }
        self._updated = updated
        if self._switch.is_full or self._switch.is_capturing():
            self._samples = [(indices, _sample(parts)) for indices, parts in _alike(updated)]

    def _measure_after(self) -> None:
        parts, samples, self._updated, self._samples = self._updated, self._samples, {}, []
        self._note("weight_after", parts)
        changes: Tensors = {}
        for indices, before in samples:
            change = _sample([parts[index] for index in indices]) - before
            sizes = [sample_size(parts[index].numel()) for index in indices]
            changes.update(zip(indices, change.split(sizes), strict=True))  # type: ignore[no-untyped-call]
        self._note("change", changes)

    def _note(self, kind: str, tensors: Tensors, divisor: torch.Tensor | None = None) -> None:
        if not (groups := _alike(tensors)):
            return
        norms, place = [self._absent] * len(self.all), self._absent.device
        for indices, parts in groups:
            found = torch_internals.norm_of_each(parts, 2, wide(parts[0].dtype))
            found = found if parts[0].device == place else [each.to(place) for each in found]
            for index, norm in zip(indices, found, strict=True):
                norms[index] = norm
        new, row = torch.stack(norms), self.norms[NORMS.index(kind)]
        found = new if divisor is None else new / divisor.to(place)
        row.copy_(found if len(tensors) == len(norms) else torch.where(new == ABSENT, row, found))

    def _gradients(self, weights: Tensors) -> Tensors:
        return self._local(
            {index: grad for index, each in weights.items() if (grad := each.grad) is not None}
        )

    def _local(self, tensors: Tensors) -> Tensors:
        parts = {}
        for index, tensor in tensors.items():
            if type(tensor) in PLAIN and is_measurable(tensor):  # The usual case, and much quicker.
                parts[index] = tensor
                continue
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            if has_plain_numbers(tensor):
                part = own_part(tensor) if is_distributed(tensor) else tensor
                parts[index] = part.coalesce().values() if part.is_sparse else part
            else:
                self._warn("weights or gradients that are quantised, or partial sums, have no norms")
        return parts


def _alike(tensors: Tensors) -> list[tuple[list[int], list[torch.Tensor]]]:
    """Groups tensors by device and dtype, so that one launch can take each group."""
    groups = defaultdict(list)
    for index, tensor in tensors.items():
        groups[tensor.device, tensor.dtype].append(index)
    return [(indices, [tensors[index] for index in indices]) for indices in groups.values()]


@cache
def _stride(size: int) -> int:
    """Returns a stride that is coprime to `size`, so that the sample covers all rows and columns."""
    return next(each for each in itertools.count(size // _SAMPLE_SIZE or 1) if math.gcd(each, size) == 1)


def sample_size(size: int) -> int:
    return -(-size // _stride(size))


def _sample(parts: list[torch.Tensor]) -> torch.Tensor:
    in_order = (each if each.is_contiguous() else each.permute(each.dim_order()) for each in parts)
    samples = [each.reshape(-1)[:: _stride(each.numel())] for each in in_order]
    return torch.cat(samples).to(wide(parts[0].dtype))


def factors(parameter: Any) -> tuple[int, float]:
    """Returns the parameter's number of shards, and how many local elements each sampled one stands for."""
    if is_lazy(parameter):
        return 1, 1
    shards, size = 1, parameter.numel() * (1 + parameter.is_complex())
    if is_distributed(parameter):
        cuts = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
        shards, size = math.prod(n for how, n in cuts if not how.is_replicate()), own_part(parameter).numel()
    return shards, size / (sample_size(size) or 1)


def _calling_scaler() -> Any:
    """Finds the calling `GradScaler` on the stack, as its scale is needed and the optimizer isn't told."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 16):
        found = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(found, torch.GradScaler):
            return found if found.is_enabled() else None
    return None
