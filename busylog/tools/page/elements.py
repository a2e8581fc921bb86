"""Builds a page as a tree, so that a run's names and texts can only ever be text."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element as Element
from xml.etree.ElementTree import tostring

from busylog._base.text import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: Any) -> Element:
    """An attribute's name may end in an underscore, as `class_` must."""
    element = Element(name, {key.rstrip("_"): printable(str(value)) for key, value in attributes.items()})
    if len(children) == 1 and isinstance(text := children[0], str):
        element.text = printable(text.replace("\r\n", "\n"), keep="\n\t")
    else:
        element.extend(
            tag("span", each) if isinstance(each, str) else each for each in children if each is not None
        )
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    """On a narrow screen, each row of a table with long texts becomes a paragraph."""
    head = tag("tr", *(tag("th", each) for each in headings)) if headings else None
    body, has_long = [], False
    for row in rows:
        cells = [tag("td", each, title=headings[at] if headings else "") for at, each in enumerate(row)]
        for cell in (each for each in cells if len(text := each.text or "") > 30 or "\n" in text):
            cell.set("class", "long")
            has_long = True
        body.append(tag("tr", *cells))
    return tag(
        "div", tag("table", head, *body, class_="prose" if has_long else ""), class_="scrolls", tabindex=0
    )


def as_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def as_text(element: Element) -> str:
    return tostring(element, "unicode", method="html")


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]} [and {len(text) - most:,} more characters]"
