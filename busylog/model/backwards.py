"""Hooks on autograd's own nodes. They add none, so the gradients stay the same, bit for bit."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import statically_known_true

from busylog.model.tensors import Switch, is_measurable
from busylog.model.torch_internals import NUMBER_OF_A_LEAF, base_of, number_of

Take = Callable[[torch.Tensor], None]
Gradients = tuple[torch.Tensor | None, ...]


def reshaped_from(output: torch.Tensor) -> Any:
    """The tensor whose gradient is the output's in another shape, or None.

    Autograd skips a view that is later changed in place, so it is safer to hook the base.
    """
    base = base_of(output)
    if base is None or base.grad_fn is None or isinstance(output.grad_fn, BackwardCFunction):
        return None
    return base if statically_known_true(base.numel() == output.numel()) else None


def on_gradient(tensor: torch.Tensor, take: Take) -> None:
    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(partial(_pass_on, [tensor.output_nr], take))


def _pass_on(indices: list[int], take: Take, gradients: Gradients, *others: object) -> None:
    for index in indices:
        if is_measurable(gradient := gradients[index]):
            take(gradient)


def on_leaving(nodes: Iterable[Any], began: int, take: Take, switch: Switch) -> None:
    """Passes on each gradient that leaves a module's call, before it is added to any other.

    The call made the nodes from the number `began` on, and ends in `nodes`. Those are marked with where its
    gradients go, so that the module that called it can skip its inside.
    """
    ends = [each for each in nodes if each is not None and number_of(each) >= began]
    if not ends:
        return
    waiting, seen = ends.copy(), set()
    outside: list[Any] = []
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if (beyond := node.metadata.get(switch)) is not None:
            for each in beyond:
                (outside if number_of(each) < began else waiting).append(each)
            continue
        if isinstance(node, BackwardCFunction):
            switch.trusts_versions = False
        leaving = []
        for index, (following, _) in enumerate(node.next_functions):
            if following is None:
                continue
            if (number := number_of(following)) < began:
                leaving.append(index)
                outside.append(following)
            elif number != NUMBER_OF_A_LEAF:
                waiting.append(following)
            elif not isinstance(getattr(following, "variable", None), nn.Parameter):
                leaving.append(index)
        if leaving:
            node.register_hook(partial(_pass_on, leaving, take))
    for node in ends:
        node.metadata[switch] = outside
