"""Events for what a writer is given: from its arguments where that can be, and else from its record."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import PIL.Image
from tensorboard.util.tensor_util import make_ndarray

from busylog import Audio, Bins, Histogram, HParams, Image, Metrics, Text, Video
from busylog.capture.kinds.histogram import MAX_BINS
from busylog.subscribers.tensorboard.values import hparams_in, hparams_in_text, plugin_of

_DEVICE_BINS = 64


def _is_on_a_device(data: Any) -> bool:
    return not getattr(data, "is_cpu", True)


def _scalar(name: str, value: Any, *more: Any, **options: Any) -> Metrics | None:
    if any(more) or any(options.values()) or value is None or isinstance(value, str | dict):
        return None
    return Metrics({name: value})


def _in_bytes(data: Any) -> Any:
    """The writers cut fractions off, where busylog's own events round them."""
    import torch

    values = data.detach() if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(data))
    return (
        values if values.dtype is torch.uint8 else (values.float() * 255).nan_to_num_().clamp_(0, 255).byte()
    )


def _image(name: str, data: Any, rescale: int = 1, dataformats: str = "CHW") -> Image | None:
    from busylog.integrations._grids import in_rows_of_eight

    pixels, layout = _in_bytes(data), dataformats.upper()
    if rescale != 1 or pixels.ndim != len(layout):
        return None
    if len(layout) == 4:
        pixels, layout = in_rows_of_eight(pixels.permute([layout.index(each) for each in "NCHW"])), "CHW"
    return Image(name, pixels, layout=layout)


def _video(name: str, data: Any, fps: float = 4, dataformats: str = "NTCHW") -> Video | None:
    from busylog.integrations._grids import side_by_side

    clips = _in_bytes(data).permute([dataformats.upper().index(each) for each in "NTCHW"])
    return Video(name, side_by_side(clips), fps=fps, layout="TCHW")


def _audio(name: str, data: Any, sample_rate: int = 44100) -> Audio | None:
    return Audio(name, data.squeeze(), sample_rate=int(sample_rate)) if _is_on_a_device(data) else None


def _histogram(name: str, data: Any, bins: Any, max_bins: int | None = None) -> Histogram | None:
    """The writers' default bins are over a thousand edges, for which a device would have to be waited for."""
    if not _is_on_a_device(data) or (
        hasattr(bins, "__len__") and not isinstance(bins, str) and len(bins) <= MAX_BINS
    ):
        return None
    return Histogram(
        name, data, bins=min(bins if isinstance(bins, int) else _DEVICE_BINS, max_bins or MAX_BINS)
    )


FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "scalar": _scalar,
    "image": _image,
    "video": _video,
    "audio": _audio,
    "histogram": _histogram,
}
"""By the name of the writers' function that makes a summary of the same arguments."""


def from_record(record: Any) -> Iterator[Any]:
    for value in record.summary.value:
        plugin = plugin_of(value)
        if plugin == "scalars":
            is_simple = value.HasField("simple_value")
            yield Metrics({value.tag: value.simple_value if is_simple else _number(value.tensor)})
        elif plugin == "text" and value.tag.endswith("/text_summary") and len(value.tensor.string_val) == 1:
            name, text = (
                value.tag.removesuffix("/text_summary"),
                value.tensor.string_val[0].decode(errors="replace"),
            )
            yield Text(name, text, markdown=True)
            yield from filter(None, [hparams_in_text(name, text)])
        elif value.HasField("histo") and len(value.histo.bucket) > 1:
            yield Histogram(value.tag, _bins(value.histo))
        elif value.image.encoded_image_string:
            yield Image(value.tag, PIL.Image.open(io.BytesIO(value.image.encoded_image_string)))
        elif plugin == "hparams":
            yield hparams_in(value) or HParams({})


def _number(tensor: Any) -> float:
    return float(
        [*tensor.float_val, *tensor.double_val][0] if not tensor.tensor_content else make_ndarray(tensor)
    )


def _bins(histogram: Any) -> Bins:
    edges, counts = np.array([histogram.min, *histogram.bucket_limit]), np.array(histogram.bucket)
    if not counts[0]:  # That bin reaches to minus infinity.
        edges, counts = edges[1:], counts[1:]
    if len(counts) > MAX_BINS:  # As W&B thins them.
        places, old = np.linspace(0, len(counts), MAX_BINS + 1), np.arange(len(edges))
        edges, counts = np.interp(places, old, edges), np.diff(np.interp(places, old, [0, *counts.cumsum()]))
    return Bins(edges.tolist(), counts.tolist(), histogram.sum, histogram.sum_squares, 0, 0)
