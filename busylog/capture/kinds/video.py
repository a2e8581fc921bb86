import numbers
from pathlib import Path
from typing import Any

from busylog.capture.copies import Copies
from busylog.capture.entries import Destination
from busylog.capture.kinds.base import Fields, OnAxis, declare, existing_file, full_name, put_media
from busylog.capture.producer import Producer
from busylog.errors import EventError


class _Options(OnAxis, kw_only=True):
    fps: float = 30
    layout: str | None = None
    """The order of the dimensions, such as "THWC", where the shape leaves it in doubt."""
    value_range: tuple[float, float] | None = None
    """The values of black and white: 0 to 1 for floats and 0 to 255 for integers, unless given."""


class Video(_Options):
    """Frames (a tensor on any device, an array, or a list of either) or the path of a video file.

    Subscribers get the `Path` of the encoded file in `data`.
    """

    name: str
    data: Any
    step: int | None = None


class _Stored(Fields):
    has_files = True
    name: str
    fps: float


@declare(Video, _Stored)
def take(producer: Producer, event: Video, now: float) -> None:
    from busylog.capture.frames import Frames
    from busylog.media import video

    name, copies = full_name(event), Copies()
    if not isinstance(event.fps, numbers.Real) or not 0.01 <= event.fps <= 1000:
        raise EventError(f"fps of the video {name!r} must be from 0.01 to 1000, not {event.fps!r:.80}")
    fps, path = float(event.fps), existing_file(name, event.data)
    if path is None:
        copies.add(frames := Frames(name, event.data, event.layout, event.value_range))

    def store(target: Path, to: Destination) -> None:
        video.store(path or frames.pixels, fps, target, to.with_gif, to.on_progress)

    put_media(producer, event, now, _Stored(name, fps), copies, video.stored_suffix(path), store)
