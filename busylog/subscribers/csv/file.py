"""One CSV file that gains rows and columns.

Below the header there are only numbers, so rows need no quoting and can be handled as lines.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from busylog import files
from busylog.subscribers.labels import Labels
from busylog.text import spreadsheet_safe

Row = tuple[int, Mapping[str, float]]

_MOST_ROWS_TO_JOIN = 200_000


class Layout(msgspec.Struct):
    """What is known of a file. It is stored with the cursor."""

    axis: str
    separator: str = "/"
    names: list[str] = []
    size: int = 0
    header_size: int = 0
    highest_step: int = -1
    may_have_splits: bool = False


class CsvFile:
    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self._known = set(layout.names)

    def append(self, rows: list[Row]) -> None:
        """Adds all of the rows, or none."""
        layout, known = self.layout, self._known
        new = {
            name: None
            for _, values in rows
            if not known.issuperset(values)
            for name in values
            if name not in known
        }
        if new or not layout.size:
            padding = b"," * len(new) + b"\n"
            self._rewrite([*layout.names, *new], (line[:-1] + padding for line in self._lines()))
        names, highest, lines = layout.names, layout.highest_step, []
        for step, values in rows:
            if step > highest:
                highest = step
            else:
                layout.may_have_splits = True
            lines.append([step, *[values.get(name, "") for name in names]])
        layout.size = files.append(self.path, layout.size, _as_csv(lines))
        layout.highest_step = highest

    def join_splits(self) -> None:
        """Moves a step's later rows into its first, wherever that repeats no name."""
        if not self.layout.may_have_splits:
            return
        late: dict[int, list[bytes]] = {}
        count = 0
        for step, line, is_late in self._classified():
            if is_late and count < _MOST_ROWS_TO_JOIN:
                late.setdefault(step, []).append(line)
                count += 1
        for lines in late.values():
            lines.reverse()
        self._rewrite(self.layout.names, self._joined(late, count))
        self.layout.may_have_splits = False

    def _joined(self, late: dict[int, list[bytes]], count: int) -> Iterator[bytes]:
        moved: Counter[int] = Counter()
        for step, line, is_late in self._classified():
            following = late.get(step, [])
            if is_late and count:  # It is one of those in `late`.
                count -= 1
                if moved[step]:
                    moved[step] -= 1
                    continue
                following.pop()
            while following and (joined := _join(line, following[-1])):
                line = joined
                following.pop()
                moved[step] += 1
            yield line

    def _classified(self) -> Iterator[tuple[int, bytes, bool]]:
        highest = -1
        for line in self._lines():
            step = int(line.partition(b",")[0])
            yield step, line, step <= highest
            highest = max(highest, step)

    def _lines(self) -> Iterator[bytes]:
        if self.layout.size:
            with self.path.open("rb") as file:
                file.seek(self.layout.header_size)
                yield from file

    def _rewrite(self, names: list[str], lines: Iterable[bytes]) -> None:
        labels, axis = Labels({}), self.layout.axis
        header = io.StringIO()
        # The default line ending makes the writer quote both kinds of line break.
        csv.writer(header).writerow(
            map(
                spreadsheet_safe,
                [
                    axis,
                    *(
                        labels.of(name, axis, [axis], name.replace("/", self.layout.separator))
                        for name in names
                    ),
                ],
            )
        )
        encoded = header.getvalue().removesuffix("\r\n").encode() + b"\n"
        with files.replacing(self.path) as scratch, scratch.open("wb") as output:
            output.write(encoded)
            output.writelines(lines)
            size = output.tell()
        self.layout.names, self.layout.size, self.layout.header_size = names, size, len(encoded)
        self._known = set(names)


def _join(first: bytes, second: bytes) -> bytes | None:
    steps, *cells = zip(first[:-1].split(b","), second[:-1].split(b","), strict=True)
    if any(one and other for one, other in cells):
        return None
    return b",".join([steps[0], *(one or other for one, other in cells)]) + b"\n"


def _as_csv(lines: list[list[float | str]]) -> bytes:
    """Through JSON, whose encoder prints floats exactly and ten times as fast as `repr`."""
    if not lines:
        return b""
    encoded = msgspec.json.encode(lines)
    if b"null" in encoded:  # JSON has no NaN and no infinity.
        return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()
    return encoded[2:-2].replace(b"],[", b"\n").replace(b'""', b"") + b"\n"
