"""`monitor_gym`"""

import os
from functools import cache, wraps
from importlib import import_module
from typing import Any

from busylog.integrations.wandb._media import Video


@cache
def monitor() -> None:
    sdk = import_module("wandb")
    recorder = getattr(sdk.util.get_module("gymnasium.wrappers", lazy=False), "RecordVideo", None)
    if (original := getattr(recorder, "stop_recording", None)) is None:
        sdk.gym.monitor()
        return

    # The SDK's own patch raises with Gymnasium 1.
    @wraps(original)
    def stop_recording(self: Any) -> None:
        path = os.path.join(self.video_folder, f"{self._video_name}.mp4")
        original(self)
        if sdk.run and os.path.isfile(path):
            sdk.log({"videos": Video(path) if hasattr(sdk.run, "bus") else sdk.Video(path)})

    recorder.stop_recording = stop_recording  # type: ignore[union-attr]
