"""Converts YAML to plain data and back. It subclasses PyYAML's safe classes, so those stay unchanged."""

import json
import re
import unicodedata
from bisect import bisect
from typing import Any

import yaml

from busylog._base import masking
from busylog.errors import ConfigError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 100_000

EMPTY: Any = type("Empty", (), {})()
"""The value of a key with nothing after it, as when all of a section's lines are commented out."""

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_INT = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)$")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:{_DIGITS}\.[0-9_]*|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|{_DIGITS}[eE][-+]?[0-9]+|\.(?:inf|Inf|INF))$"
    r"|\.(?:nan|NaN|NAN)$"
)
_ANY = "(?s).*"
_TAKES: dict[str, type | str] = {
    **dict.fromkeys(("map", "set"), yaml.MappingStartEvent),
    **dict.fromkeys(("seq", "omap", "pairs", "python/tuple"), yaml.SequenceStartEvent),
    **dict.fromkeys(("str", "int", "float", "timestamp", "merge", "value"), _ANY),
    "null": "|~|null|Null|NULL",
    "bool": "(?i)true|false|yes|no|on|off",
    "binary": r"[\sA-Za-z0-9+/]*+[\s=]*",
}
"""For each tag, the collection or the text that it takes. Constructors check numbers and dates."""
_LINE_BREAK = re.compile(r"\r\n|[\r\n\x85\u2028\u2029]")
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# This matches an odd space anywhere but between two words, or a full-width colon after a key.
_LOOKALIKE = re.compile(
    rf"(?<![^\s:,\[{{]){_ODD_SPACE}|^ *-{_ODD_SPACE}|{_ODD_SPACE}(?![^ \t:,#\]}}])|^ *[\w.]+\uff1a(?!.*:)"
)
_CANNOT_START = {
    "\t": "YAML is indented with spaces, and this is a tab",
    "`": "a backtick can't begin a value: remove any Markdown fence, or quote the value",
}


class _Loader(yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-4` is a float, `010` is ten, and times and dates stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            (tag, pattern)
            for tag, pattern in resolvers
            if tag.removeprefix(_TAG) in ("bool", "null", "merge")
        ]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        self.flatten_mapping(node)
        for key, _ in node.value:
            if key.tag in (_TAG + "bool", _TAG + "null") and key.value.lower() not in ("true", "false"):
                key.tag = _TAG + "str"  # As keys, `on` and `no` are words.
        return super().construct_mapping(node, deep)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):
            problem = f"{node.value!r:.60} can't be read as {node.tag.removeprefix(_TAG)}"
            raise _error(problem, node) from None


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_str(self, data: str) -> Any:
        return self.represent_scalar(_TAG + "str", data, None if data.isprintable() else '"')

    def represent_list(self, data: Any) -> Any:
        is_flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=is_flat)


def _integer(loader: Any, node: Any) -> int:
    text = node.value.replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


def _sequence(loader: Any, node: Any) -> Any:
    return loader.construct_sequence(node, deep=True)


for _class in (_Loader, _Dumper):  # The dumper has to know which strings need quotes.
    _class.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _class.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _integer)
_Loader.add_constructor(_TAG + "null", lambda loader, node: None if node.value else EMPTY)
_Loader.add_constructor(_TAG + "python/tuple", _sequence)
_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def load(given: bytes | str, source: str) -> tuple[Any, dict[str, int]]:
    """Returns the data, and the line number of each dotted path in it."""
    if len(given) > MAX_BYTES:
        raise ConfigError(f"{source} is over the limit of {MAX_BYTES:,} bytes")
    try:
        text = given if isinstance(given, str) else given.decode(json.detect_encoding(given))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}:{line}: this is not text in UTF-8: save the file as that") from None
    try:
        _refuse_lookalikes(text)
        lines = _Survey(text).lines
        return yaml.load(text, _Loader), lines
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_message(error, _LINE_BREAK.split(text), source)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{source} is not text in UTF-8: {str(error).splitlines()[0]}") from None


def _message(error: yaml.MarkedYAMLError, lines: list[str], source: str) -> str:
    if (mark := error.problem_mark) is None:
        return f"{source}: {error.problem}"
    line, problem = "".join(lines[mark.line : mark.line + 1]), str(error.problem)
    if "cannot start any token" in problem and (found := line[mark.column : mark.column + 1]):
        problem = _CANNOT_START.get(found, f"a value that begins with {found} needs quotes")
    elif error.context and error.context_mark:
        problem += f" ({error.context} on line {error.context_mark.line + 1})"
    shown = re.sub(r"://.*", "://...", masking.masked(line))  # A URL may be a secret.
    return f"{source}:{mark.line + 1}: {problem}" + (f", in {shown[:80]!r}" if line else "")


def _refuse_lookalikes(text: str) -> None:
    """Refuses characters that look like a space or a colon, which YAML would misread as letters."""
    lines = [] if text.isascii() else _LINE_BREAK.split(text)
    suspects = [
        (number, found.end() - 1)
        for number, line in enumerate(lines)
        for found in _LOOKALIKE.finditer(re.split(r"(?:^|[ \t])#", line)[0])
    ]
    bounds: list[tuple[int, int]] = []  # Where each quoted or block scalar starts and ends.
    try:
        for token in yaml.scan(text, _Loader) if suspects else ():
            if isinstance(token, yaml.ScalarToken) and token.style:
                bounds += [(mark.line, mark.column) for mark in (token.start_mark, token.end_mark)]
    except yaml.MarkedYAMLError as error:
        suspects = [at for at in suspects if error.problem_mark and at[0] <= error.problem_mark.line]
    for line, column in suspects:
        if bisect(bounds, (line, column)) % 2 == 0:
            character = lines[line][column]
            raise yaml.MarkedYAMLError(
                problem=f"column {column + 1} has a {unicodedata.name(character).lower()} "
                f"(U+{ord(character):04X}), which YAML takes for a letter: retype it, or quote the value",
                problem_mark=yaml.Mark("", 0, line, column, None, 0),
            )


def _error(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def _misfit(event: Any, tag: str) -> str | None:
    """Says so if a standard tag can't take this node."""
    if (takes := _TAKES.get(name := tag.removeprefix(_TAG))) is None:
        return None
    if isinstance(event, yaml.ScalarEvent):
        fits = isinstance(takes, str) and bool(re.fullmatch(takes, event.value))
        given = f"{event.value!r:.60}"
    else:
        fits = takes is type(event)
        given = "a mapping" if isinstance(event, yaml.MappingStartEvent) else "a list"
    return None if fits else f"{given} can't be read as {name}"


class _Survey:
    """Checks the limits, the tags and that no key repeats, before anything is built or any alias followed."""

    def __init__(self, text: str) -> None:
        self.lines: dict[str, int] = {}
        self._events: Any = yaml.parse(text, _Loader)
        self._count = 0
        self._anchors: dict[str | None, tuple[int, int] | None] = {}
        """How many values and levels each anchored collection has, or None while it is still open."""
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._node(event, "", 0)

    def _node(self, event: Any, path: str, depth: int, is_key: bool = False) -> int:
        """Checks the node that begins at `event`, and returns how many levels it has."""
        size, height = 1, 0
        is_collection = isinstance(event, yaml.CollectionStartEvent)
        if isinstance(event, yaml.AliasEvent):
            if (extent := self._anchors.get(event.anchor, (1, 0))) is None:
                raise _error(f"*{event.anchor} is inside what it refers to", event)
            size, height = extent
        elif event.tag and (problem := _misfit(event, event.tag)):
            raise _error(problem, event)
        if size > 1 or not is_key:
            self._count += size
        if depth + height + is_collection > MAX_DEPTH:
            raise _error(f"this is nested past the limit of {MAX_DEPTH} levels", event)
        if self._count > MAX_VALUES:
            raise _error(f"with aliases expanded, this is past the limit of {MAX_VALUES:,} values", event)
        return self._collection(event, path, depth + 1) if is_collection else height

    def _collection(self, start: Any, path: str, depth: int) -> int:
        self._anchors[start.anchor] = None
        count_before = self._count
        height = 0
        keys: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            is_key = isinstance(start, yaml.MappingStartEvent)
            key = getattr(event, "value", f"*{event.anchor}") if is_key else str(len(keys))
            line = event.start_mark.line + 1
            if key in keys and key != "<<":
                raise _error(f"{path + key!r} is given twice, on lines {keys[key]} and {line}", event)
            keys[key] = self.lines[path + key] = line
            if is_key:
                height = max(height, self._node(event, f"{path}{key}.", depth, is_key))
                event = next(self._events)
            if start.tag == _TAG + "set" and _misfit(event, "null"):
                raise _error(f"{key!r} is in a set, so it can't have a value", event)
            height = max(height, self._node(event, f"{path}{key}.", depth))
        self._anchors[start.anchor] = (self._count - count_before + 1, height + 1)
        return height + 1
