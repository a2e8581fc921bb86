"""Tables whose rows add up. W&B gets each row of its history's share as an increment."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from busylog.events import Table

_SHOWN_INCREMENTS = 100
"""W&B shows no more in a workspace, and keeps all in an artifact. Each increment lists the earlier ones."""


class Added(NamedTuple):
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, event: Table) -> "Added":
        return cls([dict(zip(event.columns or (), row, strict=True)) for row in event.data])


def joined(old: Any, new: Any) -> Any:
    """What a cell holds once it is given a second value."""
    return Added(old.rows + new.rows) if type(old) is type(new) is Added else new


def add_cells(row: dict[str, Any], cells: Mapping[str, Any]) -> None:
    row |= {**cells, **{key: joined(row[key], cells[key]) for key in row.keys() & cells}}


def sdks_table(columns: Any, data: Any, **options: Any) -> Any:
    import wandb

    with suppress(TypeError):  # W&B shows more of a column whose type it knows.
        return wandb.Table(list(columns or ()), data, **options)
    return wandb.Table(list(columns or ()), data, allow_mixed_types=True, **options)


class Increments:
    """The SDK's own way keeps every row in memory, and can't change the columns."""

    def __init__(self) -> None:
        self._last: dict[str, Any] = {}

    def log(self, run: Any, cells: dict[str, Any], **options: Any) -> None:
        run.log(logged := self.as_the_sdks(cells), **options)
        self._last |= {key: each for key, each in logged.items() if each is not cells[key]}

    def as_the_sdks(self, cells: dict[str, Any]) -> dict[str, Any]:
        return {key: self._next(key, each) if type(each) is Added else each for key, each in cells.items()}

    def _next(self, key: str, added: Added) -> Any:
        import wandb

        columns = list(dict.fromkeys(name for row in added.rows for name in row))
        data = [[row.get(name) for name in columns] for row in added.rows]
        mode: Any = {"log_mode": "INCREMENTAL"} if hasattr(wandb.Table(), "log_mode") else {}
        table = sdks_table(columns, data, **mode)
        if mode and (last := self._last.get(key)) is not None and last._increment_num is not None:
            earlier = [*last._previous_increments_paths, last._get_artifact_entry_ref_url()]
            table._previous_increments_paths = list(filter(None, earlier))[1 - _SHOWN_INCREMENTS :]
            table._increment_num = last._increment_num + 1
        return table
