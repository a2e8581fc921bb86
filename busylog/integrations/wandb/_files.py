"""Files for W&B. They are put in the run's folder, from where the subscriber sends them."""

import glob
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from busylog import EventError

SMALL_BYTES = 32 << 20
"""A file up to this size is quick enough to read on the caller's thread."""


def temporary_folder(owner: object) -> Path:
    """It goes when its owner does."""
    folder = tempfile.mkdtemp(prefix="busylog-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def checked_pattern(given: str | os.PathLike[str], base: str | os.PathLike[str] | None) -> tuple[str, Path]:
    """The pattern as seen from its base, and the base. An absolute one keeps its last folder, as in W&B."""
    pattern = Path(os.path.abspath(given))
    base = Path(os.path.abspath(base or (pattern.parent.parent if os.path.isabs(given) else ".")))
    if not pattern.is_relative_to(base):
        raise EventError(f"{given} doesn't lie under {base}: pass a base_path that holds it")
    return str(pattern.relative_to(base)), base


def link_matches(pattern: str, base: Path, into: Path, *, is_snapshot: bool = False) -> list[str]:
    """A hard link takes no time or room, and keeps a file that the script goes on to delete.

    It follows a change in place, so a snapshot copies small files.
    """
    linked = []
    for match in (base / name for name in glob.glob(pattern, root_dir=base, recursive=True)):
        for path in sorted(match.rglob("*")) if match.is_dir() else [match]:
            if path.resolve().is_relative_to(into.resolve()):  # Everything there is sent anyway.
                linked.append(str(path))
            elif path.is_file():
                with suppress(FileNotFoundError):  # The script may be replacing it just now.
                    target = into / path.relative_to(base)
                    is_copied = is_snapshot and path.stat().st_size <= SMALL_BYTES
                    linked.append(str(_link(path.resolve(), target, into.parent, is_copied)))
    return linked


def _link(source: Path, target: Path, beside: Path, is_copied: bool) -> Path:
    if is_copied or not (target.exists() and _version(target) == _version(source)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=beside) as scratch:
            new = Path(scratch, "new")
            if not is_copied:
                with suppress(OSError):  # It is on another file system.
                    new.hardlink_to(source)
            if not new.exists():
                shutil.copy2(source, new)
            new.replace(target)
    return target


def _version(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns
