"""Hooks that measure what goes into each module and what comes out, forwards and backwards."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx.node import has_side_effect

from busylog._base.warner import Warner
from busylog.model import torch_internals
from busylog.model.backwards import on_gradient, on_leaving, reshaped_from
from busylog.model.first_bad import Layers
from busylog.model.folds import Folds, fold
from busylog.model.tensors import Switch, is_measurable
from busylog.model.torch_internals import HOOKS, base_of, is_exporting, is_in_transform, number_of


def _leaves(output: Any) -> list[Any]:
    return [output] if isinstance(output, torch.Tensor) else list(torch_internals.leaves_of(output))


def _inputs(arguments: tuple[Any, ...], options: dict[str, Any], is_top: bool) -> list[torch.Tensor]:
    """Within a model, only the first and those that are trained. Masks and the like would recur."""
    if is_top:
        return [each for each in _leaves((arguments, options)) if is_measurable(each)]
    given = [each for each in (*arguments, *options.values()) if is_measurable(each)]
    return [each for at, each in enumerate(given) if at == 0 or each.requires_grad]


def _input_in_graph(tensor: torch.Tensor, row: torch.Tensor, clock: torch.Tensor) -> None:
    fold(row, clock, False, tensor)


def _output_in_graph(
    output: torch.Tensor, inputs: list[torch.Tensor], is_full: bool, *rows_and_clocks: torch.Tensor
) -> None:
    row, clock, row_back, clock_back = rows_and_clocks
    fold(row, clock, is_full, output)
    base = reshaped_from(output)
    is_its_own = base is not None and not any(each is base or base_of(each) is base for each in inputs)
    on_gradient(base if is_its_own else output, partial(fold, row_back, clock_back, False))
    # Another graph's backward pass may change these, so skip the version check, as Inductor does.
    torch_internals.skip_version_check(row_back)
    torch_internals.skip_version_check(clock_back)


# Dynamo would refuse the gradient hook, but AOTAutograd runs the hook and records what it does.
for _function in (_input_in_graph, _output_in_graph):
    torch.compiler.allow_in_graph(has_side_effect(_function))  # type: ignore[no-untyped-call]


class Outputs:
    def __init__(
        self, model: nn.Module, modules: list[nn.Module], layers: Layers, switch: Switch, warn: Warner
    ) -> None:
        self.model, self.layers, self.switch, self.warn = model, layers, switch, warn
        self._modules = modules
        self._hooks = [_Hooks(self, index) for index in range(len(modules))]
        self._handles: list[Any] = []
        self.is_in_a_pass = False
        self.allocate()
        self.note_mode()

    def allocate(self) -> None:
        count = len(self._hooks)
        self.forward, self.back = Folds(2 * count, self.switch), Folds(2 * count, self.switch)
        for index, each in enumerate(self._hooks):
            each.row, each.row_in = self.forward.rows[index], self.forward.rows[count + index]
            each.row_back = self.back.rows[index]

    def note_mode(self) -> None:
        """Notes the mode that the model trains in. Unless that is `eval()`, such passes are validation."""
        self.trains_in_eval_mode, self.is_in_a_pass = not self.model.training, False

    @property
    def is_hooked(self) -> bool:
        return bool(self._handles) or not self._modules

    def hook(self) -> None:
        if self._handles:
            return
        spared = self._on_a_fast_path()
        for module, hooks in zip(self._modules, self._hooks, strict=True):
            if module in spared:
                hooks.warn("statistics", "a hook would take that frozen encoder off torch's fast path")
                continue
            self._handles.append(module.register_forward_pre_hook(hooks.before, with_kwargs=True))
            self._handles.append(module.register_forward_hook(hooks.after))
            # Copying and pickling find this on the object before its class.
            vars(module)["__getstate__"] = partial(_state_without_hooks, module)

    def _on_a_fast_path(self) -> set[nn.Module]:
        """That path rounds differently, and a layer leaves it if it finds any hook inside itself."""
        layers = (each for each in self.model.modules() if isinstance(each, nn.TransformerEncoderLayer))
        idle = [each for each in layers if not each.training]
        frozen = (each for each in idle if not any(weight.requires_grad for weight in each.parameters()))
        return {module for layer in frozen for module in layer.modules()}

    def unhook(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        for module in self._modules if handles else ():
            if not _ours_in(vars(module)):  # Another watcher's.
                vars(module).pop("__getstate__", None)


class _Hooks:
    """A module's hooks. Compiled blocks share a graph, so there hooks may differ only in their rows."""

    row: torch.Tensor
    row_in: torch.Tensor
    row_back: torch.Tensor

    def __init__(self, outputs: Outputs, index: int) -> None:
        self.outputs, self.switch, self.is_logged = outputs, outputs.switch, outputs.layers.is_logged[index]
        parents = outputs.layers.parents
        self.is_top = parents is not None and parents[index] is None and index in parents
        """Whether it has watched modules inside it, and none around it."""
        self._index, self._index_in = index, len(outputs.layers.names) + index
        self._take_output_gradient = partial(_run_eagerly, self._add_gradient, self._index)
        self._take_input_gradient = partial(_run_eagerly, self._add_gradient, self._index_in)
        self._began: int | None = None
        """The number of the first autograd node of the present call, if that is measured."""

    def before(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            if self.switch.is_on or self.switch.is_capturing():
                _run_eagerly(self._before, arguments, options)
        elif self._is_traced():
            for tensor in _inputs(arguments, options, self.is_top):
                _input_in_graph(tensor, self.row_in, self.outputs.forward.clock)

    def after(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not is_dynamo_compiling():
            if self.switch.is_on or self.switch.is_capturing():
                _run_eagerly(self._after, output)
        elif self._is_traced():
            kept = self.row, self.outputs.forward.clock, self.row_back, self.outputs.back.clock
            tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
            for each in _leaves(output):
                if is_measurable(each):
                    _output_in_graph(each, tensors, self.is_logged and self.switch.is_full, *kept)

    def _is_traced(self) -> bool:
        # The switch is read last, so that validation needs no second graph.
        return torch.is_grad_enabled() and self._counts() and not is_exporting() and self.switch.is_on

    def _counts(self) -> bool:
        is_training = self.outputs.model.training or self.outputs.trains_in_eval_mode
        return is_training and not is_in_transform()

    def _before(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        outputs = self.outputs
        # A frozen part may run under `no_grad` within a training pass.
        is_inside = outputs.is_in_a_pass and not (self.is_top or torch.is_inference_mode_enabled())
        is_measured = self._counts() and (is_inside or _is_a_real_pass())
        self._began = torch_internals.next_node_number() if is_measured else None
        if self.is_top:
            outputs.is_in_a_pass = is_measured
        if self._began is not None and torch_internals.backward_pass_id() == -1:
            for tensor in _inputs(arguments, options, self.is_top):
                if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
                    self.switch.trusts_versions = False
                self.outputs.forward.add(self._index_in, tensor)

    def _after(self, output: Any) -> None:
        if self.is_top:
            self.outputs.is_in_a_pass = False
        if (began := self._began) is None:
            return
        leaves = _leaves(output)
        tensors = [each for each in leaves if is_measurable(each)]
        is_full = self.is_logged and (self.switch.is_full or self.switch.is_capturing())
        if is_full and len(tensors) < len(leaves):
            self._warn_of_any_that_hides_numbers(leaves, has_others=bool(tensors))
        sources = [self._source_of(each, began, is_full) for each in tensors]
        on_leaving([each.grad_fn for each in sources], began, self._take_input_gradient, self.switch)
        for tensor, source in zip(tensors, sources, strict=True):
            if torch_internals.backward_pass_id() == -1:  # Else checkpointing is computing it again.
                self.outputs.forward.add(self._index, tensor, is_full)
            on_gradient(source, self._take_output_gradient)

    def _source_of(self, output: torch.Tensor, began: int, is_full: bool) -> torch.Tensor:
        if (base := reshaped_from(output)) is None:
            return output
        if number_of(base.grad_fn) >= began:
            return base  # type: ignore[no-any-return]
        if is_full and output.grad_fn is not None and number_of(output.grad_fn) >= began:
            came: list[bool] = []
            output.grad_fn.register_prehook(lambda gradients: came.append(True))
            base.grad_fn.register_prehook(lambda gradients: None if came else self._warn_of_a_lost_view())
        return output

    def _warn_of_a_lost_view(self) -> None:
        self.warn("output_grad_rms", "it is a view of its input, which was then changed in place or not used")

    def _warn_of_any_that_hides_numbers(self, leaves: list[Any], has_others: bool) -> None:
        for each in leaves:
            if not isinstance(each, torch.Tensor):
                if not (has_others or isinstance(each, int | float | str | None)):
                    self.warn("statistics", f"it is a {type(each).__name__}, and no tuple or dict")
            elif (each.is_floating_point() or each.is_complex()) and not is_measurable(each):
                self.warn("statistics", "it is float8, complex, sparse, nested or a partial sum")

    def warn(self, what: str, reason: str) -> None:
        name = self.outputs.layers.names[self._index]
        self.outputs.warn(f"the output of {name}, and any like it, has no {what}: {reason}", reason)

    def _add_gradient(self, index: int, gradient: torch.Tensor) -> None:
        self.outputs.back.add(index, gradient)

    def __deepcopy__(self, memo: object) -> Any:
        """Stills the hooks in the copy of a module whose own way of copying skips `__getstate__`."""
        (still := copy.copy(self)).switch = Switch(torch.device("cpu"))
        still.switch.is_on = False
        return still


def _run_eagerly(function: Callable[..., None], *arguments: Any) -> None:
    """As `torch.compiler.disable`, whose wrapper costs as much as a small tensor's norm."""
    before = torch_internals.swap_compiler(None)
    try:
        function(*arguments)
    finally:
        torch_internals.swap_compiler(before)


# Hooks are traced as part of a model, but are not compiled by themselves after a graph break.
for _each in (_Hooks.before, _Hooks.after, _run_eagerly, Switch.is_capturing):
    torch_internals.never_compile_alone(_each.__code__)


def _is_a_real_pass() -> bool:
    """Whether this is an untraced training pass. Reentrant checkpointing counts, but `no_grad` doesn't."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # type: ignore[attr-defined, no-untyped-call]
        return False
    # Checkpointing turns off forward-mode gradients too, which `no_grad` leaves on.
    return torch.is_grad_enabled() or not (
        torch_internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _ours_in(state: dict[str, Any]) -> set[int]:
    hooks = (each for name in HOOKS for each in state.get(name, {}).items())
    return {key for key, hook in hooks if type(getattr(hook, "__self__", None)) is _Hooks}


def _state_without_hooks(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    if not isinstance(state, dict):
        return state
    state, ours = {name: value for name, value in state.items() if name != "__getstate__"}, _ours_in(state)
    for name in state.keys() & HOOKS:
        state[name] = OrderedDict(each for each in state[name].items() if each[0] not in ours)
    return state
