"""W&B's histograms of parameters and gradients. Hooks on tensors leave compiling and copying alone."""

from collections.abc import Callable
from typing import Any

Emit = Callable[[str, Any], None]


class Histograms:
    """`emit` gets a histogram's name and its tensor."""

    def __init__(self, model: Any, prefix: str, log: str | None, period: int, emit: Emit) -> None:
        self._prefix, self._log, self._period, self._emit = prefix, log, period, emit
        self._handles: list[Any] = []
        self._hooked: set[int] = set()
        for path, module in model.named_modules() if log else ():
            if any(map(_is_lazy, module.parameters(recurse=False))):
                self._hook_once_made(path, module)
            else:
                self._hook(path, module)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook_once_made(self, path: str, module: Any) -> None:
        def hook(*arguments: Any) -> None:
            handle.remove()
            self._hook(path, module)

        self._handles.append(handle := module.register_forward_pre_hook(hook))

    def _hook(self, path: str, module: Any) -> None:
        for name, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) not in self._hooked and parameter.is_floating_point() | parameter.is_complex():
                self._hooked.add(id(parameter))
                is_trained = parameter.requires_grad
                parameter.requires_grad_()  # A frozen one takes no hook, but keeps it for when it thaws.
                self._handles.append(parameter.register_hook(self._on_gradient(name, parameter)))
                parameter.requires_grad_(is_trained)

    def _on_gradient(self, name: str, parameter: Any) -> Callable[[Any], None]:
        passes = 0

        def hook(gradient: Any) -> None:
            nonlocal passes
            if (passes := passes + 1) % self._period == 0:
                for kind, values in (("parameters", parameter), ("gradients", gradient)):
                    if self._log in (kind, "all") and values is not None:
                        # Of a sharded one, the SDK too sees only this rank's part.
                        local = values.to_local() if hasattr(values, "placements") else values
                        self._emit(f"{kind}/{self._prefix}{name}", local)

        return hook


def _is_lazy(parameter: Any) -> bool:
    return hasattr(parameter, "materialize")
