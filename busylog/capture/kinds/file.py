import filecmp
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from busylog.capture.checks import checked_name
from busylog.capture.entries import Destination
from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.errors import EventError
from busylog.journal.format import IN_TRANSIT


class File(Named, kw_only=True):
    """A checkpoint or other file, for W&B or MLflow to keep as an artifact.

    It counts as it is at `emit`. The run keeps a copy of a file of up to 32 MiB. A larger one is copied in
    the background, and only until the subscribers have it. It may be removed or replaced meanwhile, but to
    write into it then is a problem in the report.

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
        data: The `Path` of the file or of its copy, or None if it has changed and there is no copy.
        kind: As given.
        aliases: As given.
    """

    kind: str = "file"
    aliases: Sequence[str] = ()


class _Stored(Fields):
    has_files = True
    name: str
    path: bytes
    size: int
    modified_ns: int
    kind: str
    aliases: list[str]

    def restored(self, file: Path) -> dict[str, Any]:
        """Subscribers get the copy, as the script may change its own file while they read it."""
        return self._with(self._copy_in(file) or self._original())

    def read_back(self, file: Path) -> dict[str, Any]:
        copy, original = self._copy_in(file), self._original()
        is_outdated = original is None or (copy and not filecmp.cmp(copy, original, shallow=False))
        return self._with(copy if is_outdated else original)

    def _with(self, path: Path | None) -> dict[str, Any]:
        return {"name": self.name, "data": path, "kind": self.kind, "aliases": self.aliases}

    def _copy_in(self, folder: Path) -> Path | None:
        copy = folder / Path(os.fsdecode(self.path)).name
        return copy if os.path.isfile(copy) else None

    def _original(self) -> Path | None:
        """It is given only if it is unchanged, so a stranger's journal can't name our files."""
        try:
            found = os.stat(self.path)
        except (OSError, ValueError):
            return None
        is_unchanged = (found.st_size, found.st_mtime_ns) == (self.size, self.modified_ns)
        return Path(os.fsdecode(self.path)) if is_unchanged else None


@declare(File, _Stored)
def take(event: File, capture: Capture) -> None:
    name, aliases = capture.name, [event.aliases] if isinstance(event.aliases, str) else event.aliases
    if (file := capture.file(event.data)) is None or not isinstance(aliases, Sequence):
        raise EventError(f"the file {name!r} needs a path, and aliases that are a list of names")
    kind = checked_name(event.kind, "a kind")
    aliases = [checked_name(alias, "an alias") for alias in aliases]

    def store(folder: Path, to: Destination) -> None:
        if file.is_small or issubclass(File, to.sent_away):
            file.write_to(folder / file.path.name)

    fields = _Stored(name, os.fsencode(file.path), *file.version, kind, aliases)
    capture.put_media(fields, "" if file.is_small else IN_TRANSIT, store)
