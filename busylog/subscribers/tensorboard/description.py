"""The description of the current event file, which is stored with the cursor."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from busylog._base import files
from busylog._base.files import Extent


class Mark(msgspec.Struct, frozen=True, array_like=True):
    body: Extent
    labels: dict[str, int]
    """For each suffix, how many labels had been given out."""
    hparams: int
    """The number of the version of the hparams that was current."""


class EventFile(msgspec.Struct):
    name: str = ""
    size: int = 0
    body_at: int = 0
    body: Extent = Extent()
    """The size and checksum of everything after the header, except the hparams record."""
    labels: dict[str, dict[str, str]] = {}
    versions: list[tuple[int, dict[str, Any]]] = msgspec.field(default_factory=lambda: [(0, {})])
    """The numbered versions of the merged hparams. The last version is the current one."""
    hparams_at: tuple[int, int] | None = None
    """Where the file's hparams record starts and ends. It has only one, as TensorBoard ignores later ones."""
    hparams_changed: bool = False

    @property
    def hparams(self) -> dict[str, Any]:
        return self.versions[-1][1]

    def mark(self) -> Mark:
        return Mark(
            self.body, {suffix: len(each) for suffix, each in self.labels.items()}, self.versions[-1][0]
        )

    def as_at(self, mark: Mark) -> "EventFile":
        labels = {
            key: dict(islice(each.items(), mark.labels.get(key, 0))) for key, each in self.labels.items()
        }
        versions = [version for version in self.versions if version[0] <= mark.hparams]
        if not versions or versions[-1][0] != mark.hparams:
            raise files.Changed
        return EventFile(body=mark.body, labels=labels, versions=versions)

    def forget_hparams_but(self, wanted: set[int]) -> None:
        self.versions[:-1] = [version for version in self.versions[:-1] if version[0] in wanted]

    def chunks_of_body(self, folder: Path) -> Iterator[bytes]:
        start, stop = self.hparams_at or (self.size, self.size)
        yield from files.chunks_of(folder / self.name, self.body_at, start)
        yield from files.chunks_of(folder / self.name, stop, self.size)
