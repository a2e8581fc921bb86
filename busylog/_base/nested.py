"""Flattens nested mappings."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(
    values: Mapping[Any, Any], separator: str = "/", *, keeps_empty: bool = False, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Gives each value with its path. With `keeps_empty`, a mapping with nothing in it is a value too."""
    for key, value in values.items():
        is_mapping = type(value) is not float and isinstance(value, Mapping)  # The first test is far quicker.
        if is_mapping and (value or not keeps_empty):
            yield from leaves(value, separator, keeps_empty=keeps_empty, prefix=f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
