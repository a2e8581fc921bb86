"""The bytes of a journal: a file header, then checksummed frames."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from google_crc32c import value as crc32c

from busylog.journal.records import Note, Record, Rewound

FILE_NAME = "journal.busylog"
MEDIA_FOLDER = "media"
VERSION = 1

FILE_MAGIC = b"BUSYLOG\n"
FRAME_MAGIC = b"\xb5\x1c\x9e\xf0"
_FRAME_FIELDS = struct.Struct("<4sBQIII")
FRAME_HEADER_SIZE = _FRAME_FIELDS.size + 4


class Frame(NamedTuple):
    """A batch of events at positions `first` to `end`, or one note. Only a rewind's note takes a position."""

    is_note: bool
    first: int
    end: int
    payload: bytes


class FrameHeader(NamedTuple):
    is_note: bool
    first: int
    end: int
    length: int
    checksum: int


def _sealed(data: bytes) -> bytes:
    return data + struct.pack("<I", crc32c(data))


def file_header(version: int = VERSION) -> bytes:
    return _sealed(FILE_MAGIC + version.to_bytes(4, "little"))


FILE_HEADER_SIZE = len(file_header())


def parse_version(header: bytes) -> int | None:
    version = int.from_bytes(header[len(FILE_MAGIC) : -4], "little")
    return version if header == file_header(version) else None


def frame_bytes(frame: Frame) -> bytes:
    count, payload = frame.end - frame.first, frame.payload
    fields = _FRAME_FIELDS.pack(FRAME_MAGIC, frame.is_note, frame.first, count, len(payload), crc32c(payload))
    return _sealed(fields) + payload


def parse_frame_header(data: bytes) -> FrameHeader | None:
    if len(data) != FRAME_HEADER_SIZE or not data.startswith(FRAME_MAGIC) or _sealed(data[:-4]) != data:
        return None
    _, is_note, first, count, length, checksum = _FRAME_FIELDS.unpack_from(data)
    return FrameHeader(bool(is_note), first, first + count, length, checksum)


# Names may be of a subclass of str, such as NumPy's: `emit` spends no time on converting them.
_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
decode_records = msgspec.msgpack.Decoder(list[Record]).decode
decode_note = msgspec.msgpack.Decoder(Note).decode


def records_frame(first: int, records: Sequence[Record]) -> Frame:
    return Frame(False, first, first + len(records), _encode(records))


def note_frame(position: int, note: Note) -> Frame:
    return Frame(True, position, position + isinstance(note, Rewound), _encode(note))
