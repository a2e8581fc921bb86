"""Keeps users' text as text, wherever it goes."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# Control characters, and the marks that reorder text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_CHOICES = 30


def utf8(text: str) -> str:
    """Spells out lone surrogates, which msgpack and protobuf refuse."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str, *, keep: str = "") -> str:
    """Spells out whatever a terminal would act on, except the characters in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def spreadsheet_safe(text: str) -> str:
    """Stops a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else text


def short_number(value: float) -> str:
    if isinstance(value, int) or 1e4 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if not seconds < 1e9 or seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A name also matches itself, even if it holds characters that are special in a pattern."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def did_you_mean(given: object, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(given), valid := list(valid), n=1)
    more = f" and {len(valid) - _MOST_CHOICES:,} more" * (len(valid) > _MOST_CHOICES)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are: {', '.join(valid[:_MOST_CHOICES]) or 'none'}{more}"
