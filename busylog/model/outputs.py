"""Hooks that measure each module's outputs, and their gradients."""

from collections import OrderedDict
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing
from torch.utils._pytree import tree_leaves, tree_map

from busylog.model.folds import Folds, fold
from busylog.model.tensors import Switch, has_plain_numbers, uncompiled


class _OnTheWayBack(torch.autograd.Function):
    """The compiler takes no hook on a tensor. The copy lets the next layer work in place, at no cost."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, row: torch.Tensor, clock: torch.Tensor) -> torch.Tensor:
        ctx.row, ctx.clock = row, clock
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        fold(ctx.row, ctx.clock, gradient, False)
        return gradient, None, None


def _is_measurable(output: object) -> TypeGuard[torch.Tensor]:
    return isinstance(output, torch.Tensor) and has_plain_numbers(output) and output.layout is torch.strided


class Outputs:
    def __init__(self, model: nn.Module, modules: list[nn.Module], switch: Switch) -> None:
        self.model, self.switch, self._modules = model, switch, modules
        self._hooks = [_Hook(self, index) for index in range(len(modules))]
        self.allocate()
        self.note_mode()
        self._handles = [
            each.register_forward_hook(hook) for each, hook in zip(modules, self._hooks, strict=True)
        ]
        for module in modules:  # Copying and pickling look for this on the object before its class.
            vars(module)["__getstate__"] = partial(_state_without_hooks, module)

    def allocate(self) -> None:
        self.forward, self.back = (Folds(len(self._hooks), self.switch.place, each) for each in (True, False))
        for hook, row, row_back in zip(self._hooks, self.forward.rows, self.back.rows, strict=True):
            hook.row, hook.row_back = row, row_back

    def note_mode(self) -> None:
        """At a step. Some scripts train in `eval()` mode, and for the rest that mode means validation."""
        self.trains_in_eval_mode = not self.model.training

    def remove(self) -> None:
        for handle, module in zip(self._handles, self._modules, strict=True):
            handle.remove()
            if _Hook not in map(type, module._forward_hooks.values()):
                vars(module).pop("__getstate__", None)


class _Hook:
    """All blocks of a compiled model share one graph, so nothing in here may tell them apart but the rows."""

    row: torch.Tensor
    row_back: torch.Tensor

    def __init__(self, outputs: Outputs, index: int) -> None:
        self.outputs, self.switch, self.index = outputs, outputs.switch, index

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if is_dynamo_compiling():
            # The switch is read last, so that validation needs no second graph.
            if torch.is_grad_enabled() and self._is_in_training_mode() and self.switch.is_on:
                return tree_map(self._in_graph, output)
        elif self.switch.is_on or (self.switch.may_capture and is_current_stream_capturing()):
            self._eagerly(output, inputs)
        return None

    def _is_in_training_mode(self) -> bool:
        return self.outputs.model.training or self.outputs.trains_in_eval_mode

    def _in_graph(self, output: Any) -> Any:
        if not _is_measurable(output):
            return output
        fold(self.row, self.outputs.forward.clock, output, True)
        if not output.requires_grad:
            return output
        return _OnTheWayBack.apply(output, self.row_back, self.outputs.back.clock)  # type: ignore[no-untyped-call]

    @uncompiled
    def _eagerly(self, output: Any, inputs: tuple[Any, ...]) -> None:
        if not (self._is_in_training_mode() and _is_a_real_pass()):
            return
        for tensor in filter(
            _is_measurable, [output] if type(output) is torch.Tensor else tree_leaves(output)
        ):
            if torch._C._current_graph_task_id() == -1:  # Else it is being recomputed, in the backward pass.
                self.outputs.forward.add(self.index, tensor)
            if (source := _gradients_source(tensor, inputs)).grad_fn is not None:
                source.grad_fn.register_prehook(partial(self._add_gradient, source.output_nr))

    @uncompiled
    def _add_gradient(self, index: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if _is_measurable(gradient := gradients[index]):
            self.outputs.back.add(self.index, gradient)

    def __deepcopy__(self, memo: object) -> Any:
        """For a module that has its own way of copying."""
        return _do_nothing


# It is traced as a part of a model, but gets no graphs of its own where that has a break.
skip_code(_Hook.__call__.__code__)


def _do_nothing(*arguments: object) -> None:
    pass


def _is_a_real_pass() -> bool:
    """Reentrant checkpointing turns both kinds of gradient off, where `no_grad` turns off one."""
    is_checkpointed = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_traced = (
        torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or torch.compiler.is_compiling()
    )
    return (torch.is_grad_enabled() or is_checkpointed) and not is_traced


def _gradients_source(output: torch.Tensor, inputs: tuple[Any, ...]) -> torch.Tensor:
    """Autograd skips a view that is later changed in place. So use its base, if only the shape differs."""
    base = output._base
    if base is None or base.numel() != output.numel():
        return output
    is_an_inputs = any(each is base or getattr(each, "_base", None) is base for each in inputs)
    return output if is_an_inputs else base


def _state_without_hooks(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name != "__getstate__"}
    if hooks := state.get("_forward_hooks"):
        state["_forward_hooks"] = OrderedDict(each for each in hooks.items() if type(each[1]) is not _Hook)
    return state
