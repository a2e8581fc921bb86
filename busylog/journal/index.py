"""Keeps a journal's outline and summary in a file beside it, so that only the journal's end has to be read.

The file is disposable. It is believed only if it is whole and still fits the journal, and whoever finds it
far behind, the owner or a reader, replaces it if the folder allows.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

import msgspec
from google_crc32c import value as crc32c

from busylog.journal import format
from busylog.journal.outline import Outline
from busylog.journal.reader import OnDamage, check_version, ignore

if TYPE_CHECKING:
    from busylog.journal.summary import Summary

FILE_NAME = "journal.index"
WORTH_STORING_BYTES = 1 << 20
"""The index is stored again once it is this many bytes behind the journal."""

_MAGIC = b"BUSYLOG INDEX 5\n"
_SAMPLE_BYTES = 1 << 14


class _Contents(msgspec.Struct):
    outline: Outline = msgspec.field(default_factory=Outline)
    sample: int = 0
    """The checksum of the first and last bytes of the journal that the index covers."""
    seen: tuple[int, int] = (0, 0)
    """The journal's size and mtime. A new mtime with the same size means the file was edited."""
    summary: bytes | None = b""
    """The summary stays encoded, as few need it. It may lag the outline, and is None with too many names."""


class Index:
    """A journal's index. Each call catches up with the journal, and returns objects the caller may change."""

    def __init__(
        self, journal: Path, on_damage: OnDamage = ignore, warn: Callable[[str], None] = lambda text: None
    ) -> None:
        self._journal, self._path = journal, journal.with_name(FILE_NAME)
        self._on_damage, self._warn = on_damage, warn
        self._encoded = b""
        self.stored_up_to = 0
        """How many of the journal's bytes the index file covers."""

    def outline(self) -> Outline:
        with self._caught_up() as contents:
            contents.outline.catch_up(self._journal)
        self._keep(contents, contents.outline.size - self.stored_up_to >= WORTH_STORING_BYTES)
        return contents.outline

    def summary(self) -> tuple[Outline, Summary | None]:
        """The summary is None for a run with too many names."""
        contents, summary, read = self._summarised()
        self._keep(contents, read >= WORTH_STORING_BYTES)
        return contents.outline, summary

    def update(self, is_wanted: Callable[[], bool]) -> int:
        """Catches up, and stores the index if `is_wanted()` still holds. Returns its size in bytes."""
        self._keep(self._summarised()[0], is_wanted())
        return len(self._encoded)

    def forget(self) -> None:
        """Discards the index. A reader calls this on finding damage that the index doesn't list."""
        self._encoded = b""
        with suppress(OSError):
            self._path.unlink()

    def unfinished(self) -> Iterator[Path]:
        return self._path.parent.glob(f".{FILE_NAME}.*.part")

    @contextmanager
    def _caught_up(self) -> Iterator[_Contents]:
        """Yields the known contents, or empty ones if they no longer fit the journal, to be updated."""
        with self._journal.open("rb", buffering=0) as file:
            status = os.fstat(descriptor := file.fileno())
            if status.st_size >= format.FILE_HEADER_SIZE:
                check_version(self._journal, descriptor, self._on_damage)
            seen = (status.st_size, status.st_mtime_ns)

            def if_it_fits(contents: _Contents | None) -> _Contents | None:
                if contents is None or contents.outline.size > seen[0]:
                    return None
                is_untouched = contents.seen == seen or contents.seen[0] != seen[0]
                return contents if is_untouched and contents.sample == _sample(descriptor, contents) else None

            if (contents := if_it_fits(_decoded(self._encoded))) is None:
                contents = if_it_fits(self._load()) or _Contents()
                self.stored_up_to = contents.outline.size
            yield contents
            contents.sample, contents.seen = _sample(descriptor, contents), seen
        for span in contents.outline.damage:
            self._on_damage(*span)

    def _summarised(self) -> tuple[_Contents, Summary | None, int]:
        """Returns the updated contents, the summary, and roughly how many bytes had to be read."""
        from busylog.journal.summary import Summary

        with self._caught_up() as contents:
            outline, summary = contents.outline, Summary()
            if contents.summary is None:
                outline.catch_up(self._journal)
                return contents, None, outline.size - self.stored_up_to
            with suppress(*format.UNREADABLE):
                summary = msgspec.msgpack.decode(contents.summary, type=Summary)
            start = outline.offset_before(summary.end)
            # If the summary is level with the outline, one pass over the journal updates both.
            outline.catch_up(self._journal, summary.add if summary.end == outline.end else None)
            summary.catch_up(self._journal, outline, self._on_damage)
        contents.summary = None if summary.is_too_wide else msgspec.msgpack.encode(summary)
        return contents, None if summary.is_too_wide else summary, outline.size - start

    def _load(self) -> _Contents | None:
        try:
            data = self._path.read_bytes() if self._path.is_file() else None
        except OSError:
            return None
        if data is not None and crc32c(data) != format.SEALED:
            self._warn(f"{self._path} is damaged, so the journal was read instead. Nothing is lost")
            return None
        return _decoded(data or b"")

    def _keep(self, contents: _Contents, on_disk: bool) -> None:
        self._encoded = format.sealed(_MAGIC + msgspec.msgpack.encode(contents))
        if not on_disk:
            return
        # Other processes may be storing the index too.
        scratch = self._path.with_name(f".{FILE_NAME}.{token_hex(4)}.part")
        with suppress(OSError):
            try:
                scratch.write_bytes(self._encoded)
                scratch.replace(self._path)
                self.stored_up_to = contents.outline.size
            finally:
                scratch.unlink(missing_ok=True)


def _decoded(data: bytes) -> _Contents | None:
    with suppress(*format.UNREADABLE):
        if data.startswith(_MAGIC):
            return msgspec.msgpack.decode(memoryview(data)[len(_MAGIC) : -4], type=_Contents)
    return None


def _sample(descriptor: int, contents: _Contents) -> int:
    """Checksums both ends of the indexed bytes, without the file's header, which a migration changes."""
    first, stop = format.FILE_HEADER_SIZE, contents.outline.size
    length = max(min(_SAMPLE_BYTES, stop - first), 0)
    return zlib.crc32(os.pread(descriptor, length, first) + os.pread(descriptor, length, stop - length))
