import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from busylog.capture.checks import checked_name
from busylog.capture.kinds.base import Capture, Fields, Named, declare, existing_file
from busylog.errors import EventError


class File(Named, kw_only=True):
    """A checkpoint or other file, for W&B or MLflow to keep as an artifact.

    The run keeps no copy, so flush before you change or remove the file.

    Args:
        name: The artifact's name.
        data: The file's path.
        step: By default the last one given on the axis.
        axis: The counter that `step` is on.
        prefix: Goes before the name, with a slash.
        kind: The artifact's type in W&B, such as "model".
        aliases: Names for this version in W&B, beside "latest".

    Read back:
        name: The full name, with its prefix.
        step: The step, filled in.
        axis: The step's axis.
        data: The file's `Path`, or None if it has changed since.
        kind: As given.
        aliases: As given.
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
        """The path is given only if the file is unchanged, so a stranger's journal can't name our files."""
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
