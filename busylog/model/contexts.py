"""What a script says of a step, such as its batch's ids. It becomes text only if something goes wrong."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from busylog._base import masking
from busylog.capture.arrays import Array, dense
from busylog.capture.copies import Copies
from busylog.capture.plain import PlainCopier
from busylog.devices.finding import is_tensor
from busylog.errors import EventError
from busylog.model.wording import Context

_MOST_KEYS, _MOST_EACH, _MOST_IN_ALL, _LONGEST_TEXT = 32, 256, 1024, 200


def taken(given: Any, copies: Copies) -> Callable[[], Context]:
    """The result is to be called once the copies have landed."""
    if not isinstance(given, Mapping) or len(given) > _MOST_KEYS:
        raise EventError(f"context must be a mapping of at most {_MOST_KEYS} values, not {given!r:.60}")
    room = min(_MOST_EACH, _MOST_IN_ALL // (len(given) or 1))
    kept = {
        str(name)[:_LONGEST_TEXT]: _part_of(str(name), each, room, copies) for name, each in given.items()
    }
    return lambda: {name: (_landed(value), more) for name, (value, more) in kept.items()}


def _part_of(name: str, value: Any, room: int, copies: Copies) -> tuple[Any, int]:
    if is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "buif"):
        whole = dense(name, value) if is_tensor(value) else value
        size = math.prod(whole.shape)
        if whole.ndim > 1 and size > room:  # The start of each sample tells more than all of the first.
            rows = min(len(whole), room)
            whole = whole.reshape(len(whole), -1)[:rows, : room // rows]
        copies.add(array := Array(name, whole[:room] if whole.ndim == 1 else whole))
        return array, size - array.length
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes) and np.iterable(value):
        return [_short(each) for _, each in zip(range(room), value, strict=False)], max(len(value) - room, 0)
    return _short(value), 0


def _short(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    text = value if type(value) is str else str(PlainCopier(limit=_MOST_KEYS).copy(value))
    return text if len(text) <= _LONGEST_TEXT else masking.masked_text(text[:2000])[:_LONGEST_TEXT] + "..."


def _landed(value: Any) -> Any:
    return value.flat().copy().reshape(value.shape) if isinstance(value, Array) else value
