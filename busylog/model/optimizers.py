"""Finds the optimizers that take the steps, and hooks them."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from busylog.errors import EventError
from busylog.model.torch_internals import OPTIMIZER_HOOKS

Hook = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Any]


def optimizers_in(given: Any) -> list[Optimizer]:
    if not isinstance(given, list | tuple):
        given = [] if given is None else [given]
    found = []
    for each in given:
        while isinstance(inner := getattr(each, "optimizer", None), Optimizer):  # Lightning's, Accelerate's.
            each = inner
        if not (isinstance(each, Optimizer) and hasattr(each, "param_groups")):
            raise EventError(f"watch takes a torch optimizer or a list of them, not {type(each).__name__}")
        found.append(each)
    return found


def hook(optimizer: Optimizer, before: Hook, after: Hook) -> list[Any]:
    """Returns handles to `remove`."""
    if OPTIMIZER_HOOKS in vars(optimizer):
        return [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
    return [_WrappedStep(optimizer, before, after)]


class _WrappedStep:
    """For a subclass that skips `Optimizer.__init__`, and so has no hooks."""

    def __init__(self, optimizer: Optimizer, before: Hook, after: Hook) -> None:
        self._attributes, inner = vars(optimizer), optimizer.step
        self._earlier, self._is_on = self._attributes.get("step"), True

        @wraps(inner)
        def step(*arguments: Any, **options: Any) -> Any:
            if self._is_on:
                arguments, options = before(optimizer, arguments, options) or (arguments, options)
            loss = inner(*arguments[1:], **options)
            if self._is_on:
                after(optimizer, arguments, options)
            return loss

        self._step = self._attributes["step"] = MethodType(step, optimizer)  # A scheduler needs a method.

    def remove(self) -> None:
        self._is_on = False
        if self._attributes.get("step") is self._step:
            del self._attributes["step"]
            self._attributes.update({"step": self._earlier} if self._earlier else {})
