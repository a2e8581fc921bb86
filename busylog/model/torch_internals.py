"""All that the model's hooks use of torch's private interface. Any release of torch may change it."""

import pkgutil
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch

from busylog.errors import BusylogError

WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
"""The names under which `torch.compile`, `checkpoint_wrapper` and Lightning's Fabric hold a module."""
FSDP_CHILD = "_fsdp_wrapped_module"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
"""The attributes in which a module keeps them by id, and so their keys in its pickled state."""
OPTIMIZER_HOOKS = "_optimizer_step_pre_hooks"
NUMBER_OF_A_LEAF = 2**64 - 1
"""The number of an autograd node that only adds a gradient to a tensor's `grad`."""

_missing: list[str] = []


def _found(name: str, is_needed: bool = True) -> Any:
    """Returns torch's function, or else one that does nothing. `check` reports a needed one as missing."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        if is_needed:
            _missing.append(name)
        return lambda *arguments, **options: ()


count_dispatch_modes = _found("torch._C._len_torch_dispatch_stack")
without_dispatch_modes = _found("torch.utils._python_dispatch._disable_current_modes")
is_in_transform = _found("torch._C._are_functorch_transforms_active")
is_forward_grad_enabled = _found("torch._C._is_fwd_grad_enabled")
backward_pass_id = _found("torch._C._current_graph_task_id")
"""It gives -1 outside a backward pass."""
leaves_of = _found("torch.utils._pytree.tree_leaves")
norm_of_each = _found("torch._foreach_norm")
zero_each = _found("torch._foreach_zero_")
forget_compiled_code = _found("torch._dynamo.reset_code_caches")
next_node_number = _found("torch._C._autograd._get_sequence_nr")
"""Autograd numbers its nodes in the order in which a thread makes them."""
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
_counters = _found("torch._dynamo.utils.counters")
swap_compiler = _found("torch._C._dynamo.eval_frame.set_eval_frame")
"""It sets what this thread's calls are handed to, None for nothing, and gives what that was."""
# Without the next two, compiled models are only slower. Older torch lacks the third, and needs none.
mark_static_address = _found("torch._dynamo.mark_static_address", is_needed=False)
never_compile_alone = _found("torch._dynamo.eval_frame.skip_code", is_needed=False)
_proxies_of = _found("torch.fx.experimental.proxy_tensor._get_proxies", is_needed=False)


def check() -> None:
    if _missing:
        raise BusylogError(
            f"watch needs {', '.join(_missing)}, which torch {torch.__version__} lacks: "
            "upgrade busylog, or use an earlier torch"
        )


def count_compiled_graphs() -> int:
    return int(_counters["stats"]["unique_graphs"])


def version_of(tensor: torch.Tensor) -> int | None:
    """It rises at each change in place."""
    return None if tensor.is_inference() else tensor._version


def skip_version_check(tensor: torch.Tensor) -> None:
    """Lets the graph that is being traced save the tensor for its backward pass, though it may change."""
    for proxy in _proxies_of(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def is_exporting() -> bool:
    """In some versions, the compiler answers the public `is_exporting` with True whatever it is doing."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def base_of(value: object) -> Any:
    """Returns the tensor that `value` is a view of, or None."""
    return getattr(value, "_base", None)


def parameter_of(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """`getattr` would run a parametrization, and `named_parameters` is too slow for every step."""
    try:
        return module._parameters[name]
    except (AttributeError, KeyError):
        return None
