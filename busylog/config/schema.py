"""Checks a config against a dataclass or msgspec struct."""

import enum
import numbers
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, cast

import msgspec
from msgspec import inspect

from busylog._base.text import did_you_mean
from busylog.config.tree import Config, plain
from busylog.errors import ConfigError

_Section = inspect.StructType | inspect.DataclassType


def refuse_if_unsupported(kind: type) -> None:
    try:
        inspect.type_info(kind)
    except TypeError as error:
        raise ConfigError(f"a config can't be checked against {kind.__name__}: {error}") from None


def defaults_of(kind: type) -> dict[str, Any]:
    section = inspect.type_info(kind)
    assert isinstance(section, _Section)
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in section.fields
        if not field.required
    }


def _unknown_keys(value: Any, kind: inspect.Type, path: str) -> Iterator[tuple[str, str, list[str]]]:
    if isinstance(kind, inspect.Metadata):
        yield from _unknown_keys(value, kind.type, path)
    elif isinstance(kind, inspect.UnionType):
        wanted = _Section | inspect.DictType if isinstance(value, dict) else inspect.CollectionType
        found = [list(_unknown_keys(value, each, path)) for each in kind.types if isinstance(each, wanted)]
        yield from min(found, key=len, default=[])
    elif isinstance(kind, _Section) and isinstance(value, dict):
        fields = {field.name: field.type for field in kind.fields}
        for key, item in value.items():
            if key in fields:
                yield from _unknown_keys(item, fields[key], f"{path}{key}.")
            elif key != getattr(kind, "tag_field", None):
                yield path, key, list(fields)
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            yield from _unknown_keys(item, kind.value_type, f"{path}{key}.")
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _unknown_keys(item, kind.item_type, f"{path}{index}.")


def _by_value(value: Any) -> Any:
    """Replaces enum members and NumPy's numbers with plain values, as msgspec accepts neither."""
    if isinstance(value, dict):
        return {_by_value(key): _by_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_by_value, value))
    if type(value).__module__ == "numpy" and isinstance(value, numbers.Real):
        return cast(Any, value).item()
    return value.value if isinstance(value, enum.Enum) else value


def _as_given(converted: Any, given: Any) -> Any:
    """Undoes what the conversion's `__post_init__` changed, as it has already run once on the defaults."""
    if isinstance(converted, dict) and isinstance(given, dict):
        return {
            key: _as_given(value, given[key]) if key in given else value for key, value in converted.items()
        }
    is_alike = type(converted) is type(given) and not isinstance(given, list | tuple)
    return given if is_alike else converted


def _decode_other(wanted: type, value: Any) -> Any:
    if issubclass(wanted, PurePath) and isinstance(value, str):
        return wanted(value)
    return value  # msgspec then checks that the value has the wanted type.


def checked(config: Config, kind: type, places: dict[str, str], source: str, shared: set[str]) -> Config:
    """Returns `config`, checked against `kind` and converted. Keys in `shared` need not be its fields."""

    def place_of(path: str) -> str:
        under = (place for key, place in reversed(places.items()) if key.startswith(path + "."))
        return places.get(path) or next(under, source)

    data = config.to_dict()
    extras = []
    for path, key, known in _unknown_keys(data, inspect.type_info(kind), ""):
        extra = f"{path}{key}"
        if key not in shared:
            raise ConfigError(f"{place_of(extra)}: there is no key '{extra}'. {did_you_mean(key, known)}")
        extras.append(extra)
    try:
        # This is not strict, so that `steps: 1e5` is an integer and `lr: "0.1"` a float.
        converted = plain(msgspec.convert(_by_value(data), kind, strict=False, dec_hook=_decode_other))
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        path = re.sub(r"\[(\d+)\]", r".\1", where.rstrip("`")).removeprefix(".")
        raise ConfigError(f"{place_of(path)}: {f'{path!r} is wrong: ' if path else ''}{problem}") from None
    result = Config(_as_given(converted, data))
    result.update({extra: config[extra] for extra in extras})
    return result
