"""Keeps a run's tags and notes the same in W&B as for `busylog tag`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from busylog import Bus
from busylog._base.masking import masked_text
from busylog.reading import labels


class SharedLabels:
    def __init__(self, bus: Bus, folder: Path | None) -> None:
        self._bus, self._folder = bus, folder
        self._known = labels.Labels()

    def store(self, given: dict[str, Any]) -> None:
        """Takes what the script has set, under W&B's names. Its tags replace those that it knew of."""
        change, known = labels.Change(group=given.get("group")), self._known
        if "tags" in given:
            change.add = list(given["tags"])
            change.remove = [each for each in known.tags if each not in change.add]
            known = replace(known, tags=tuple(change.add))
        if "notes" in given:
            change.note = given["notes"] or ""
            known = replace(known, note=masked_text(change.note))
        if self._folder is not None:
            with suppress(OSError):  # The journal has them too, and reports trouble with the folder.
                labels.store(self._folder, change)
                self._known = known

    def changed(self) -> dict[str, Any]:
        """What someone else has set since the last call."""
        if self._folder is None or (session := self._bus._live) is None:
            return {}
        known, now = self._known, labels.labels_of(self._folder, session.loop.journal.outline.run_id)
        if self._known is not known:  # The script has just set some.
            return {}
        self._known = now
        found: dict[str, Any] = {} if set(now.tags) == set(known.tags) else {"tags": now.tags}
        return found if now.note == known.note else found | {"notes": now.note}
