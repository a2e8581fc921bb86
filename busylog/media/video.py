"""Frames and video files to MP4 and GIF."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import GifImagePlugin, Image

from busylog._base import files
from busylog._base.processes import call_apart
from busylog.errors import BusylogError, EventError, needs_extra

try:
    import av
except ImportError:
    HAS_PYAV = False
else:
    HAS_PYAV = True

Pixels = NDArray[np.uint8]

MAX_GIF_PIXELS = 64_000_000  # Pillow holds a whole GIF in memory, so a longer clip skips frames.
_SHORTEST_GIF_FRAME_MS = 20  # Browsers slow anything shorter to 100 ms.
_PIXELS_WORTH_A_PROCESS = 1_000_000
_converting = threading.Lock()


def stored_suffix(given_file: Path | None) -> str:
    """The format in which the run folder will keep a video."""
    suffix = given_file.suffix.lower() if given_file else ".gif"
    if HAS_PYAV:
        return ".gif" if given_file and suffix == ".gif" else ".mp4"
    if suffix not in (".gif", ".mp4"):
        raise EventError(needs_extra(f"logging {given_file}", "video"))
    return suffix


def store(frames: Pixels, fps: float, target: Path, with_gif: bool, on_frame: Callable[[], None]) -> None:
    """With `with_gif`, the frames also become a GIF, which beats one made from the MP4."""
    order = np.argsort(frames.strides)[::-1]  # In memory order, the array is pickled without a copy.
    arguments = (frames.transpose(order), np.argsort(order), fps, target, with_gif)
    _run(_encode, arguments, math.prod(frames.shape[:3]), on_frame)


def store_file(
    write_to: Callable[[Path], None], suffix: str, target: Path, on_frame: Callable[[], None]
) -> None:
    """`write_to` makes a copy of the user's file, whose name ended in `suffix`."""
    copy = target.with_name(f".{target.stem}.given.part")
    try:
        write_to(copy)
        if _plays_in_browsers(copy, suffix):
            copy.replace(target)
            files.sync_folder(target.parent)
        else:
            _run(_convert, (copy, target), _probe(copy)[1], on_frame)
    finally:
        copy.unlink(missing_ok=True)


def _run(
    work: Callable[..., None], arguments: tuple[Any, ...], pixels: int, on_frame: Callable[[], None]
) -> None:
    """Encoders hold the GIL, so `work` gets a process of its own unless the clip is small."""
    if pixels < _PIXELS_WORTH_A_PROCESS:
        work(*arguments, on_frame)
    else:
        call_apart(work, arguments, on_frame)


def _encode(
    data: Pixels, order: Any, fps: float, target: Path, with_gif: bool, on_frame: Callable[[], None]
) -> None:
    frames = data.transpose(order)
    if with_gif or target.suffix == ".gif":
        with files.replacing(target.with_suffix(".gif")) as scratch:
            _write_gif(_reporting(map(_rgb, frames), on_frame), fps, math.prod(frames.shape[:3]), scratch)
    if target.suffix == ".mp4":
        with files.replacing(target) as scratch:
            _write_mp4(_reporting(map(_rgb, frames), on_frame), fps, scratch)


def _convert(source: Path, target: Path, on_frame: Callable[[], None]) -> None:
    frames, (fps, pixels) = _reporting(_decode(source), on_frame), _probe(source)
    with files.replacing(target) as scratch:
        if target.suffix == ".gif":
            _write_gif(frames, fps, pixels, scratch)
        else:
            _write_mp4(frames, fps, scratch)


def as_gif(stored: Path) -> tuple[bytes, int, int]:
    """Returns a stored video's GIF with its width and height, and first makes the GIF if it is missing."""
    gif = stored.with_suffix(".gif")
    with _converting:
        if not gif.exists():
            if not HAS_PYAV:
                raise BusylogError(needs_extra("turning an MP4 into a GIF", "video"))
            _run(_convert, (stored, gif), _probe(stored)[1], lambda: None)
    with GifImagePlugin.GifImageFile(gif) as image:
        return gif.read_bytes(), *image.size


def _reporting(frames: Iterable[Pixels], on_frame: Callable[[], None]) -> Iterator[Pixels]:
    for frame in frames:
        yield frame
        on_frame()


def _rgb(frame: Pixels) -> Pixels:
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)))


def _open(path: Path) -> Any:
    # Playlists and the like could make FFmpeg read other files, or the network.
    return av.open(str(path), options={"format_whitelist": "mov,mp4,matroska,webm,avi,ogg,gif,apng,mpegts"})


def _plays_in_browsers(path: Path, suffix: str) -> bool:
    if suffix == ".gif":
        with GifImagePlugin.GifImageFile(path):
            return True
    if not HAS_PYAV:
        return True  # Without PyAV, the file can be neither checked nor converted.
    with _open(path) as container:
        codec = container.streams.video[0].codec_context
        return suffix == ".mp4" and (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def _probe(path: Path) -> tuple[float, int]:
    """A file's frame rate, and how many pixels it has in all."""
    with _open(path) as container:
        stream = container.streams.video[0]
        count = stream.frames or sum(1 for _ in container.demux(stream))
        return float(stream.average_rate or stream.guessed_rate or 30), count * stream.width * stream.height


def _decode(path: Path) -> Iterator[Pixels]:
    with _open(path) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


def _write_mp4(frames: Iterator[Pixels], fps: float, path: Path) -> None:
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1  # The other cores belong to training.
        for index, frame in enumerate(frames):
            height, width = frame.shape[:2]
            even = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            if index == 0:
                stream.height, stream.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())


def _write_gif(frames: Iterator[Pixels], fps: float, total_pixels: int, path: Path) -> None:
    stride = max(1, math.ceil(total_pixels / MAX_GIF_PIXELS))
    kept = itertools.islice(frames, 0, None, stride)
    images = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in kept]
    # A GIF counts in hundredths of a second. Rounding the running total keeps the clip's length.
    frame_ms = max(1000 * stride / fps, _SHORTEST_GIF_FRAME_MS)
    ends = [round(index * frame_ms / 10) * 10 for index in range(len(images) + 1)]
    durations = [end - start for start, end in itertools.pairwise(ends)]
    images[0].save(
        path,
        "GIF",
        save_all=True,
        append_images=images[1:],
        duration=durations if len(images) > 1 else durations[0],
        loop=0,
        optimize=False,
    )
