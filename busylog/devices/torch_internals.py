"""All that is used of torch's private interface to devices and the process group. Each has a fallback.

A script may have no torch, so this file only looks it up, once the caller knows that it is loaded.
"""

import sys
from functools import cache
from typing import Any


def copy_in_one_launch(slot: Any, tensors: list[Any]) -> None:
    """Copies scalars into a `Slot`. If this fails a device's self-check, `copy_stacked` is used instead."""
    torch = sys.modules["torch"]
    if not slot.cells:
        if slot.memory.mapped is None:
            raise RuntimeError("the device can't see pinned memory")
        with torch.inference_mode(False):
            slot.cells = list(slot.memory.mapped.unbind())
    torch._foreach_copy_(slot.cells[: len(tensors)], tensors)


@cache
def gpu_use_test() -> Any:
    """Returns a call that says, by a GPU's index, whether this process has a context (or memory) on it."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_cuda_hasPrimaryContext", None) or torch.cuda.memory_reserved


def is_in_transform() -> bool:
    """Whether this is inside `torch.vmap` or the like. False if torch can't say."""
    return getattr(sys.modules.get("torch._C"), "_are_functorch_transforms_active", bool)()


def collectives_begun() -> int:
    """In the default group. A rank that has begun more than another is past it, or is waiting for it."""
    try:
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    except (KeyError, AttributeError, RuntimeError, ValueError):  # There is no group, or it doesn't count.
        return 0


def default_store(distributed: Any) -> Any:
    """Returns the default group's store. Only newer torch has a public call for it."""
    if hasattr(distributed.group.WORLD, "get_group_store"):
        return distributed.group.WORLD.get_group_store()
    return distributed.distributed_c10d._get_default_store()
