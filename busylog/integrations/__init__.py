"""Adapters through which other frameworks log to busylog. Each one is optional."""

import os

from busylog._base import intercepting
from busylog._base.startup import sitecustomize

__all__ = ["intercept"]


def intercept(*, local: bool = False) -> None:
    """Sends what any code gives to `wandb`, or to a `SummaryWriter`, through busylog, as `busylog run` does.

    Call it before `wandb.init` and before any writer is built. It holds for child processes too.

    Args:
        local: Writes TensorBoard's files in W&B's place, so that no account is needed.
    """
    from busylog.integrations._interception import watch_this_rank

    before = intercepting.terms()
    if before is None or (local and not before.is_local):
        os.environ.update(intercepting.variables(is_local=local))
    if before is None:
        sitecustomize.install()
        watch_this_rank()
