import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from busylog._base.text import utf8
from busylog.capture.copies import Copies
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.capture.plain import PlainCopier
from busylog.errors import EventError


class Image(Named, kw_only=True):
    """A picture, or several.

    Args:
        name: Its name.
        data: A tensor on any device or an array (H, W; C, H, W; or H, W, C), a PIL image, a Matplotlib figure
            or axes, or a file's path. A batch or a list of them becomes a grid.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        caption: One caption, or one for each picture, which then stay apart.
        layout: The order of the dimensions, such as "CHW" or "NHWC", where the shape leaves it in doubt.
        value_range: The values of black and white. By default 0 to 1 for floats, 0 to 255 for integers, and 0
            to 65,535 for uint16.

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: A list of the `Path` of each PNG file.
        caption: A list with a caption for each file, or None.
    """

    caption: str | Sequence[str] | None = None
    layout: str | None = None
    value_range: tuple[float, float] | None = None


class _Stored(Fields):
    has_files = True
    name: str
    caption: list[str] | None

    def restored(self, file: Path) -> dict[str, Any]:
        return super().restored(file) | {"data": self.files(file)}

    def files(self, first: Path) -> list[Path]:
        return [first, *(first.parent / f"{first.stem}-{n}.png" for n in range(1, len(self.caption or "1")))]


@declare(Image, _Stored)
def take(event: Image, capture: Capture) -> None:
    from busylog.capture.frames import Frames, checked_range
    from busylog.media import image

    name, copies, count = capture.name, capture.copies, 0
    value_range = None if event.value_range is None else checked_range(name, event.value_range)
    warn = capture.producer.queue.warn

    def frames_of(picture: Any) -> Frames:
        if image.is_wide(picture):
            return Frames(name, picture, "HW", value_range, is_video=False)
        return Frames(name, image.pixels_of(picture), "HWC", None, is_video=False)

    sources: list[Any] = []
    for part in _parts(event.data):
        if hasattr(part, "savefig"):  # Drawn now: a figure can't be copied cheaply or shared with a thread.
            part.savefig(drawn := io.BytesIO(), format="png")
            sources.append(drawn.getvalue())
            copies.size += drawn.tell()
        elif file := capture.file(part):
            sources.append(file)
        elif hasattr(part, "getbands"):
            sources.append(frames_of(part))
        else:
            sources.append(Frames(name, part, event.layout, value_range, is_video=False))
        if is_frames := isinstance(sources[-1], Frames):
            copies.add(sources[-1])
        count += sources[-1].count if is_frames else 1
    captions = None if event.caption is None else _captions(event.caption)
    if not count or (captions is not None and len(captions) not in (1, count)):
        raise EventError(f"the image {name!r} has {count} pictures and {len(captions or ())} captions")
    fields = _Stored(name, captions)

    def pixels_of(source: Any) -> Any:
        if not isinstance(source, Frames):
            picture = image.opened(source if isinstance(source, bytes) else source.read())
            if not image.is_wide(picture):
                return image.pixels_of(picture)[None]
            (source := frames_of(picture)).snapshot(Copies())
        source.warn_of_lost_levels(warn)
        return source.pixels

    capture.put_media(fields, ".png", lambda to, _: image.store([*map(pixels_of, sources)], fields.files(to)))


def _parts(data: Any) -> list[Any]:
    """Matplotlib's axes stand for their figure, which is drawn once however many of them are given."""
    if getattr(data, "dtype", None) == "O" and hasattr(data, "flat"):  # As `subplots` returns them.
        data = list(data.flat)
    parts: list[Any] = []
    for part in data if isinstance(data, list | tuple) else [data]:
        if hasattr(part, "savefig") or not hasattr(part, "get_figure"):
            parts.append(part)
        elif not any(part.figure.figure is other for other in parts):
            parts.append(part.figure.figure)  # The first may be a subfigure.
    return parts


def _captions(given: Any) -> list[str]:
    """Labels in a tensor are shown as numbers."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    each = (
        PlainCopier().copy(one) if hasattr(one, "tolist") else one for one in (given if is_many else [given])
    )
    return [utf8(str(caption)) for caption in each]
