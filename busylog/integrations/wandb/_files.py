"""Files for W&B. They are put in the run's folder, from where the subscriber sends them."""

import filecmp
import glob
import os
import re
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from busylog import EventError
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._uncovered import not_covered, refuse_any
from busylog.subscribers import WandBCall

SMALL_BYTES = 32 << 20
"""A file up to this size is quick enough to read on the caller's thread."""


class Artifact:
    """Files for `log_artifact`. Each is copied when it is added, as in the SDK, so it may change after.

    Args:
        name: Letters, digits, dashes, underscores and dots.
        type: Such as "model" or "dataset".
        description: Shown in W&B.
        metadata: Plain data, shown in W&B.
        **others: The SDK's other options raise `NotCoveredError`.
    """

    def __init__(
        self,
        name: str,
        type: str,
        description: str | None = None,
        metadata: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        refuse_any(others, "an Artifact's ")
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
            raise EventError(f"an artifact's name takes letters, digits, dashes, _ and dots, unlike {name!r}")
        self.name, self.type, self.description = name, type, description
        self.metadata = copied(metadata or {})
        self._copies: Path | None = temporary_folder(self, staging[-1] if staging else None)

    def add_file(self, local_path: str | os.PathLike[str], name: str | None = None, **others: Any) -> None:
        """Adds a file.

        Args:
            local_path: The file.
            name: Its path in the artifact, by default its own name.
            **others: `overwrite=True` replaces a file of that name. The SDK's other options have no effect.
        """
        target = self._place(name or Path(local_path).name)
        if (
            target.exists()
            and not others.get("overwrite")
            and not filecmp.cmp(local_path, target, shallow=False)
        ):
            raise EventError(f"the artifact {self.name!r} has another {target.name} already: pass name=")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(local_path, target)

    def add_dir(self, local_path: str | os.PathLike[str], name: str | None = None, **others: Any) -> None:
        """Adds all the files under a folder.

        Args:
            local_path: The folder.
            name: Its path in the artifact, by default the top.
            **others: The SDK's options for its cache, which have no effect.
        """
        walk = os.walk(local_path, onerror=_raise, followlinks=True)
        # Listed first, as the folder may hold the run's own, and so the copies.
        for path in [Path(folder, file) for folder, _, files in walk for file in files]:
            self.add_file(path, str(Path(name or "", path.relative_to(local_path))))

    def __getattr__(self, name: str) -> Any:
        raise not_covered(name, "Artifact.")

    def _place(self, name: str) -> Path:
        if self._copies is None:
            raise EventError(f"the artifact {self.name!r} has been logged: build another for a new version")
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise EventError(f"a file's name must lie inside its artifact, unlike {name!r}")
        return self._copies / name

    def _hand_over(self, folder: Path | None, aliases: Any, tags: Any) -> WandBCall:
        aliases, tags = ([each] if isinstance(each, str) else list(each or ()) for each in (aliases, tags))
        for given, form, rule in (
            (aliases, "[^/:]+", "no / or :"),
            (tags, r"[-\w]+( +[-\w]+)*", "only words and dashes"),
        ):
            if bad := [each for each in given if not (isinstance(each, str) and re.fullmatch(form, each))]:
                raise EventError(f"W&B can't take {bad[0]!r} for an artifact: it must be text with {rule}")
        token, copies, self._copies = token_hex(8), self._place(""), None
        if folder is not None:
            (folder / "artifacts").mkdir(exist_ok=True)
            shutil.move(copies, folder / "artifacts" / token)
        described = {name: getattr(self, name) for name in ("name", "type", "description", "metadata")}
        return WandBCall("log_artifact", {"folder": token, "aliases": aliases, "tags": tags, **described})


staging: list[Path] = []
"""The folders of open runs. A checkpoint may not fit in the temporary folder, so it is copied there."""


def temporary_folder(owner: object, inside: Path | None = None) -> Path:
    """It goes when its owner does."""
    folder = tempfile.mkdtemp(prefix="busylog-", dir=inside)
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _raise(error: OSError) -> None:
    raise error


def checked_pattern(given: str | os.PathLike[str], base: str | os.PathLike[str] | None) -> tuple[str, Path]:
    """The pattern as seen from its base, and the base. An absolute one keeps its last folder, as in W&B."""
    if "://" in os.fspath(given):
        raise not_covered("saving a URL")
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
