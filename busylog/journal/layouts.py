"""A layout says what a row of numbers means: its axis, its names, and the type of each value."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakValueDictionary

import msgspec

from busylog._base.memo import Memo, bytes_for

if TYPE_CHECKING:
    from numpy.typing import NDArray

SHOWN_AS: dict[str, str] = {}
"""Features' counters, which are apart from the bus's steps, each with the axis that it is shown as."""
ECHO_AXIS = "tensorboard step"
"""The axis of a second library that logs to the run. What it only repeats of the first is left unlisted."""
_ARROW = "\u2192"

DTYPES = {"f": "<f4", "d": "<f8", "q": "<i8", "Q": "<u8"}
_decode = msgspec.msgpack.Decoder(
    tuple[str, tuple[str, ...], Annotated[str, msgspec.Meta(pattern=r"\A[fdqQ]+\Z")]]
).decode
_alive: WeakValueDictionary[int, Layout] = WeakValueDictionary()
_recent: Memo[tuple[str, tuple[str, ...], str], Layout] = Memo()


def own_counter(source: str, axis: str) -> str:
    """Names a counter that only `source` moves, and that readers show as `axis`."""
    return f"{source}{_ARROW}{axis}"


def source_of(counter: str) -> str | None:
    """None unless `own_counter` has named it."""
    source, arrow, _ = counter.partition(_ARROW)
    return source if arrow else None


def shown_axis(counter: str) -> str:
    return SHOWN_AS.get(counter) or counter.partition(_ARROW)[2] or counter


def counters_of(axis: str) -> tuple[str, ...]:
    """The counters that a rewind of this axis cuts. The axis's own comes last."""
    plain = (counter for counter, shown in SHOWN_AS.items() if shown == axis)
    return (*plain, *(own_counter(source, axis) for source in SHOWN_AS), axis)


class Layout:
    """`types` has one of `struct`'s letters for each name: f, d, q or Q."""

    def __init__(self, id: int, declaration: bytes) -> None:
        self.id, self.declaration = id, declaration
        self.counter, self.names, self.types = _decode(declaration)
        self.axis = shown_axis(self.counter)
        if not len(self.types) == len(self.names) == len(set(self.names)):
            raise msgspec.ValidationError("a layout needs one type for each name, and no name twice")
        self.memory = bytes_for(self.names)
        packer = struct.Struct("<" + self.types)
        self.size, self.pack, self.unpack = packer.size, packer.pack, packer.unpack

    def __reduce__(self) -> Any:
        return declared, (self.declaration,)

    def reader_of(self, name: str) -> Callable[[bytes], tuple[Any, ...]]:
        """Returns a function that unpacks one name's value from a row's data, as a 1-tuple."""
        before, letter = self.types[: (index := self.names.index(name))], self.types[index]
        return struct.Struct(f"<{8 * index - 4 * before.count('f')}x{letter}").unpack_from

    def floats(self, data: bytes) -> NDArray[Any]:
        """Turns rows' concatenated data into a matrix of floats, with a column for each name."""
        import numpy as np

        parts = self.by_type(data)
        if len(parts) == 1 and parts[0][1].dtype.kind == "f":
            return parts[0][1]
        matrix = np.empty((len(data) // self.size, len(self.names)))
        with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
            for columns, values in parts:
                matrix[:, columns] = values
        return matrix

    def by_type(self, data: bytes) -> list[tuple[Sequence[int], NDArray[Any]]]:
        """Like `floats`, but exact: returns (columns, values) for each type in the layout."""
        import numpy as np

        cells = np.frombuffer(data, np.uint8).reshape(-1, self.size)
        return [
            (columns, (cells if places is None else cells.take(places, axis=1)).view(dtype))
            for dtype, columns, places in self._parts
        ]

    def split(self, parts: Sequence[NDArray[Any]]) -> list[bytes]:
        """Packs values, grouped as `by_type` returns them, back into each row's data."""
        import numpy as np

        rows = np.empty((len(parts[0]), self.size), np.uint8)
        for (_, _, places), values in zip(self._parts, parts, strict=True):
            rows[:, slice(None) if places is None else places] = np.ascontiguousarray(values).view(np.uint8)
        return [row.tobytes() for row in rows]

    @cached_property
    def _parts(self) -> list[tuple[str, Sequence[int], Any]]:
        """For each type: its dtype, its columns, and its byte offsets (None if it fills the row)."""
        import numpy as np

        if len(letters := sorted(set(self.types))) == 1:
            return [(DTYPES[letters[0]], range(len(self.names)), None)]
        types = np.array(list(self.types))
        of_each_byte = types.repeat(np.where(types == "f", 4, 8))
        return [
            (DTYPES[each], np.flatnonzero(types == each).tolist(), np.flatnonzero(of_each_byte == each))
            for each in letters
        ]


def declared(declaration: bytes) -> Layout:
    """Returns the declared layout. Its id is a hash, so damage can never give a row the wrong layout."""
    id = int.from_bytes(blake2b(declaration, digest_size=8).digest(), "little")
    return _alive.get(id) or _alive.setdefault(id, Layout(id, declaration))


def layout_of(axis: str, names: tuple[str, ...], types: str) -> Layout:
    key = (axis, names, types)
    return _recent.get(key) or _recent.keep(key, declared(_encode(key)), names)


_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode  # An axis may be of a subclass of str.
