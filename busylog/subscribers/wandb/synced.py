"""`sync_tensorboard`: what W&B is given of a TensorBoard writer's events, in the SDK's own form."""

from collections.abc import Sequence
from typing import Any

from busylog.events import Histogram, Image, Metrics, Video
from busylog.subscribers.base import Subscriber
from busylog.subscribers.wandb.rows import to_wandb

STEP = "global_step"
SYNCED = (Metrics, Histogram, Image, Video)
"""The SDK leaves text and sound to the event files, which it uploads."""


def synced_cells(event: Any) -> dict[str, Any]:
    import numpy as np

    if isinstance(event, Metrics):
        with np.errstate(over="ignore"):  # The SDK has them from the file, as float32.
            cells: dict[str, Any] = {
                name: float(str(np.float32(each))) for name, each in event.values.items()
            }
    else:
        cell = to_wandb(event)
        cells = {event.name: [cell] if isinstance(event, Image) else cell}
    return cells


class SyncedRows(Subscriber):
    """For a run of the real SDK's. That finds only the event files of a writer that it has patched."""

    accepts, catches_up = SYNCED, False

    def __init__(self, wandb_run: Any, prefix: str) -> None:
        self._wandb_run, self._prefix = wandb_run, prefix
        self._row: dict[str, Any] = {}

    def write(self, events: Sequence[Any]) -> None:
        for event in events:
            if event.step != self._row.get(STEP):
                self.flush()
            self._row |= {self._key(name): cell for name, cell in synced_cells(event).items()} | {
                STEP: event.step
            }

    def flush(self) -> None:
        import wandb

        is_open = wandb.run is self._wandb_run
        if self._row and is_open:
            self._wandb_run.log(self._row)
        self._row = {}

    def _key(self, name: str) -> str:
        """A series of `add_scalars` goes by its own folder."""
        main, is_grouped, tag = name.partition(": ")
        return self._prefix + (f"{main.replace('/', '_')}_{tag}/{main}" if is_grouped else name)
