from pathlib import Path

from busylog.capture.checks import real
from busylog.capture.entries import Destination
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError


class Video(Named, kw_only=True):
    """A clip.

    Args:
        name: Its name.
        data: Frames as a tensor on any device, an array or a list: T, C, H, W or T, H, W, C with 1, 3 or 4
            channels, or T, H, W. Or the path of an MP4 or GIF file, or with the `video` extra a WebM, MKV,
            AVI or MOV.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        fps: Frames a second.
        layout: The order of the dimensions, such as "CTHW", where the shape leaves it in doubt.
        value_range: The values of black and white, as for `Image`.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: The `Path` of an MP4 or GIF file.
        fps: As given.
    """

    fps: float = 30
    layout: str | None = None
    value_range: tuple[float, float] | None = None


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
    fps, file, warn = float(rate), capture.file(event.data), capture.producer.queue.warn
    if file is None:
        capture.copies.add(frames := Frames(name, event.data, event.layout, event.value_range))

    def store(target: Path, to: Destination) -> None:
        if file is None:
            frames.warn_of_lost_levels(warn)
            video.store(frames.pixels, fps, target, to.with_gif, to.on_progress)
        else:
            video.store_file(file.write_to, file.path.suffix.lower(), target, to.on_progress)

    capture.put_media(_Stored(name, fps), video.stored_suffix(file.path if file else None), store)
