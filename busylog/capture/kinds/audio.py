from pathlib import Path

from busylog.capture.checks import whole
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError

_MOST_CHANNELS = 8


class Audio(Named, kw_only=True):
    """A sound.

    Args:
        name: Its name.
        data: A tensor or array of samples in up to 8 channels: floats from -1 to 1, or integers of 16 or 32
            bits. Or the path of a WAV file.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        sample_rate: Samples a second. A file needs none.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: The `Path` of a WAV file.
        sample_rate: As given, or None for a file.
    """

    sample_rate: int | None = None


class _Stored(Fields):
    has_files = True
    name: str
    sample_rate: int | None


@declare(Audio, _Stored)
def take(event: Audio, capture: Capture) -> None:
    from busylog.capture.arrays import Array
    from busylog.media import audio

    name, given_rate = capture.name, event.sample_rate
    if file := capture.file(event.data):
        if file.path.suffix.lower() != ".wav":
            raise EventError(f"the audio {name!r} must be samples or a WAV file, unlike {file.path.name}")
        capture.put_media(_Stored(name, None), ".wav", lambda to, _: file.write_to(to))
        return
    if (rate := whole(given_rate)) is None or not 0 < rate <= 10**6:
        raise EventError(f"the audio {name!r} needs a sample_rate, such as 16000, not {given_rate!r:.60}")
    capture.copies.add(samples := Array(name, event.data))
    shape, full_scale, warn = samples.shape, samples.full_scale, capture.producer.queue.warn
    while len(shape) > 2 and shape[0] == 1:  # A batch of one. A larger one must not pass for channels.
        shape = shape[1:]
    if samples.length in shape:
        shape = (samples.length,)
    if not samples.length or len(shape) not in (1, 2) or min((*shape, 1)[:2]) > _MOST_CHANNELS:
        raise EventError(
            f"the audio {name!r} must be one clip in up to {_MOST_CHANNELS} channels, "
            f"not of shape {samples.shape}"
        )

    def store(target: Path, to: object) -> None:
        if (peak := audio.store(samples.flat().reshape(shape), full_scale, rate, target)) > 2 * full_scale:
            warn(
                f"the audio {name!r} reaches {peak:g}, and was clipped: give floats from -1 to 1, "
                "or an array of int16 or int32",
                ("clipped", name),
            )

    capture.put_media(_Stored(name, rate), ".wav", store)
