"""How busylog's own `SummaryWriter` joins a W&B run that has `sync_tensorboard`."""

import glob
import os
import sys
from typing import Any

from busylog import Bus
from busylog.integrations.boards import _training
from busylog.subscribers.wandb.synced import SyncedRows


def bus_to_join() -> Bus | None:
    """That of the drop-in's run, if writers log to it."""
    training = _training.present()
    return training.bus if training and training.wandb_run and _training.is_wanted() else None


def sync_with_the_sdk(bus: Bus, folder: str, prefix: str) -> None:
    sdk: Any = sys.modules.get("wandb")
    if not (getattr(sdk, "run", None) and sdk.patched["tensorboard"]) or hasattr(run := sdk.run, "bus"):
        return
    bus.subscribe(SyncedRows(run, prefix))

    def finish() -> None:
        bus.flush()
        if "://" not in folder:
            run.save(os.path.join(glob.escape(folder), "*tfevents*"), folder, "end")

    run._teardown_hooks.append(sdk.sdk.wandb_run.TeardownHook(finish, sdk.sdk.wandb_run.TeardownStage.EARLY))
