import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from busylog.capture.checks import checked_name
from busylog.capture.kinds.base import Capture, Fields, Named, declare, existing_file
from busylog.errors import EventError


class File(Named, kw_only=True):
    """The path of a checkpoint or other file, for W&B to keep as an artifact.

    It is not copied. Subscribers get its `Path`, or None if it has changed since.
    """

    kind: str = "file"
    aliases: Sequence[str] = ()


class _Stored(Fields):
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


@declare(File, _Stored)
def take(event: File, capture: Capture) -> None:
    name, aliases = capture.name, [event.aliases] if isinstance(event.aliases, str) else event.aliases
    if (path := existing_file(name, event.data)) is None or not isinstance(aliases, Sequence):
        raise EventError(f"the file {name!r} needs a path, and aliases that are a list of names")
    found, kind = path.stat(), checked_name(event.kind, "a kind")
    aliases = [checked_name(alias, "an alias") for alias in aliases]
    capture.put(_Stored(name, os.fsencode(path), found.st_size, found.st_mtime_ns, kind, aliases))
