"""Saves a copy of a logged config in the run's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from busylog._base import files

_MARK = b"# The config of this run, as busylog was given it.\n"


def saver_for(data: Any, name: str | None) -> Callable[[Path], None]:
    """Takes plain data with its secrets masked, and returns the call that writes it to a folder."""
    from busylog.config import yaml_text

    text = yaml_text.dump(data)
    stem = "config" if name is None else f"config_{quote(name, safe='')[:100]}"

    def save(folder: Path) -> None:
        path = folder / f"{stem}.yaml"
        # Never overwrite a file of the user's, which may be the very config that was loaded.
        if path.exists() and not path.read_bytes().startswith(_MARK):
            path = folder / f"{stem}.busylog.yaml"
        with files.replacing(path) as scratch:
            scratch.write_bytes(_MARK + text.encode())

    return save
