"""What the start-up hook calls, once a script has imported one of the libraries."""

from typing import Any

from busylog.bus import is_switched_off


def patch(module: Any) -> None:
    if is_switched_off():
        return
    if module.__name__ == "wandb":
        from busylog.integrations.wandb._patch import patch as patch_wandb

        patch_wandb(module)
    else:
        from busylog.integrations.boards._patch import patch as patch_writer

        patch_writer(module)


def watch_this_rank() -> None:
    from busylog.health.live.onlookers import begin_on_this_rank

    if not is_switched_off():
        begin_on_this_rank()
