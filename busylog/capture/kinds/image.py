import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from busylog.capture.kinds.base import Capture, Fields, Named, declare, existing_file
from busylog.errors import EventError
from busylog.text import utf8


class Image(Named, kw_only=True):
    """A tensor, array, PIL image, Matplotlib figure or file; or a batch or list of them, shown as a grid.

    Subscribers get a list of PNG files in `data`, and in `caption` a list to match, or None.
    """

    caption: str | Sequence[str] | None = None
    """One for the picture or the grid, or one for each of a batch, which then stays apart."""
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
    from busylog.capture.frames import Frames
    from busylog.media import image

    name, copies, count = capture.name, capture.copies, 0
    sources: list[Any] = []
    for part in event.data if isinstance(event.data, list | tuple) else [event.data]:
        if hasattr(part, "savefig"):  # Drawn now: a figure can't be copied cheaply or shared with a thread.
            part.savefig(drawn := io.BytesIO(), format="png")
            sources.append(drawn.getvalue())
            copies.size += drawn.tell()
        elif path := existing_file(name, part):
            sources.append(path)
        elif hasattr(part, "getbands"):
            sources.append(Frames(name, image.pixels_of(part), "HWC", None, is_video=False))
        else:
            sources.append(Frames(name, part, event.layout, event.value_range, is_video=False))
        if is_frames := isinstance(sources[-1], Frames):
            copies.add(sources[-1])
        count += sources[-1].count if is_frames else 1
    caption = [event.caption] if isinstance(event.caption, str) else event.caption
    captions = None if caption is None else [utf8(str(each)) for each in caption]
    if not count or (captions is not None and len(captions) not in (1, count)):
        raise EventError(f"the image {name!r} has {count} pictures and {len(captions or ())} captions")
    fields = _Stored(name, captions)

    def store(target: Path, to: object) -> None:
        image.store([getattr(source, "pixels", source) for source in sources], fields.files(target))

    capture.put_media(fields, ".png", store)
