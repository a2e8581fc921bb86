"""Reads the files that the SDK keeps of an offline run, to find how far they got before a kill."""

import glob
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

_BLOCK_BYTES = 32 << 10
_CHUNK = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


def rows_kept(run: Any) -> int:
    """One more than the highest row in the files of an offline run's earlier attempts."""
    own = Path(run.settings.sync_file)
    files = own.parent.parent.glob(f"offline-run-*/{glob.escape(own.name)}")
    return max((_rows_in(path) for path in files if path != own), default=0)


def _rows_in(path: Path) -> int:
    """The file is a row of blocks of one size, so its end can be read without the rest."""
    with path.open("rb") as file:
        start, length = file.seek(0, os.SEEK_END), _BLOCK_BYTES
        while start:
            start, length = max(start - length, 0) // _BLOCK_BYTES * _BLOCK_BYTES, length * 4
            file.seek(start)
            records = _records_in(file.read(), 0 if start else _CHUNK.size)
            if rows := [each.history.step.num for each in records if each.HasField("history")]:
                return int(max(rows)) + 1
    return 0


def _records_in(blocks: bytes, offset: int) -> Iterator[Any]:
    """A record is one chunk, or several that span blocks. One that lacks its start or its end is skipped."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    parts: list[bytes] = []
    while offset + _CHUNK.size <= len(blocks):
        if (left := _BLOCK_BYTES - offset % _BLOCK_BYTES) < _CHUNK.size:
            offset += left
            continue
        checksum, length, kind = _CHUNK.unpack_from(blocks, offset)
        data = blocks[offset + _CHUNK.size : (offset := offset + _CHUNK.size + length)]
        if checksum != crc32(bytes([kind]) + data):
            return
        parts = [data] if kind in (_WHOLE, _FIRST) else parts and [*parts, data]
        if parts and kind in (_WHOLE, _LAST):
            yield Record.FromString(b"".join(parts))
