"""One of a script's own `SummaryWriter` folders, written from the events on that writer's counter."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar
from zlib import crc32

from msgspec.structs import replace

from busylog.capture.kinds.base import Capture, Fields, Named, declare
from busylog.events import CHARTED, Text
from busylog.journal.layouts import layout_of
from busylog.journal.records import Row
from busylog.subscribers.tensorboard import TensorBoard
from busylog.subscribers.tensorboard.kind import TensorBoardRecord

SOURCE = "tensorboard"
"""How the source of each such counter begins."""


class BoardRecord(Named):
    """A record that a writer has made itself. Unlike a `TensorBoardRecord`, it has a counter and a step."""


class _Stored(Fields):
    name: str
    data: bytes


@declare(BoardRecord, _Stored)
def take(event: BoardRecord, capture: Capture) -> None:
    capture.put(_Stored(capture.name, bytes(event.data)))


class Board(TensorBoard):
    accepts = (*CHARTED, BoardRecord)
    _backend = "board"
    sync_options: ClassVar = {**TensorBoard.sync_options, "counter": str, "prefix": str}
    takes_script_rows, separates_curves, _warns_of_repeats = True, False, False

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        counter: str = "",
        prefix: str = "",
        purge_step: int | None = None,
        suffix: str = "",
    ) -> None:
        """`prefix` tells this writer's names from others' in the journal. Its own folder gets none."""
        super().__init__(dir, purge_step=purge_step, suffix=suffix)
        self._counter, self._prefix = counter, prefix if dir else ""

    def _append(self, events: Sequence[Any]) -> None:
        counters = (event.counter if type(event) is Row else getattr(event, "axis", None) for event in events)
        own = (event for event, counter in zip(events, counters, strict=True) if counter == self._counter)
        super()._append(list(map(self._as_given, own)))

    def _as_given(self, event: Any) -> Any:
        if type(event) is Row:
            if not self._prefix:
                return event
            names = tuple(name.removeprefix(self._prefix) for name in event.layout.names)
            return replace(event, layout=layout_of(self._counter, names, event.layout.types))
        if isinstance(event, BoardRecord):
            return TensorBoardRecord(event.data)
        ending = "/text_summary" if isinstance(event, Text) else ""
        return replace(event, name=event.name.removeprefix(self._prefix) + ending, axis="step")

    def _files_to_follow(self) -> list[str]:
        return [path.name for path in self._folder.glob("events.out.tfevents.*")]

    @property
    def _owner(self) -> str:
        return f"busylog-{crc32((self._run.id + self._counter).encode()):08x}"
