"""The bytes of TensorBoard's event files.

Scalars are packed by hand: that is several times faster than building protobuf messages, and the time
would be taken from the trainer's GIL. Everything else goes through TensorBoard's own classes.
"""

import json
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google_crc32c import value as crc32c
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from busylog.events import Bins

_pack_length, _pack_checksum = struct.Struct("<Q").pack, struct.Struct("<I").pack
_pack_time = struct.Struct("<cdc").pack
_SIMPLE_VALUE_KEY, _SIMPLE_VALUE_SIZE = b"\x15", 5
_LARGEST_FLOAT32 = 3.4028234663852886e38


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return _pack_checksum(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _length_header(length: int) -> bytes:
    packed = _pack_length(length)
    return packed + _checksum(packed)


def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _record(**fields: Any) -> bytes:
    data = event_pb2.Event(**fields).SerializeToString()
    return b"".join((_length_header(len(data)), data, _checksum(data)))


class ScalarTemplate:
    """An event with a fixed list of tags, into which each step's values are packed by one call."""

    def __init__(self, tags: Iterable[str]) -> None:
        heads = []
        for tag in tags:
            encoded = tag.encode()
            field = b"\x0a" + _varint(len(encoded)) + encoded
            heads.append(b"\x0a" + _varint(len(field) + _SIMPLE_VALUE_SIZE) + field + _SIMPLE_VALUE_KEY)
        summary = b"\x2a" + _varint(sum(len(head) + 4 for head in heads))
        self._pack = struct.Struct(f"<{len(summary)}s" + "".join(f"{len(head)}sf" for head in heads)).pack
        self._arguments: list[Any] = [summary, *(part for head in heads for part in (head, 0.0))]
        self._headers: dict[int, bytes] = {}

    def record(self, wall_time: float, step: int, values: Iterable[float]) -> bytes:
        arguments = self._arguments
        arguments[2::2] = values
        try:
            summary = self._pack(*arguments)
        except OverflowError:
            arguments[2::2] = [v * math.inf if abs(v) > _LARGEST_FLOAT32 else v for v in arguments[2::2]]
            summary = self._pack(*arguments)
        data = _pack_time(b"\x09", wall_time, b"\x10") + _varint(step) + summary
        try:
            header = self._headers[len(data)]
        except KeyError:
            header = self._headers[len(data)] = _length_header(len(data))
        return header + data + _checksum(data)


def version_record(wall_time: float) -> bytes:
    return _record(wall_time=wall_time, file_version="brain.Event:2")


def start_record(wall_time: float) -> bytes:
    """Makes TensorBoard's Python loader forget what it read from this run's earlier files."""
    return _record(wall_time=wall_time, step=0, session_log={"status": event_pb2.SessionLog.START})


def text_record(wall_time: float, step: int, tag: str, text: str, markdown: bool) -> bytes:
    if not markdown:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        text = f"{fence}\n{text}\n{fence}"
    value = {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {
            "dtype": types_pb2.DT_STRING,
            "string_val": [text.encode()],
            "tensor_shape": {"dim": [{"size": 1}]},
        },
    }
    return _record(wall_time=wall_time, step=step, summary={"value": [value]})


def image_record(wall_time: float, step: int, tag: str, encoded: bytes, width: int, height: int) -> bytes:
    image = summary_pb2.Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=encoded)
    return _record(wall_time=wall_time, step=step, summary={"value": [{"tag": tag, "image": image}]})


def audio_record(wall_time: float, step: int, tag: str, wav: bytes, sample_rate: int) -> bytes:
    audio = {"sample_rate": sample_rate, "encoded_audio_string": wav, "content_type": "audio/wav"}
    return _record(wall_time=wall_time, step=step, summary={"value": [{"tag": tag, "audio": audio}]})


def histogram_record(wall_time: float, step: int, tag: str, bins: Bins) -> bytes:
    histogram = {
        "min": bins.edges[0],
        "max": bins.edges[-1],
        "num": sum(bins.counts),
        "sum": bins.sum,
        "sum_squares": bins.sum_of_squares,
        "bucket_limit": bins.edges[1:],
        "bucket": bins.counts,
    }
    return _record(wall_time=wall_time, step=step, summary={"value": [{"tag": tag, "histo": histogram}]})


def markdown_table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Every mark in a cell is written as an entity, so that none is read as Markdown or HTML."""

    def cell(value: object) -> str:
        text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
        return re.sub(r"[^\w ]|_", lambda mark: "<br>" if mark[0] == "\n" else f"&#{ord(mark[0])};", text)

    lines = [list(map(cell, columns)), ["---"] * len(columns), *(list(map(cell, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def hparams_record(wall_time: float, trial: str, hparams: Mapping[str, Any]) -> bytes:
    # Without a name of its own, a run would be merged with any other that has equal hparams.
    start = plugin_data_pb2.SessionStartInfo(group_name=trial, start_time_secs=wall_time)
    for name, value in hparams.items():
        if isinstance(value, bool):
            start.hparams[name].bool_value = value
        elif (isinstance(value, int) and abs(value) <= 2**53) or (
            isinstance(value, float) and math.isfinite(value)
        ):
            start.hparams[name].number_value = value
        else:
            is_nested = isinstance(value, list | dict)
            start.hparams[name].string_value = (
                json.dumps(value, ensure_ascii=False) if is_nested else str(value)
            )
    summary = {
        "tag": metadata.SESSION_START_INFO_TAG,
        "metadata": metadata.create_summary_metadata(
            plugin_data_pb2.HParamsPluginData(session_start_info=start)
        ),
        "tensor": metadata.NULL_TENSOR,
    }
    return _record(wall_time=wall_time, summary={"value": [summary]})
