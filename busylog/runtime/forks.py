"""`busylog.fork`"""

import os
from pathlib import Path

from busylog.guests.tidying import update_files
from busylog.runtime.copies import copy_as_fork


def fork(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    step: int | None = None,
    axis: str = "step",
) -> Path:
    """Makes a run that has another's history, media included. It needs nothing of that run afterwards.

    A `Bus` on the fork continues it, and takes the parent's checkpoints as its own.

    Args:
        source: The parent's folder. Its job may be running.
        target: A new or empty folder.
        step: The last step to keep. Other axes are kept as far as they had got by then, and the parent's
            results are left out. By default everything is kept.
        axis: The counter that `step` is on.

    Returns:
        The fork's folder, as an absolute path.

    Raises:
        JournalError: `source` holds no run, or has no such axis.
        RunExistsError: `target` is in use.
    """
    folder = copy_as_fork(source, target, step, axis)
    update_files(folder)
    return folder
