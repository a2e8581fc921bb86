"""W&B's histograms of parameters and gradients. Hooks on tensors leave compiling and copying alone."""

from collections.abc import Callable
from typing import Any

Emit = Callable[[str, Any], None]


def hook_parameters(model: Any, prefix: str, log: str, period: int, emit: Emit) -> list[Any]:
    """Returns the hooks' handles. `emit` gets a histogram's name and its tensor."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return [
        each.register_hook(_hook(prefix + name, each, log, period, emit)) for name, each in trained.items()
    ]


def _hook(name: str, parameter: Any, log: str, period: int, emit: Emit) -> Callable[[Any], None]:
    passes = 0

    def hook(gradient: Any) -> None:
        nonlocal passes
        if (passes := passes + 1) % period == 0:
            for kind, values in (("parameters", parameter), ("gradients", gradient)):
                if log in (kind, "all") and values is not None:
                    # Of a sharded one, the SDK too sees only this rank's part.
                    emit(f"{kind}/{name}", values.to_local() if hasattr(values, "placements") else values)

    return hook
