"""The bytes of TensorBoard's event files.

Scalars are packed by hand: that is several times faster than building protobuf messages, and the time
would be taken from the trainer's GIL. Everything else goes through TensorBoard's own classes.
"""

import json
import math
import re
import struct
import time
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from busylog.events import Bins
from busylog.journal.records import Row
from busylog.reading.hparams import flattened

_pack_length, _pack_checksum = struct.Struct("<Q").pack, struct.Struct("<I").pack
_pack_time = struct.Struct("<d").pack
_WORTH_AN_ARRAY = 200
"""NumPy's calls take as long as packing this many values one by one."""
_OVERHEAD_IN_VALUES = 12
"""Packing a record by itself has a fixed cost that equals this many values."""
_SIMPLE_VALUE = b"\x15" + bytes(4)
_SHIFTS, _CONTINUES = np.arange(0, 63, 7), np.array([0x80] * 8 + [0])
"""The shift and the continuation bit of each byte of a varint."""


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> bytes:
    return _pack_checksum(_masked(crc32c(data)))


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
    return framed(event_pb2.Event(**fields).SerializeToString())


def framed(data: bytes) -> bytes:
    return b"".join((_length_header(len(data)), data, _checksum(data)))


class ScalarTemplate:
    """An event with a fixed list of tags. Many steps' records are filled in at once, as rows of an array."""

    def __init__(self, tags: Iterable[str]) -> None:
        values, ends = bytearray(), []
        for tag in tags:
            encoded = tag.encode()
            field = b"\x0a" + _varint(len(encoded)) + encoded + _SIMPLE_VALUE
            values += b"\x0a" + _varint(len(field)) + field
            ends.append(len(values))
        self._summary = b"\x2a" + _varint(len(values)) + values
        self._from_the_end = array("q", [end - len(values) - 4 for end in ends])
        """Where each value is, counted back from the summary's end."""

    def records(self, rows: Sequence[Row]) -> list[bytes]:
        """Returns a record for each row. All rows must have the layout whose names the tags stand for."""
        if self._are_few(rows):
            return list(map(self._record, rows))
        buffer = self._filled(rows)
        records: list[bytes] = np.frombuffer(buffer, f"V{len(buffer) // len(rows)}").tolist()
        return records

    def joined(self, rows: Sequence[Row]) -> bytes:
        """The same, in one piece."""
        return b"".join(map(self._record, rows)) if self._are_few(rows) else bytes(self._filled(rows))

    def _are_few(self, rows: Sequence[Row]) -> bool:
        return len(rows) * (len(self._from_the_end) + _OVERHEAD_IN_VALUES) < _WORTH_AN_ARRAY

    def _filled(self, rows: Sequence[Row]) -> bytearray:
        steps = [row.step for row in rows]
        step_size = len(_varint(max(steps)))  # Shorter steps are padded, which protobuf allows.
        data = b"\x09" + bytes(8) + b"\x10" + bytes(step_size) + self._summary
        blank = _length_header(len(data)) + data + bytes(4)
        buffer, count, size = bytearray(blank) * len(rows), len(rows), len(blank)

        def field(dtype: str, start: int, places: int = 1) -> NDArray[Any]:
            """Returns a view of every record, with an item at each of `places` byte offsets from `start`."""
            return np.ndarray((count, places), dtype, buffer, start, (size, 1))

        field("<f8", 13)[:, 0] = [row.time for row in rows]
        digits = np.array(steps, np.int64)[:, None] >> _SHIFTS[:step_size] & 0x7F
        field("u1", 22, step_size)[:] = digits | _CONTINUES[-step_size:]
        with np.errstate(all="ignore"):
            values = rows[0].layout.floats(b"".join([row.data for row in rows]))
            field("<f4", 0, size - 3)[:, np.add(self._from_the_end, size - 4)] = values
        checksums = np.array(list(map(crc32c, field(f"V{size - 16}", 12)[:, 0].tolist())), np.uint32)
        field("<u4", size - 4)[:, 0] = _masked(checksums)
        return buffer

    def _record(self, row: Row) -> bytes:
        data = bytearray(b"\x09" + _pack_time(row.time) + b"\x10" + _varint(row.step) + self._summary)
        floats, size = array("f", row.layout.unpack(row.data)).tobytes(), len(data)
        for index, place in enumerate(self._from_the_end):
            data[size + place : size + place + 4] = floats[4 * index : 4 * index + 4]
        return framed(bytes(data))


def version_record() -> bytes:
    return _record(wall_time=time.time(), file_version="brain.Event:2")


def start_record(step: int) -> bytes:
    """Makes TensorBoard's Python loader forget what it read from this run's earlier files."""
    return _record(wall_time=time.time(), step=step, session_log={"status": event_pb2.SessionLog.START})


def summary_record(wall_time: float, step: int, tag: str, value: Mapping[str, Any]) -> bytes:
    """Makes a record of a value from `text_value`, or from one of the like functions below."""
    return _record(wall_time=wall_time, step=step, summary={"value": [{"tag": tag, **value}]})


def text_value(text: str, markdown: bool) -> dict[str, Any]:
    if not markdown:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        text = f"{fence}\n{text}\n{fence}"
    tensor = {"dtype": "DT_STRING", "string_val": [text.encode()], "tensor_shape": {"dim": [{"size": 1}]}}
    return {"metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def image_value(encoded: bytes, width: int, height: int) -> dict[str, Any]:
    return {"image": {"height": height, "width": width, "colorspace": 3, "encoded_image_string": encoded}}


def audio_value(wav: bytes, sample_rate: int) -> dict[str, Any]:
    return {"audio": {"sample_rate": sample_rate, "encoded_audio_string": wav, "content_type": "audio/wav"}}


def histogram_value(bins: Bins) -> dict[str, Any]:
    histogram = {
        "min": bins.edges[0],
        "max": bins.edges[-1],
        "num": sum(bins.counts),
        "sum": bins.sum,
        "sum_squares": bins.sum_of_squares,
        "bucket_limit": bins.edges[1:],
        "bucket": bins.counts,
    }
    return {"histo": histogram}


def table_value(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> dict[str, Any]:
    """Builds a table whose cells' punctuation is escaped, so that none is read as Markdown or HTML."""

    def cell(value: object) -> str:
        text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
        return re.sub(r"[^\w ]|_", lambda mark: "<br>" if mark[0] == "\n" else f"&#{ord(mark[0])};", text)

    lines = [list(map(cell, columns)), ["---"] * len(columns), *(list(map(cell, row)) for row in rows)]
    return text_value("\n".join(f"| {' | '.join(line)} |" for line in lines), markdown=True)


def hparams_record(trial: str, hparams: Mapping[str, Any]) -> bytes:
    wall_time = time.time()
    # Without a name of its own, a run would be merged with any other that has equal hparams.
    start = plugin_data_pb2.SessionStartInfo(group_name=trial, start_time_secs=wall_time)
    for name, value in flattened(hparams).items():
        if isinstance(value, bool):
            start.hparams[name].bool_value = value
        elif (isinstance(value, int) and abs(value) <= 2**53) or (
            isinstance(value, float) and math.isfinite(value)
        ):
            start.hparams[name].number_value = value
        elif isinstance(value, list | dict):
            start.hparams[name].string_value = json.dumps(value, ensure_ascii=False)
        else:
            start.hparams[name].string_value = str(value)
    content = plugin_data_pb2.HParamsPluginData(session_start_info=start)
    summary = {"metadata": metadata.create_summary_metadata(content), "tensor": metadata.NULL_TENSOR}
    return summary_record(wall_time, 0, metadata.SESSION_START_INFO_TAG, summary)
