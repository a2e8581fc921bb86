"""Names modules and parameters as the user's own model does, whatever has wrapped its parts."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from busylog._base.text import matches, utf8
from busylog.errors import BusylogError, EventError
from busylog.model.first_bad import Layers
from busylog.model.torch_internals import FSDP_CHILD, WRAPPED_CHILDREN

_ROOT = "model"
"""The name of the whole model's output, as its path is empty."""
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    if FSDP_CHILD in children:
        raise BusylogError("can't watch FullyShardedDataParallel, which flattens parameters: use fully_shard")
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise BusylogError("can't watch DataParallel, which copies the model: use DistributedDataParallel")
    if isinstance(module, _PARALLEL):
        return unwrapped(module.module)
    for name in WRAPPED_CHILDREN:
        if name in children:
            return unwrapped(children[name])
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
    """Parametrizations don't count as children. Nor does attention's child, which it never calls."""
    children = dict(module.named_children())
    return isinstance(module, nn.MultiheadAttention) or children.keys() <= {"parametrizations"}


def _computes(module: nn.Module) -> bool:
    return type(module).forward not in (nn.Module.forward, nn.Sequential.forward) or "forward" in vars(module)


def layers_of(
    model: nn.Module, patterns: str | Iterable[str] | None, warn: Callable[[str], None]
) -> tuple[list[nn.Module], Layers]:
    """Returns the modules that match. By default, all are watched, and those without layers inside logged."""
    root = f"({_ROOT})" if _ROOT in dict(unwrapped(model).named_children()) else _ROOT
    paths = dict(_walk(model, "", set()))
    scripted = [path for path, each in paths.items() if isinstance(each, torch.jit.ScriptModule)]
    if scripted and patterns is None:
        warn(f"the output of {scripted[0] or root}, and any like it, has no statistics: it is TorchScript")
    paths = {path: each for path, each in paths.items() if path not in scripted}
    if patterns is not None:
        chosen = _matching({path or root: each for path, each in paths.items()}, patterns)
        return [*chosen.values()], Layers(tuple(chosen), (True,) * len(chosen), None)
    paths = {
        path: each
        for path, each in paths.items()
        if (_is_leaf(each) or _computes(each)) and "parametrizations" not in path.split(".")
    }
    is_logged = (
        _is_leaf(each) or bool(path and [*each.parameters(recurse=False)]) for path, each in paths.items()
    )
    indices = {path: index for index, path in enumerate(paths)}
    parents = tuple(_parent_of(path, indices) for path in paths)
    return [*paths.values()], Layers(tuple(path or root for path in paths), tuple(is_logged), parents)


def _parent_of(path: str, indices: dict[str, int]) -> int | None:
    while path:
        if (path := path.rpartition(".")[0]) in indices:
            return indices[path]
    return None


def _matching(paths: dict[str, nn.Module], patterns: str | Iterable[str]) -> dict[str, nn.Module]:
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    matching: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise EventError(f"modules must be patterns for paths, such as 'blocks.*', not {pattern!r:.60}")
        if not (found := [path for path in paths if matches(path, [pattern])]):
            raise EventError(f"no module matches {pattern!r}. The paths begin {', '.join([*paths][:8])}")
        matching.update(found)
    return {path: module for path, module in paths.items() if path in matching}
