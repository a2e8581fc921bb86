"""Hooks that measure each module's outputs, and their gradients."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import has_side_effect

from busylog.model import torch_internals
from busylog.model.folds import Folds, fold
from busylog.model.tensors import Switch, has_plain_numbers, uncompiled
from busylog.model.torch_internals import FORWARD_HOOKS, base_of, is_exporting, is_in_transform


def _is_measurable(output: object) -> TypeGuard[torch.Tensor]:
    return isinstance(output, torch.Tensor) and has_plain_numbers(output) and output.layout is torch.strided


def _tensors_in(output: Any) -> list[torch.Tensor]:
    leaves = [output] if isinstance(output, torch.Tensor) else torch_internals.leaves_of(output)
    return [each for each in leaves if _is_measurable(each)]


def _on_the_way_back(
    output: torch.Tensor, inputs: Sequence[Any], take: Callable[[torch.Tensor], None]
) -> None:
    """Passes the output's gradient to `take`.

    Autograd skips a view that is later changed in place, so for a mere reshape this hooks the base.
    """
    base = base_of(output)
    is_reshaped = base is not None and statically_known_true(base.numel() == output.numel())
    is_an_inputs = any(each is base or base_of(each) is base for each in inputs)
    source: Any = base if is_reshaped and not is_an_inputs else output
    index = source.output_nr

    def hook(gradients: tuple[torch.Tensor | None, ...]) -> None:
        if _is_measurable(gradient := gradients[index]):
            take(gradient)

    if source.grad_fn is not None:
        source.grad_fn.register_prehook(hook)


def _in_graph(output: torch.Tensor, inputs: list[torch.Tensor], *rows_and_clocks: torch.Tensor) -> None:
    row, clock, row_back, clock_back = rows_and_clocks
    fold(row, clock, True, output)
    _on_the_way_back(output, inputs, partial(fold, row_back, clock_back, False))
    # Another graph's backward pass may change these, so skip the version check, as Inductor does.
    torch_internals.skip_version_check(row_back)
    torch_internals.skip_version_check(clock_back)


# Dynamo would refuse the gradient hook, but AOTAutograd runs the hook and records what it does.
torch.compiler.allow_in_graph(has_side_effect(_in_graph))  # type: ignore[no-untyped-call]


class Outputs:
    def __init__(self, model: nn.Module, modules: list[nn.Module], switch: Switch) -> None:
        self.model, self.switch, self._modules = model, switch, modules
        self._hooks = [_Hook(self, index) for index in range(len(modules))]
        self.allocate()
        self.note_mode()
        self._handles = [
            each.register_forward_hook(hook) for each, hook in zip(modules, self._hooks, strict=True)
        ]
        for module in modules:  # Copying and pickling find this on the object before its class.
            vars(module)["__getstate__"] = partial(_state_without_hooks, module)

    def allocate(self) -> None:
        self.forward = Folds(len(self._hooks), self.switch, with_peak=True)
        self.back = Folds(len(self._hooks), self.switch, with_peak=False)
        for hook, row, row_back in zip(self._hooks, self.forward.rows, self.back.rows, strict=True):
            hook.row, hook.row_back = row, row_back

    def note_mode(self) -> None:
        """Notes the mode that the model trains in. Unless that is `eval()`, such passes are validation."""
        self.trains_in_eval_mode = not self.model.training

    def remove(self) -> None:
        for handle, module in zip(self._handles, self._modules, strict=True):
            handle.remove()
            if _Hook not in map(type, getattr(module, FORWARD_HOOKS, {}).values()):
                vars(module).pop("__getstate__", None)


class _Hook:
    """A module's forward hook. Compiled blocks share a graph, so hooks may differ only in their rows."""

    row: torch.Tensor
    row_back: torch.Tensor

    def __init__(self, outputs: Outputs, index: int) -> None:
        self.outputs, self.switch, self.index = outputs, outputs.switch, index

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if is_dynamo_compiling():
            # The switch is read last, so that validation needs no second graph.
            if torch.is_grad_enabled() and self._counts() and not is_exporting() and self.switch.is_on:
                kept = self.row, self.outputs.forward.clock, self.row_back, self.outputs.back.clock
                for tensor in _tensors_in(output):
                    _in_graph(tensor, [each for each in inputs if isinstance(each, torch.Tensor)], *kept)
        elif self.switch.is_on or (self.switch.may_capture and is_current_stream_capturing()):
            self._eagerly(output, inputs)

    def _counts(self) -> bool:
        is_training = self.outputs.model.training or self.outputs.trains_in_eval_mode
        return is_training and not is_in_transform()

    @uncompiled
    def _eagerly(self, output: Any, inputs: tuple[Any, ...]) -> None:
        if not (self._counts() and _is_a_real_pass()):
            return
        for tensor in _tensors_in(output):
            if torch_internals.backward_pass_id() == -1:  # Else checkpointing is computing it again.
                self.outputs.forward.add(self.index, tensor)
            _on_the_way_back(tensor, inputs, self._add_gradient)

    @uncompiled
    def _add_gradient(self, gradient: torch.Tensor) -> None:
        self.outputs.back.add(self.index, gradient)

    def __deepcopy__(self, memo: object) -> Any:
        """Drops the hook from the copy of a module whose own way of copying skips `__getstate__`."""
        return _do_nothing


# The hook is traced as part of a model, but is not compiled by itself after a graph break.
torch_internals.never_compile_alone(_Hook.__call__.__code__)


def _do_nothing(*arguments: object) -> None:
    pass


def _is_a_real_pass() -> bool:
    """Whether this is an untraced training pass. Reentrant checkpointing counts, but `no_grad` doesn't."""
    # Checkpointing turns off forward-mode gradients too, which `no_grad` leaves on.
    is_checkpointed = not (torch_internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined, no-untyped-call]
    return (torch.is_grad_enabled() or is_checkpointed) and not is_traced


def _state_without_hooks(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name != "__getstate__"}
    if hooks := state.get(FORWARD_HOOKS):
        state[FORWARD_HOOKS] = OrderedDict(each for each in hooks.items() if type(each[1]) is not _Hook)
    return state
