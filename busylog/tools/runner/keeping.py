"""Learns which runs the command opens, and keeps its output in their folders."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from busylog._base.text import printable
from busylog.journal.format import FILE_NAME, UNREADABLE
from busylog.journal.lock import holder
from busylog.output.parent import Notice
from busylog.output.transcript import Transcript

OUTPUT_FILE = "output.log"
_MOST_EARLY_LINES = 2000


def folder_of(notice: Notice) -> Path:
    return Path(os.fsdecode(notice.folder))


def is_open(notice: Notice) -> bool:
    with suppress(OSError):
        return holder(folder_of(notice) / FILE_NAME) == "owner"
    return False


class Keeper:
    def __init__(self, notices: Path) -> None:
        self.transcript = Transcript()
        self.latest: dict[bytes, Notice] = {}
        """The newest attempt in each folder."""
        self.present: set[bytes] = set()
        """The folders that get the output. A run that has closed goes on getting it until another opens."""
        self._notices, self._read = notices, 0
        self._lines: deque[str] = deque(maxlen=_MOST_EARLY_LINES)

    def keep(self, *, is_last: bool = False) -> None:
        self._hear()
        lines = [printable(line, keep="\t") + "\n" for _, line in self.transcript.new_lines(is_last=is_last)]
        if not self.present:
            self._lines += lines
            return
        if not (text := "".join([*self._lines, *lines])):
            return
        self._lines.clear()
        for folder in self.present:
            with suppress(OSError), open(folder_of(self.latest[folder]) / OUTPUT_FILE, "ab") as file:
                file.write(text.encode())

    def _hear(self) -> None:
        with suppress(OSError, *UNREADABLE), self._notices.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._read += len(line)
                self._note(msgspec.json.decode(line, type=Notice))

    def _note(self, notice: Notice) -> None:
        if not notice.is_closed_by_the_exit:
            self.present = {each for each in self.present if is_open(self.latest[each])} | {notice.folder}
        self.latest[notice.folder] = notice
