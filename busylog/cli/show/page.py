"""How much of each list is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from busylog._base.text import counted, matches
from busylog.cli import layout

T = TypeVar("T")


@dataclass
class Page:
    patterns: Sequence[str]
    shows_all: bool

    def wants(self, name: str) -> bool:
        return not self.patterns or matches(name, self.patterns)

    def folded(self, items: list[T], most: int, noun: str, hidden: int = 0) -> tuple[list[T], list[str]]:
        """The items to show, and a line for the rest."""
        shown = items if self.shows_all or self.patterns or len(items) <= most + 1 else items[:most]
        rest = len(items) - len(shown) + hidden
        text = f"and {counted(rest, f'more {noun}')}: see them with --all or -m PATTERN"
        return shown, [layout.styled(text, dim=True)] * bool(rest)
