import numbers
from pathlib import Path

from busylog.capture.kinds.base import Capture, Fields, Named, declare, existing_file
from busylog.errors import EventError

_MOST_CHANNELS = 8


class Audio(Named, kw_only=True):
    """Samples from -1 to 1, in one channel or several, or a WAV file. Subscribers get a `Path`."""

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
    if path := existing_file(name, event.data):
        if path.suffix.lower() != ".wav":
            raise EventError(f"the audio {name!r} must be samples or a WAV file, and {path.name} is neither")
        capture.put_media(_Stored(name, None), ".wav", lambda to, _: audio.copy(path, to))
        return
    if not isinstance(given_rate, numbers.Integral) or not 0 < given_rate <= 10**6:
        raise EventError(f"the audio {name!r} needs a sample_rate, such as 16000, not {given_rate!r:.60}")
    capture.copies.add(samples := Array(name, event.data))
    shape, full_scale, rate = samples.shape, samples.full_scale, int(given_rate)
    if not samples.length or len(shape) not in (1, 2) or min((*shape, 1)[:2]) > _MOST_CHANNELS:
        raise EventError(
            f"the audio {name!r} must have samples in up to {_MOST_CHANNELS} channels, not shape {shape}"
        )

    def store(target: Path, to: object) -> None:
        audio.store(samples.flat().reshape(shape), full_scale, rate, target)

    capture.put_media(_Stored(name, rate), ".wav", store)
