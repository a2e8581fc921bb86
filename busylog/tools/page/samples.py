"""A page's texts, tables and media, each with a slider over as many of its steps as fit."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from busylog._base.text import counted
from busylog.events import Image, Table, Text
from busylog.reading.tables import in_order, rows_in
from busylog.reading.things import Logged, Things
from busylog.tools.page.elements import Child, Element, as_text, as_url, cut, table, tag
from busylog.tools.printing import cell_text

KINDS = ("Table", "Text", "Image", "Video", "Audio")
_MOST_STEPS, _MOST_ROWS, _MOST_COLUMNS, _MOST_PICTURES = 20, 50, 30, 8
_LONGEST_TEXT, _LONGEST_CELL, _LONGEST_SIDE, _LARGEST_PNG = 20_000, 4000, 768, 60_000
_MEDIA_TYPES = {".mp4": ("video", "video/mp4"), ".gif": ("img", "image/gif"), ".wav": ("audio", "audio/wav")}


def slider(things: Things, logged: Logged, room: int, most_for_one: int) -> tuple[Element | None, int]:
    """Returns it with its size. The last step may take more than `room`, up to `most_for_one`."""
    frames: dict[int, Element] = {}
    size, steps = 0, things.some_steps(logged, _MOST_STEPS)
    for step in _coarsest_first(steps):
        left = room - size if frames else most_for_one
        parts = list(_parts(list(things.events(logged, step)), left))
        frame = tag("div", *parts, class_="frame", title=f"{logged.axis} {step:,}")
        if parts and (length := len(as_text(frame).encode())) <= left:
            frames[step], size = frame, size + length
    if not frames:
        return None, 0
    ordered = [frames[step] for step in sorted(frames)]
    for frame in ordered[:-1]:
        frame.set("hidden", "")
    last = len(frames) - 1
    control = tag(
        "input",
        type="range",
        min=0,
        max=last,
        value=last,
        **{"aria-label": f"{logged.axis} of {logged.name}"},
    )
    is_whole = len(frames) == len(steps) < _MOST_STEPS or len(frames) == logged.times
    note = (
        None
        if is_whole
        else tag("small", f"{counted(len(frames), 'step')} of those from {logged.first:,} to {logged.last:,}")
    )
    controls = tag(
        "p", control if last else None, tag("output", ordered[-1].get("title")), note, class_="controls"
    )
    return tag("div", controls, *ordered, class_="slider"), size


def _coarsest_first(steps: list[int]) -> Iterator[int]:
    """So that wherever the room ends, the steps so far are spread evenly."""
    order = sorted(range(len(steps) - 1), key=lambda at: -(at & -at) if at else -len(steps))
    yield from (steps[at] for at in (-1, *order))


def _parts(events: list[Any], room: int) -> Iterator[Element]:
    if events and isinstance(events[0], Table):
        yield from _table(events, room)
        return
    for event in events[:_MOST_PICTURES]:
        if isinstance(event, Text):
            text = cut(event.data, _LONGEST_TEXT)
            is_laid_out = max(map(len, text.splitlines()), default=0) <= 100 and "\n" in text
            yield tag("pre", text, class_="" if is_laid_out else "wraps")
        elif isinstance(event, Image):
            pairs = list(zip(event.data, event.caption or [""], strict=False))
            yield tag(
                "div", *(_picture(*each, event.name) for each in pairs[:_MOST_PICTURES]), class_="pictures"
            )
            yield from _more(len(pairs) - _MOST_PICTURES, "picture")
        elif _is_own(event.data) and event.data.stat().st_size < room and event.data.suffix in _MEDIA_TYPES:
            name, media_type = _MEDIA_TYPES[event.data.suffix]
            options = {"alt": event.name} if name == "img" else {"controls": "", "loop": ""}
            yield tag(name, src=as_url(event.data.read_bytes(), media_type), **options)
    yield from _more(len(events) - _MOST_PICTURES, "event")


def _more(count: int, noun: str) -> Iterator[Element]:
    if count > 0:
        yield tag("small", f"and {counted(count, f'more {noun}')} at this step")


def _table(events: list[Table], room: int) -> Iterator[Element]:
    found = (row for event in events for row in rows_in(event))
    first = [
        {name: cell for name, cell in row.items() if name != "step"} for row in islice(found, _MOST_ROWS)
    ]
    columns = in_order(list(dict.fromkeys(name for row in first for name in row)))
    shown = columns[:_MOST_COLUMNS]
    rows: list[list[Child]] = []
    for cells in first:
        row = [_cell(cells.get(name, 0 if name == "rank" else None)) for name in shown]
        room -= sum(
            len(as_text(tag("td", each, title=name)).encode()) + 15
            for name, each in zip(shown, row, strict=True)
        )
        if rows and room < 0:
            break
        rows.append(row)
    yield table([cut(each, 200) for each in shown], rows)
    yield from _more(sum(len(event.data) for event in events) - len(rows), "row")
    yield from _more(len(columns) - len(shown), "column")


def _cell(cell: Any) -> Child:
    return _picture(cell, "", "A picture") if isinstance(cell, Path) else cut(cell_text(cell), _LONGEST_CELL)


def _is_own(path: Path) -> bool:
    """A stranger's run must not get one of our files into a page that we send on."""
    return not (path.is_symlink() or path.parent.is_symlink())


def _picture(path: Path, caption: str, name: str) -> Element:
    import PIL.Image

    try:
        if not _is_own(path):
            raise OSError
        with PIL.Image.open(path) as picture:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            picture.save(file := io.BytesIO(), kind := "png")
            if file.tell() > _LARGEST_PNG:
                picture.save(file := io.BytesIO(), kind := "webp", quality=85)
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        return tag("small", "A picture could not be read.")
    image = tag("img", src=as_url(file.getvalue(), f"image/{kind}"), alt=cut(caption or name, 200))
    return tag("figure", image, tag("figcaption", cut(caption, 500)) if caption else None)
