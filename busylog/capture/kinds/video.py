from pathlib import Path

from busylog.capture.checks import real
from busylog.capture.entries import Destination
from busylog.capture.kinds.base import Capture, Fields, Named, declare, existing_file
from busylog.errors import EventError


class Video(Named, kw_only=True):
    """Frames (a tensor on any device, an array, or a list of either) or the path of a video file.

    Subscribers get the `Path` of the encoded file in `data`.
    """

    fps: float = 30
    layout: str | None = None
    """The order of the dimensions, such as "THWC", where the shape leaves it in doubt."""
    value_range: tuple[float, float] | None = None
    """The values of black and white: 0 to 1 for floats and 0 to 255 for integers, unless given."""


class _Stored(Fields):
    has_files = True
    name: str
    fps: float


@declare(Video, _Stored)
def take(event: Video, capture: Capture) -> None:
    from busylog.capture.frames import Frames
    from busylog.media import video

    name = capture.name
    if (rate := real(event.fps)) is None or not 0.01 <= rate <= 1000:
        raise EventError(f"fps of the video {name!r} must be from 0.01 to 1000, not {event.fps!r:.80}")
    fps, path, warn = float(rate), existing_file(name, event.data), capture.producer.queue.warn
    if path is None:
        capture.copies.add(frames := Frames(name, event.data, event.layout, event.value_range))

    def store(target: Path, to: Destination) -> None:
        if path is None:
            frames.warn_of_lost_levels(warn)
        video.store(path or frames.pixels, fps, target, to.with_gif, to.on_progress)

    capture.put_media(_Stored(name, fps), video.stored_suffix(path), store)
