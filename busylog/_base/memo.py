"""A cache for what is worked out once for each set of names."""

from collections.abc import Collection
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST_BYTES = 8 << 20


def bytes_for(names: Collection[str]) -> int:
    """An estimate of what Python spends on an object that holds these names."""
    return 600 + 60 * len(names) + sum(map(len, names))


class Memo(dict[K, V]):
    """A dict that empties itself when full, so that names which never come again take bounded memory."""

    _bytes = 0

    def keep(self, key: K, value: V, names: Collection[str]) -> V:
        self._bytes += (size := bytes_for(names))
        if self._bytes > _MOST_BYTES:
            self.clear()
            self._bytes = size
        self[key] = value
        return value
