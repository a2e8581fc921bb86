"""Sends what a script gives to torch's `SummaryWriter`, or to tensorboardX's, through its run."""

from functools import cache
from typing import Any

from busylog._base.startup.sitecustomize import when_imported
from busylog.integrations.boards import _training


def follow(wandb_run: Any) -> None:
    """Writers log to this run of the drop-in's from now on."""
    _training.begin_with(wandb_run)
    if wandb_run._syncs_boards:
        _patch_all()


@cache
def _patch_all() -> None:
    from busylog.integrations.boards._patch import patch

    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        when_imported(name, patch)
