"""Takes video, images, audio, histograms and files.

Their libraries are imported at the first such event, and on the caller's thread: a fork in the middle of
another thread's import can hang the child.
"""

from __future__ import annotations

import io
import numbers
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from busylog.capture.context import Context, encoded, full_name
from busylog.capture.pending import Destination, MediaJob, Pending, Values
from busylog.capture.scalars import EVENT_BYTES, VALUE_BYTES, checked_name
from busylog.errors import EventError
from busylog.events import Audio, File, Histogram, Image, Video
from busylog.journal import kinds
from busylog.journal.records import Data
from busylog.text import utf8

if TYPE_CHECKING:
    from busylog.devices.slots import Slot

MAX_BINS = 512  # W&B takes no more.
_MOST_CHANNELS = 8

Store = Callable[[Path, Destination], None]


def _existing_file(name: str, data: object) -> Path | None:
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser().absolute()
    if not path.is_file():
        raise EventError(f"{name!r} names {path}, which is not a file")
    return path


def _put(
    context: Context,
    event: Audio | Image | Video,
    now: float,
    fields: kinds.AudioFields | kinds.ImageFields | kinds.VideoFields,
    suffix: str,
    size: int,
    snapshot: Callable[[list[Slot]], Store],
) -> None:
    """`snapshot` is called only if there is room. It adds the slots that it uses to the list."""
    kind = type(fields).__name__.removesuffix("Fields")
    what, size = f"the {kind.lower()} {fields.name!r}", size + EVENT_BYTES
    context.inbox.refuse_if_too_large(what, size)
    file = f"{context.session}-{secrets.token_hex(6)}{suffix}"
    record = Data(now, event.axis, context.resolve_step(event.step, event.axis), kind, encoded(fields), file)
    if context.ranks.writes and context.inbox.make_room(size, media=True):
        slots: list[Slot] = []
        store = snapshot(slots)
        context.inbox.put_media(MediaJob(record, what, size, lambda to: store(to.folder / file, to), slots))


def take_video(context: Context, event: Video, now: float) -> None:
    from busylog.capture.frames import Frames
    from busylog.media import video

    name = full_name(event)
    if not isinstance(event.fps, numbers.Real) or not 0.01 <= event.fps <= 1000:
        raise EventError(f"fps of the video {name!r} must be from 0.01 to 1000, not {event.fps!r:.80}")
    fps, path = float(event.fps), _existing_file(name, event.data)
    source = path or Frames(name, event.data, event.layout, event.value_range)

    def snapshot(slots: list[Slot]) -> Store:
        taken = source if isinstance(source, Path) else source.snapshot(slots)
        return lambda target, to: video.store(taken, fps, target, to.with_gif, to.on_progress)

    size = 0 if isinstance(source, Path) else source.size
    _put(context, event, now, kinds.VideoFields(name, fps), video.stored_suffix(path), size, snapshot)


def _picture_source(name: str, data: Any, event: Image) -> Any:
    """A file's path, a PNG's bytes, or frames that have passed their checks."""
    from busylog.capture.frames import Frames
    from busylog.media import image

    if hasattr(
        data, "savefig"
    ):  # Drawn now, as a figure can neither be copied cheaply nor shared with a thread.
        data.savefig(drawn := io.BytesIO(), format="png")
        return drawn.getvalue()
    if hasattr(data, "getbands"):
        return Frames(name, image.pixels_of(data), "HWC", None, is_video=False)
    return _existing_file(name, data) or Frames(name, data, event.layout, event.value_range, is_video=False)


def take_image(context: Context, event: Image, now: float) -> None:
    from busylog.capture.frames import Frames
    from busylog.media import image

    name = full_name(event)
    parts = event.data if isinstance(event.data, list | tuple) else [event.data]
    sources = [_picture_source(name, part, event) for part in parts]
    count = sum(source.count if isinstance(source, Frames) else 1 for source in sources)
    caption = [event.caption] if isinstance(event.caption, str) else event.caption
    captions = None if caption is None else [utf8(str(each)) for each in caption]
    if not count or (captions is not None and len(captions) not in (1, count)):
        raise EventError(f"the image {name!r} has {count} pictures and {len(captions or ())} captions")
    fields = kinds.ImageFields(name, captions)

    def snapshot(slots: list[Slot]) -> Store:
        taken = [source.snapshot(slots) if isinstance(source, Frames) else source for source in sources]
        return lambda target, to: image.store(taken, fields.files(target))

    size = sum(
        source.size if isinstance(source, Frames) else len(source) if isinstance(source, bytes) else 0
        for source in sources
    )
    _put(context, event, now, fields, ".png", size, snapshot)


def take_audio(context: Context, event: Audio, now: float) -> None:
    from busylog.capture.vectors import Checked
    from busylog.media import audio

    name = full_name(event)
    if path := _existing_file(name, event.data):
        if path.suffix.lower() != ".wav":
            raise EventError(f"the audio {name!r} must be samples or a WAV file, and {path.name} is neither")
        _put(
            context,
            event,
            now,
            kinds.AudioFields(name, None),
            ".wav",
            0,
            lambda _: lambda to, _: audio.copy(path, to),
        )
        return
    if not isinstance(event.sample_rate, numbers.Integral) or not 0 < event.sample_rate <= 10**6:
        raise EventError(
            f"the audio {name!r} needs a sample_rate, such as 16000, not {event.sample_rate!r:.60}"
        )
    samples, rate = Checked(name, event.data), int(event.sample_rate)
    shape, full_scale = samples.shape, samples.full_scale
    if not samples.length or len(shape) not in (1, 2) or min((*shape, 1)[:2]) > _MOST_CHANNELS:
        raise EventError(
            f"the audio {name!r} must have samples in up to {_MOST_CHANNELS} channels, not shape {shape}"
        )

    def snapshot(slots: list[Slot]) -> Store:
        landed: Values = {}
        copies = samples.snapshot(landed, "samples")
        slots += [copy.slot for copy in copies]
        flat = slots[0].read(samples.length) if slots else landed["samples"]
        return lambda target, to: audio.store(flat.reshape(shape), full_scale, rate, target)

    _put(context, event, now, kinds.AudioFields(name, rate), ".wav", samples.size, snapshot)


def take_histogram(context: Context, event: Histogram, now: float) -> None:
    from busylog.capture import histograms
    from busylog.capture.vectors import Checked

    name = full_name(event)
    if not isinstance(event.bins, numbers.Integral) or not 0 < event.bins <= MAX_BINS:
        raise EventError(f"the histogram {name!r} may have 1 to {MAX_BINS} bins, not {event.bins!r:.60}")
    bins, values = int(event.bins), Checked(name, event.data)
    axis, step = event.axis, context.resolve_step(event.step, event.axis)
    landed: Values = {}

    def build(arrived: bool) -> Data | None:
        if not arrived:
            return None
        fields = kinds.HistogramFields(name, histograms.unpack(landed["packed"], bins, scale), bins)
        return Data(now, axis, step, "Histogram", encoded(fields))

    size = EVENT_BYTES + VALUE_BYTES * bins
    if context.ranks.writes and context.inbox.make_room(size):
        scale = histograms.scale_of(tensor := values.as_tensor())
        packed = Checked(name, histograms.pack(tensor, bins))
        context.inbox.put_reserved(Pending(packed.snapshot(landed, "packed"), build), size)


def take_file(context: Context, event: File, now: float) -> None:
    name, aliases = full_name(event), [event.aliases] if isinstance(event.aliases, str) else event.aliases
    if (path := _existing_file(name, event.data)) is None or not isinstance(aliases, Sequence):
        raise EventError(f"the file {name!r} needs a path, and aliases that are a list of names")
    found, kind = path.stat(), checked_name(event.kind, "a kind")
    aliases = [checked_name(alias, "an alias") for alias in aliases]
    fields = encoded(
        kinds.FileFields(name, os.fsencode(path), found.st_size, found.st_mtime_ns, kind, aliases)
    )
    record = Data(now, event.axis, context.resolve_step(event.step, event.axis), "File", fields)
    context.inbox.put(record, EVENT_BYTES + len(fields))
