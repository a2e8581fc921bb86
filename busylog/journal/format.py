"""The bytes of a journal: a file header, then checksummed frames."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from google_crc32c import value as crc32c

from busylog.journal.layouts import Layout
from busylog.journal.legacy import Scalars
from busylog.journal.records import Data, Note, Record, Rewound, Row, Taken

FILE_NAME = "journal.busylog"
MEDIA_FOLDER, GUESTS_FOLDER, FILES_FOLDER, ARTIFACTS_FOLDER = "media", "guests", "files", "artifacts"
IN_TRANSIT = ".in-transit"
"""The suffix of a folder in the media folder that is kept only until the subscribers have its file."""
VERSION = 3

FILE_MAGIC = b"BUSYLOG\n"
FRAME_MAGIC = b"\xb5\x1c\x9e\xf0"
FRAME_FIELDS = struct.Struct("<4sBQIII")
"""The magic, the kind, the first position, the count of positions, the payload's length and its checksum."""
FRAME_HEADER_SIZE = FRAME_FIELDS.size + 4

EVENTS, NOTE, DECLARATION, STRETCH = range(4)
"""The kinds of frame. A stretch declares its own layouts, so reading can begin at the start of any."""

STRETCH_BYTES, _LONGEST_STRETCH_BYTES = 1 << 17, 16 << 20
_STRETCH_OVER_DECLARATIONS = 32
_NO_LAYOUTS: Mapping[int, Layout] = {}


class Frame(msgspec.Struct, gc=False):
    """A frame covers the positions from `first` up to `end`. Only events and rewinds take up positions."""

    kind: int
    first: int
    end: int
    payload: bytes = b""
    layouts: Mapping[int, Layout] = msgspec.field(default_factory=lambda: _NO_LAYOUTS)
    """Layouts by id, including every one that this frame's rows use."""
    taken: Taken | None = None
    """The guests' cursors that the frame ends with, if any. `records_of` sets this field."""


def sealed(data: bytes) -> bytes:
    return data + struct.pack("<I", crc32c(data))


SEALED = crc32c(sealed(b""))
"""The checksum of whatever `sealed` returns, which is the same for all data."""


def file_header(version: int = VERSION) -> bytes:
    return sealed(FILE_MAGIC + version.to_bytes(4, "little"))


FILE_HEADER_SIZE = len(file_header())


def parse_version(header: bytes) -> int | None:
    version = int.from_bytes(header[len(FILE_MAGIC) : -4], "little")
    return version if header == file_header(version) else None


def frame_bytes(frame: Frame) -> bytes:
    count, payload = frame.end - frame.first, frame.payload
    fields = FRAME_FIELDS.pack(FRAME_MAGIC, frame.kind, frame.first, count, len(payload), crc32c(payload))
    return sealed(fields) + payload


class Declarer:
    """Cuts a journal into stretches, and declares in each the layouts that it uses.

    A layout is declared before its first two frames, so that one damaged declaration costs one frame at most.
    """

    def __init__(self) -> None:
        self._start, self._repeated_bytes = -_LONGEST_STRETCH_BYTES, 0
        self._times_declared: dict[int, int] = {}

    def placed(self, frames: Iterable[Frame], offset: int) -> Iterator[tuple[Frame, bytes]]:
        """Yields each frame with its bytes, after any stretch start and declarations that it needs."""
        for frame in frames:
            for each in (*self._before(frame, offset), frame):
                offset += len(chunk := frame_bytes(each))
                yield each, chunk

    def _before(self, frame: Frame, offset: int) -> Iterator[Frame]:
        length = min(_STRETCH_OVER_DECLARATIONS * self._repeated_bytes, _LONGEST_STRETCH_BYTES)
        if offset - self._start >= max(length, STRETCH_BYTES):
            self._start, self._repeated_bytes, self._times_declared = offset, 0, {}
            yield Frame(STRETCH, frame.first, frame.first)
        for id, layout in frame.layouts.items():
            if (times := self._times_declared.get(id, 0)) < 2:
                self._times_declared[id] = times + 1
                self._repeated_bytes += times * (FRAME_HEADER_SIZE + len(layout.declaration))
                yield Frame(DECLARATION, frame.first, frame.first, layout.declaration)


UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
decode_note = msgspec.msgpack.Decoder(Note).decode
_decode_records = msgspec.msgpack.Decoder(list[Row | Data | Scalars | Taken]).decode
_encode_records = msgspec.msgpack.Encoder(enc_hook=attrgetter("id")).encode
_encode_note = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode


def records_frame(first: int, records: Sequence[Record], taken: Taken | None = None) -> Frame:
    used = {record.layout: None for record in records if type(record) is Row}
    layouts = {layout.id: layout for layout in used}
    return Frame(
        EVENTS, first, first + len(records), _encode_records([*records, taken] if taken else records), layouts
    )


def note_frame(position: int, note: Note) -> Frame:
    return Frame(NOTE, position, position + isinstance(note, Rewound), _encode_note(note))


def records_of(frame: Frame) -> list[Record] | None:
    """Decodes a frame of events. Returns None if any part of it can't be read."""
    try:
        records: list[Any] = _decode_records(frame.payload)
        if records and type(records[-1]) is Taken:
            frame.taken = records.pop()
        has_scalars, layouts = False, frame.layouts
        for record in records:
            if type(record) is Row:
                record.layout = layout = layouts[record.layout]  # type: ignore[index]
                if len(record.data) != layout.size:
                    return None
            elif type(record) is Taken:
                return None
            elif type(record) is Scalars:
                has_scalars = True
        if has_scalars:
            records = [each.as_row() if type(each) is Scalars else each for each in records]
    except (*UNREADABLE, KeyError, TypeError):
        return None
    return records if len(records) == frame.end - frame.first else None
