"""The stored fields of each built-in kind of event but metrics."""

import os
from pathlib import Path
from typing import Any

import msgspec

from busylog import events
from busylog.events import Bins, Event

MAX_TABLE_CELLS = 200_000


class Fields(msgspec.Struct):
    def restored(self, file: Path) -> dict[str, Any]:
        """The event's own fields. `file` is the one that the record names."""
        return msgspec.structs.asdict(self)


class _InFile(Fields):
    def restored(self, file: Path) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "data": file}


class TextFields(Fields):
    name: str
    data: str
    markdown: bool = False


class LogFields(Fields):
    message: str
    level: int
    logger: str = ""
    file: str = ""
    line: int = 0
    function: str = ""
    shown: bool | None = None
    format: str = ""


class AlertFields(Fields):
    title: str
    text: str
    level: events.AlertLevel


class ProgressFields(Fields):
    phase: str
    step: int
    total: int | None
    epoch: int | None
    values: dict[str, int | float | str]
    suffix: str
    done: bool


class HParamsFields(Fields):
    values: dict[str, Any]
    name: str | None = None
    metrics: dict[str, int | float] | None = None


class TableFields(Fields):
    name: str
    data: list[list[Any]]
    columns: list[str]


class HistogramFields(Fields):
    name: str
    data: Bins
    bins: int


class TensorBoardFields(Fields):
    data: bytes


class VideoFields(_InFile):
    name: str
    fps: float


class AudioFields(_InFile):
    name: str
    sample_rate: int | None


class ImageFields(Fields):
    name: str
    caption: list[str] | None

    def restored(self, file: Path) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "data": self.files(file)}

    def files(self, first: Path) -> list[Path]:
        return [
            first,
            *(first.parent / f"{first.stem}-{index}.png" for index in range(1, len(self.caption or "1"))),
        ]


class FileFields(Fields):
    name: str
    path: bytes
    size: int
    modified_ns: int
    kind: str
    aliases: list[str]

    def restored(self, file: Path) -> dict[str, Any]:
        """Only the very file that was emitted has a path, so a stranger's run can't name one of ours."""
        path: Path | None = Path(os.fsdecode(self.path))
        try:
            found = os.stat(self.path)
            path = path if (found.st_size, found.st_mtime_ns) == (self.size, self.modified_ns) else None
        except (OSError, ValueError):
            path = None
        return {"name": self.name, "data": path, "kind": self.kind, "aliases": self.aliases}


KINDS: dict[str, tuple[type[Event], type[Fields]]] = {
    "Alert": (events.Alert, AlertFields),
    "Audio": (events.Audio, AudioFields),
    "File": (events.File, FileFields),
    "Histogram": (events.Histogram, HistogramFields),
    "HParams": (events.HParams, HParamsFields),
    "Image": (events.Image, ImageFields),
    "Log": (events.Log, LogFields),
    "Progress": (events.Progress, ProgressFields),
    "Table": (events.Table, TableFields),
    "TensorBoardRecord": (events.TensorBoardRecord, TensorBoardFields),
    "Text": (events.Text, TextFields),
    "Video": (events.Video, VideoFields),
}
