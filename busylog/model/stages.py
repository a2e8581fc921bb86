"""Tells the ranks that hold one model from the stages of a pipeline, whose layers may have the same names."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from busylog.model.tensors import is_distributed, is_measurable

_MOST_MARKED = 8


def replicas_of(model: nn.Module) -> list[int]:
    """The ranks that DDP keeps alike, if it wraps the model."""
    wrappers = (each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel))
    groups = (torch.distributed.get_process_group_ranks(each.process_group) for each in wrappers)
    return next(groups, [])


def marks_of_the_stage(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """A few weights. Replicas have the same ones, to the bit, and the stages of a pipeline don't."""
    plain = [
        each for each in parameters if not (is_lazy(each) or is_distributed(each)) and is_measurable(each)
    ]
    chosen = plain[:: len(plain) // _MOST_MARKED + 1]
    return [each.detach()[(slice(1),) * (each.dim() - 1)].reshape(-1)[:_MOST_MARKED] for each in chosen]


def mesh_of(parameters: list[Any]) -> list[int]:
    """The ranks that share the parameter that is spread most widely."""
    meshes = {each.device_mesh for each in parameters if is_distributed(each)}
    return max((sorted(each.mesh.flatten().tolist()) for each in meshes), key=len, default=[])
