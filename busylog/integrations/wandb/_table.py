"""The drop-in's `Table`. Importing this imports the SDK."""

from typing import TYPE_CHECKING, Any

from busylog.integrations.wandb._copies import copied

if TYPE_CHECKING:
    sdk: Any
else:
    import wandb as sdk

sdk.sdk.data_types.base_types.wb_value.WBValue.type_mapping()  # Or it might take ours for stored tables.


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
        if len(more) < 4 and "dtype" not in options:
            options.setdefault("allow_mixed_types", True)
        super().__init__(None if columns is None else list(columns), data, None, *more, **options)

    def add_data(self, *data: Any) -> None:
        """Adds a row.

        Args:
            *data: A cell for each column.
        """
        super().add_data(*map(copied, data))

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        """Adds a column.

        Args:
            name: Its name.
            data: A cell for each row.
            optional: As for the SDK.
        """
        super().add_column(name, list(map(copied, data)), optional)
