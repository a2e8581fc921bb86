"""Builds a config from defaults, then a file, then overrides."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import msgspec

from busylog.config import schema
from busylog.config.tree import Config, plain
from busylog.errors import ConfigError


def load_config(
    path: str | os.PathLike[str] | None,
    *,
    defaults: Any = None,
    overrides: Iterable[str] = (),
    share: Mapping[str, Sequence[str]] | None = None,
) -> Config:
    """Loads a YAML file, merges it deeply over `defaults`, and then applies `overrides`.

    Lists are replaced whole. An empty file gives the defaults, and an empty section keeps its own defaults.
    Numbers follow YAML 1.2, so `1e-4` is a float.

    Args:
        path: The YAML file, or None to use only the defaults and overrides.
        defaults: The values to start from. By default there are none. It may be a mapping, or a dataclass or
            msgspec struct, or the class of one. With a dataclass or struct, types are checked and an unknown
            key is an error, though `1e5` will do for an integer and `"0.1"` for a float.
        overrides: Strings such as `model.layers.0.width=8`, whose values are read as YAML. A value that was
            text or a path stays text, unless it is given as `null`, a list or a `{...}` mapping. By default
            there are none.
        share: Sections to copy into other sections. `{"common": ["gen", "dis"]}` copies the section `common`,
            if there is one, to `gen.common` and `dis.common`. Values that the file or an override gives for
            those copies win. By default nothing is copied.

    Returns:
        The merged `Config`.

    Raises:
        ConfigError: The config has a mistake, or can't be read. The message names the file and line, or the
            override.
    """
    kind = defaults if isinstance(defaults, type) else type(defaults)
    is_typed = dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct)
    if is_typed:
        schema.refuse_if_unsupported(kind)
        if defaults is kind:
            defaults = schema.defaults_of(kind)
    base = plain({} if defaults is None else defaults)
    if not isinstance(base, dict):
        raise ConfigError(f"defaults must be a mapping, dataclass or msgspec struct, not {kind.__name__}")
    from_file, places = _read(Path(os.path.expanduser(os.fsdecode(path)))) if path is not None else ({}, {})
    changes = [_parsed(override) for override in ([overrides] if isinstance(overrides, str) else overrides)]
    config = Config(_merged(base, from_file))
    _apply(changes, config, places)
    shared = {
        name: [to] if isinstance(to, str) else to for name, to in (share or {}).items() if name in config
    }
    for name, targets in shared.items():
        for target in targets:
            place, given = f"{target}.{name}", Config(from_file)
            copied = _merged(plain(config.get(place)), plain(config[name]))
            _set(config, place, _merged(copied, plain(given[place])) if place in given else copied, "share")
    _apply(changes, config, places)  # Apply the overrides again, so that they win over shared values.
    if not is_typed:
        return config
    return schema.checked(config, kind, places, str(path or "the config"), set(shared))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    from busylog.config import yaml_text

    try:
        with path.open("rb") as file:
            text = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise (MissingConfigError if isinstance(error, FileNotFoundError) else ConfigError)(
            f"can't read the config {path}: {error.strerror}"
        ) from None
    data, lines = yaml_text.load(text, str(path))
    if data is None or data is yaml_text.EMPTY:
        return {}, {}
    if not isinstance(data, dict):
        raise ConfigError(f"{path}:1: a config must be lines of `key: value`, but this is {data!r:.60}")
    return data, {key: f"{path}:{line}" for key, line in lines.items()}


class MissingConfigError(ConfigError, FileNotFoundError):
    pass


def _parsed(override: str) -> tuple[str, str, str]:
    key, equals, text = str(override).removeprefix("--").partition("=")
    source = f"the override {override!r}"
    if not equals or not all(key.strip().split(".")):
        raise ConfigError(f"{source} must be of the form a.b=value")
    return key.strip(), text, source


def _value_of(text: str, earlier: Any, source: str) -> Any:
    """Reads an override's value as YAML. Where the earlier value was text or a path, `007` stays text."""
    from busylog.config import yaml_text

    stays_text = (type(earlier) is str or isinstance(earlier, PurePath)) and text[:1] not in "'\""
    try:
        value = yaml_text.load(text, source)[0] if text.strip() else ""
    except ConfigError:
        if not stays_text:
            raise
        return text
    is_other = text.strip() in ("null", "Null", "NULL", "~") or text.lstrip().startswith(("[", "{"))
    return text if stays_text and not is_other else value


def _apply(changes: list[tuple[str, str, str]], config: Config, places: dict[str, str]) -> None:
    for key, text, source in changes:
        earlier = config.get(key)
        _set(config, key, _merged(plain(earlier), _value_of(text, earlier, source)), source)
        places[key] = source


def _set(config: Config, path: str, value: Any, source: str) -> None:
    try:
        config[path] = value
    except (KeyError, TypeError):
        raise ConfigError(f"{source} can't set {path!r}: part of that path is not a section") from None


def _merged(earlier: Any, later: Any) -> Any:
    """Merges `later` over `earlier`. Sections are merged key by key, and any other value is replaced."""
    from busylog.config.yaml_text import EMPTY

    if later is EMPTY:
        return earlier if isinstance(earlier, dict) else None
    if isinstance(later, dict):
        result = dict(earlier) if isinstance(earlier, dict) else {}
        for key, value in later.items():
            section, dot, rest = str(key).partition(".")
            if dot and key not in result and isinstance(result.get(section, later.get(section)), dict):
                key, value = section, {rest: value}  # `model.depth: 8` goes into the section `model`.
            result[key] = _merged(result.get(key), value)
        return result
    return [_merged(None, item) for item in later] if isinstance(later, list) else later
