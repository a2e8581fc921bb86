"""Keeps a run's tags and notes the same in W&B as for `busylog tag`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from busylog import Bus
from busylog.integrations.wandb._counter import this_process
from busylog.reading import labels


class SharedLabels:
    def __init__(self, bus: Bus, folder: Path | None) -> None:
        self._bus, self._folder = bus, folder
        self._known = labels.Labels()

    def _read(self, folder: Path) -> labels.Labels:
        session = self._bus._live
        return labels.labels_of(folder, session.loop.journal.outline.run_id if session else None)

    def store(self, given: dict[str, Any]) -> None:
        """Takes what the script has set, under W&B's names. Its tags replace those that it knew of."""
        if self._folder is None:
            return
        with (
            this_process.lock,
            suppress(OSError),
        ):  # The journal has them too, and reports trouble with the folder.
            tags = list(given.get("tags", self._known.tags))
            gone = [each for each in self._known.tags if each not in tags]
            note = given["notes"] or "" if "notes" in given else None
            labels.store(
                self._folder,
                labels.Change(None, tags if "tags" in given else [], gone, note, given.get("group")),
            )
            self._known.tags = tuple(tags)
            self._known.note = self._known.note if note is None else self._read(self._folder).note

    def changed(self) -> dict[str, Any]:
        """What someone else has set since the last call."""
        if self._folder is None:
            return {}
        before, now = msgspec.structs.replace(self._known), self._read(self._folder)
        with this_process.lock:  # `log` takes it too, so it is not held for the disk.
            if before != self._known:
                return {}
            known, self._known = self._known, now
            found: dict[str, Any] = (
                {} if set(self._known.tags) == set(known.tags) else {"tags": self._known.tags}
            )
            return found | ({} if self._known.note == known.note else {"notes": self._known.note})
