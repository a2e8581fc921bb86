"""Copies a local folder's growing files to a remote one.

An object store can't append, so each flush sends only a file's new bytes, as `<name>.<offset>`.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PART = re.compile(r"(.+)\.([0-9]{12})")


class Mirror:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        self._remote, self._root = fsspec.core.url_to_fs(url, **options)
        self._parts: defaultdict[str, dict[int, int]] | None = None
        """For each file's name, the size of the uploaded part at each offset."""

    def push(self, folder: Path, *, keeps_last: bool) -> None:
        """Uploads each file's new bytes, and removes the parts that lie past the end of a shortened file.

        With `keeps_last`, such a file's last part is overwritten instead, as a reader may be following it.
        """
        # If this push fails, the next one lists the remote folder again.
        parts, self._parts = self._parts or self._list(), None
        for path in sorted(
            (path for path in folder.iterdir() if not path.name.startswith(".")), reverse=True
        ):
            sent, size = parts[path.name], path.stat().st_size
            stale = [offset for offset, length in sent.items() if offset + length > size]
            kept = max(stale) if stale and keeps_last else None
            for offset in stale:
                if offset != kept:
                    self._remote.rm_file(self._name(path, offset))
                    del sent[offset]
            if kept is not None:
                if sent[kept] != size:
                    sent[kept] = self._send(path, 0, kept)
            elif (end := max((offset + length for offset, length in sent.items()), default=0)) < size:
                sent[end] = self._send(path, end, end)
        self._parts = parts

    def _name(self, path: Path, offset: int) -> str:
        return f"{self._root}/{path.name}.{offset:012}"

    def _send(self, path: Path, start: int, offset: int) -> int:
        with path.open("rb") as source, self._remote.open(self._name(path, offset), "wb") as target:
            source.seek(start)
            shutil.copyfileobj(source, target)
            return source.tell() - start

    def _list(self) -> defaultdict[str, dict[int, int]]:
        self._remote.invalidate_cache()
        try:
            entries = self._remote.ls(self._root, detail=True)
        except FileNotFoundError:
            self._remote.makedirs(self._root, exist_ok=True)
            entries = []
        parts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for entry in entries:
            if found := _PART.fullmatch(entry["name"].rpartition("/")[2]):
                parts[found[1]][int(found[2])] = entry["size"]
        return parts
