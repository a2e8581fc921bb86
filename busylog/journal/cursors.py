"""How far each subscriber has got, kept beside the journal."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec

from busylog._base import files

_FOLDER = "cursors"


class Cursor(msgspec.Struct):
    position: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    """The subscriber has flushed everything before this."""
    closed: bool = False
    state: dict[Any, Any] = {}
    set_aside: list[Annotated[int, msgspec.Meta(ge=0, le=2**62)]] = []
    """The earlier positions whose events the subscriber has not received."""
    split_id: str | None = None
    """The id of the run that it has been writing, if that run replaced another in the folder."""


def path_of(run_dir: Path, name: str) -> Path:
    return run_dir / _FOLDER / f"{quote(name, safe='')}.cursor"


def load(path: Path) -> Cursor | None:
    """Returns None if the cursor can't be read, so that its subscriber gets its events again."""
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Cursor)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def store(path: Path, cursor: Cursor) -> None:
    encoded = msgspec.msgpack.encode(cursor)
    if not path.exists() or path.read_bytes() != encoded:
        with files.replacing(path) as scratch:
            scratch.write_bytes(encoded)


def remove_all(run_dir: Path) -> None:
    for path in (run_dir / _FOLDER).glob("*.cursor"):
        path.unlink()


def furthest(run_dir: Path) -> int:
    stored = map(load, (run_dir / _FOLDER).glob("*.cursor"))
    return max((cursor.position for cursor in stored if cursor), default=0)
