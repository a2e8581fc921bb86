"""Names modules and parameters as the user's own model does, whatever has wrapped its parts."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from busylog._base.text import matches, utf8
from busylog.errors import BusylogError, EventError

_ROOT = "model"
"""The name of the whole model's output, as its path is empty."""
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    children = module._modules
    if "_fsdp_wrapped_module" in children:
        raise BusylogError("can't watch FullyShardedDataParallel, which flattens parameters: use fully_shard")
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise BusylogError("can't watch DataParallel, which copies the model: use DistributedDataParallel")
    for name in ("module",) if isinstance(module, _PARALLEL) else _WRAPPED:
        if (inner := children.get(name)) is not None:
            return unwrapped(inner)
    return module


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module := unwrapped(module)) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in module.named_children():
            yield from _walk(child, _joined(path, name), seen)


def _joined(path: str, name: str) -> str:
    return utf8(f"{path}.{name}" if path else name)


def parameters_of(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Returns each parameter's module and attribute, by path. A tied parameter has only its first path."""
    found: dict[int, tuple[str, tuple[nn.Module, str]]] = {}
    for path, module in _walk(model, "", set()):
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (_joined(path, name), (module, name)))
    return dict(found.values())


def _is_leaf(module: nn.Module) -> bool:
    """Attention counts as it never calls its child, and so does a module with only parametrizations."""
    return isinstance(module, nn.MultiheadAttention) or not module._modules.keys() - {"parametrizations"}


def modules_of(model: nn.Module, patterns: str | Iterable[str] | None) -> dict[str, nn.Module]:
    """Returns the modules that match, or the leaves by default. TorchScript modules can't be hooked."""
    root = f"({_ROOT})" if _ROOT in unwrapped(model)._modules else _ROOT
    walked = _walk(model, "", set())
    paths = {path or root: each for path, each in walked if not isinstance(each, torch.jit.ScriptModule)}
    if patterns is None:
        return {
            path: module
            for path, module in paths.items()
            if _is_leaf(module) and "parametrizations" not in path.split(".")
        }
    wanted = (
        list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    )
    matching: set[str] = set()
    for pattern in wanted:
        if not isinstance(pattern, str):
            raise EventError(f"modules must be patterns for paths, such as 'blocks.*', not {pattern!r:.60}")
        if not (found := [path for path in paths if matches(path, [pattern])]):
            raise EventError(f"no module matches {pattern!r}. The paths begin {', '.join([*paths][:8])}")
        matching.update(found)
    return {path: module for path, module in paths.items() if path in matching}
