"""The drop-in's `Table`. Importing this imports the SDK."""

from typing import TYPE_CHECKING, Any

from busylog.integrations.wandb._copies import copied

if TYPE_CHECKING:
    sdk: Any
else:
    import wandb as sdk

sdk.sdk.data_types.base_types.wb_value.WBValue.type_mapping()  # Or it might take ours for stored tables.
_ANY = sdk.sdk.data_types._dtypes.AnyType


class Table(sdk.Table):  # type: ignore[misc]
    """The SDK's table. It also copies each tensor that it is given, and lets a column mix types.

    Args:
        columns: Their names.
        data: Rows, an array or a data frame.
        rows: The same as `data`.
        *more: As for the SDK.
        **options: As for the SDK.
    """

    def __init__(self, columns: Any = None, data: Any = None, rows: Any = None, *more: Any, **options: Any):
        data = rows if data is None else data
        if data is not None and not hasattr(data, "itertuples"):
            data = [list(row) for row in data]
        super().__init__(None if columns is None else list(columns), data, None, *more, **options)

    def add_data(self, *data: Any) -> None:
        """Adds a row.

        Args:
            *data: A cell for each column.
        """
        cells = list(map(copied, data))
        try:
            super().add_data(*cells)
        except TypeError:
            for name in self.columns:
                self.cast(name, _ANY, optional=True)
            super().add_data(*cells)

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        """Adds a column.

        Args:
            name: Its name.
            data: A cell for each row.
            optional: As for the SDK.
        """
        cells = list(map(copied, data))
        try:
            super().add_column(name, cells, optional)
        except TypeError:
            super().add_column(name, [None] * len(cells), True)
            self.cast(name, _ANY, optional=True)
            for row, cell in zip(self.data, cells, strict=True):
                row[-1] = cell
