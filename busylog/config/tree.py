"""A nested mapping with attribute access and dotted paths."""

import dataclasses
import enum
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import msgspec

from busylog._base.text import utf8
from busylog.errors import ConfigError


def resolved(value: Any) -> Any:
    """Turns an OmegaConf node into plain data, with interpolations filled in. Other values pass through."""
    if not type(value).__module__.startswith("omegaconf."):
        return value
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ConfigError(f"the config can't be resolved: {error}") from None


def resolved_where_possible(value: Any, within: tuple[Any, ...] = ()) -> Any:
    """Like `resolved`, but an interpolation that fails, or leads back to its own section, stays as typed."""
    if not type(value).__module__.startswith("omegaconf."):
        return value
    data, within = sys.modules["omegaconf"].OmegaConf.to_container(value), (*within, value)
    for key in list(data) if isinstance(data, dict) else range(len(data or ())):
        with suppress(Exception):
            item = value[key]
            if not any(item is outer for outer in within):
                data[key] = resolved_where_possible(item, within)
    return data


def plain(value: Any) -> Any:
    """Returns a deep copy in which every mapping, dataclass and struct is a dict."""
    value = resolved(value)
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def _wrapped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Config(value)
    return type(value)(map(_wrapped, value)) if type(value) in (list, tuple) else value


def for_yaml(value: Any, other: Callable[[Any], Any]) -> Any:
    """Converts a value to types that YAML can hold, and calls `other` to convert any that it can't."""
    if isinstance(value, dict | Config):
        return {_key_for_yaml(key): for_yaml(item, other) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return [for_yaml(item, other) for item in value]
    if isinstance(value, enum.Enum):
        return for_yaml(value.value, other)
    if type(value) is str or isinstance(value, os.PathLike):
        return utf8(os.fsdecode(value))
    if value is None or type(value) in (int, float, bool, bytes):
        return value
    return other(value)


def _key_for_yaml(key: Any) -> Any:
    found = for_yaml(key, _listed_or_text)
    return str(found) if isinstance(found, list | dict) else found


def _listed_or_text(value: Any) -> Any:
    if hasattr(value, "tolist") and getattr(value, "is_cpu", True):
        return value.tolist()
    return for_yaml(list(value), _listed_or_text) if isinstance(value, list | tuple) else str(value)


def _key_in(section: Any, part: str) -> Any:
    """Returns the key that one part of a dotted path means: the text, a list's index or an integer key."""
    is_number = part.removeprefix("-").isdecimal()
    return (
        int(part)
        if is_number and (not isinstance(section, Config) or any(type(key) is int for key in section._data))
        else part
    )


class Config(MutableMapping[str, Any]):
    """A nested mapping whose values can be read and set as attributes, as items or by dotted paths.

    `config.model.depth`, `config["model"]["depth"]`, `config["model.depth"]` and `config.get("model.depth")`
    are the same value. A key that is named like a method, such as `items`, can be read only as an item.
    `**config`, copying and pickling all work, and `print(config)` shows YAML.

    Args:
        values: A mapping or an OmegaConf config to copy. Each mapping inside it becomes a `Config` too. By
            default the config is empty.
        **more: Further keys and their values, which win over those in `values`.
    """

    __slots__ = ("_data",)
    _data: dict[Any, Any]

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        given = {**resolved(values or {}), **more}
        object.__setattr__(self, "_data", {key: _wrapped(value) for key, value in given.items()})

    def _locate(self, path: Any, create: bool = False) -> tuple[Any, Any]:
        """Returns the dict or list that holds the path's last part, and that part's key in it."""
        if not isinstance(path, str) or path in self._data or "." not in path:
            return self._data, path
        head, rest = path.split(".", 1)
        section: Any = self
        while True:
            holder, key = section._data if isinstance(section, Config) else section, _key_in(section, head)
            if not isinstance(holder, dict) and not (
                isinstance(holder, list | tuple)
                and isinstance(key, int)
                and -len(holder) <= key < len(holder)
            ):
                raise KeyError(path)
            if not rest:
                return holder, key
            if isinstance(holder, dict) and holder.get(key) is None:
                if not create:
                    raise KeyError(path)
                holder[key] = Config()
            section = holder[key]
            head, _, rest = (
                (rest, "", "")
                if isinstance(section, Config) and rest in section._data
                else rest.partition(".")
            )

    def __getitem__(self, path: str) -> Any:
        holder, key = self._locate(path)
        if isinstance(holder, dict) and key not in holder:
            raise KeyError(path)
        return holder[key]

    def __setitem__(self, path: str, value: Any) -> None:
        holder, key = self._locate(path, create=True)
        if isinstance(holder, tuple):
            items = list(holder)
            items[key] = value
            self[path.rpartition(".")[0]] = tuple(items)
        else:
            holder[key] = _wrapped(value)

    def __delitem__(self, path: str) -> None:
        holder, key = self._locate(path)
        del holder[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> Any:
        if name in self._data:
            return self._data[name]
        raise AttributeError(
            f"the config has no {name!r}: it has {', '.join(map(str, self._data)) or 'no keys'}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._data[name] = _wrapped(value)

    def __delattr__(self, name: str) -> None:
        self.__getattr__(name)
        del self._data[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self._data if isinstance(key, str))]

    def __reduce__(self) -> Any:
        return type(self), (self.to_dict(),)

    def __repr__(self) -> str:
        return f"Config({self.to_dict()!r})"

    def __str__(self) -> str:
        return self.to_yaml().rstrip("\n")

    def set(self, path: str, value: Any) -> None:
        """Sets a value, and creates any sections on its path that are missing.

        Args:
            path: A key, or a dotted path such as `model.layers.0.width`, where a number indexes a list.
            value: The new value. A mapping becomes a `Config`.
        """
        self[path] = value

    def to_dict(self) -> dict[str, Any]:
        """Returns a deep copy of the config, in which every section is a plain dict."""
        copied: dict[str, Any] = plain(self)
        return copied

    def to_yaml(self) -> str:
        """Returns the config as YAML text. Secrets are not masked in it."""
        from busylog.config import yaml_text

        return yaml_text.dump(for_yaml(self, _listed_or_text))
